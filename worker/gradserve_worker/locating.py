"""Finds the user's line in a stack, for the sandbox's exceptions and the supervisor's post-mortems alike."""

import re
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import NamedTuple

from gradserve_common.protocol.errors import Where
from gradserve_worker.messages import Code

BLOCK = re.compile(r"(class|def|async def)\s+(\w+)")
OUR_CODE = re.compile(r"/gradserve_(worker|common|curvature)/|^<frozen runpy>")


class Frame(NamedTuple):
    path: str
    line: int
    function: str


class Place(NamedTuple):
    where: Where | None
    phrase: str  # to end a sentence with: " in Net.forward (net.py, line 14)", or nothing


def stack_from(frame: FrameType | None) -> list[Frame]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def locate(innermost_first: Iterable[Frame], code: Mapping[str, Code]) -> Place:
    frame = next((frame for frame in innermost_first if frame.path in code), None)
    if frame is None:
        return Place(None, "")
    file = code[frame.path]
    lines = file.text.split("\n")[: frame.line]
    text = lines[-1].strip()[:500] if 0 < frame.line == len(lines) else None
    where = Where(file=file.name, line=frame.line, function=frame.function, code=text or None)
    return Place(where, f" in {_qualified(frame.function, lines)} ({file.name}, line {frame.line})")


def _qualified(function: str, lines: list[str]) -> str:
    """`Net.forward`, told from indentation, since a crash's dump gives only `forward`."""
    blocks, depth = [], float("inf")
    for line in reversed(lines):
        text = line.lstrip()
        if text and text[0] not in "#)" and len(line) - len(text) < depth:
            depth = len(line) - len(text)
            if block := BLOCK.match(text):
                blocks.append(block.groups())
    if len(blocks) > 1 and blocks[0][1] == function and blocks[1][0] == "class":
        return f"{blocks[1][1]}.{function}"
    return function
