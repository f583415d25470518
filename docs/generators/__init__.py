"""A Markdown extension that writes the reference from the code, wherever a page has `<!-- generated: NAME -->`."""

import re
from importlib import import_module

from markdown import Extension
from markdown.preprocessors import Preprocessor

MARKER = re.compile(r"<!-- generated: (\w+) -->")
BEFORE_ALL_OTHERS = 100


class Generated(Extension):
    def extendMarkdown(self, md):
        md.preprocessors.register(_Filling(md), "generated", BEFORE_ALL_OTHERS)


class _Filling(Preprocessor):
    def run(self, lines):
        filled = MARKER.sub(lambda marker: import_module(f"{__name__}.{marker[1]}").markdown(), "\n".join(lines))
        return filled.split("\n")
