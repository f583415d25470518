"""Brings the programs in examples/ into the site as one page, and turns links to their files into links to it."""

import ast
import re
from pathlib import Path

from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

EXAMPLES = Path(__file__).parents[2] / "examples"
PAGE = "examples.md"


def on_files(files, config):
    introduction = "# Examples\n\nThese are the programs in `examples/`. Some need the `demo` extra, for their data."
    sections = [_section(path) for path in sorted(EXAMPLES.glob("*.py"))]
    files.append(File.generated(config, PAGE, content="\n\n".join([introduction, *sections])))
    return files


def on_page_markdown(markdown, page, **_):
    target = get_relative_url(PAGE, page.file.src_uri)
    return re.sub(r"\]\((?:\.\./)+examples/(\w+)\.py\)", rf"]({target}#\1)", markdown)


def _section(path):
    text = path.read_text()
    module = ast.parse(text)
    code = "\n".join(text.splitlines()[module.body[0].end_lineno :]).strip()
    return f"## {path.stem}\n\n{ast.get_docstring(module)}\n\n```python\n{code}\n```"
