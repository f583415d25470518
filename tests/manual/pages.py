"""The manual's pages, as programs."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").rglob("*.md"))
TUTORIALS = ROOT / "docs/tutorials"
FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<reason>[^\n]+) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
PROGRAMS, DATA = {"python", "sh"}, {"json", "nginx", "ini", "text"}


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int
    reason: str | None  # why it is not run

    @property
    def runs(self):
        return self.language in PROGRAMS and self.reason is None


def blocks(text):
    return [
        Block(
            found["language"] or "text",
            textwrap.dedent(found["code"]),
            text.count("\n", 0, found.start("code")) + 1,
            found["reason"],
        )
        for found in FENCE.finditer(text)
    ]


def script(text):
    """A page's blocks in order, each on the line that it has in the page. Shell blocks are calls of `run_in_shell`."""
    program = ""
    for block in blocks(text):
        if block.runs:
            program += "\n" * (block.line - 1 - program.count("\n"))
            program += block.code if block.language == "python" else f"run_in_shell({block.code!r})\n"
    return program


def figures_of(page):
    return re.findall(r"\]\(\.\./images/([^)]+)\)", page.read_text())
