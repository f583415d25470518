"""`python -m tests.manual.figures [NAME …]` runs the tutorials, and saves their figures among the manual's images."""

import contextlib
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from tests.manual.pages import ROOT, TUTORIALS, figures_of, script


def main():
    for page in [TUTORIALS / f"{name}.md" for name in sys.argv[1:]] or sorted(TUTORIALS.glob("*.md")):
        print(f"# {page.stem}")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("tutorial.py").write_text(script(page.read_text()))
            runpy.run_path(f"{folder}/tutorial.py", run_name="__main__")
            for name in figures_of(page):
                shutil.copy(name, ROOT / "docs/images")


if __name__ == "__main__":
    main()
