"""Writes the page of examples from the programs in examples/."""

import ast
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def markdown():
    return "\n\n".join(_section(path) for path in sorted(EXAMPLES.glob("*.py")))


def _section(path):
    text = path.read_text()
    module = ast.parse(text)
    code = "\n".join(text.splitlines()[module.body[0].end_lineno :]).strip()
    return f"## {path.stem}\n\n{ast.get_docstring(module)}\n\n```python\n{code}\n```"
