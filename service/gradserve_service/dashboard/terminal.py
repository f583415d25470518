"""A job's output as a terminal would have left it: no colours, and a progress bar in its last state."""

import re

from rich.ansi import re_ansi

# What rich's pattern leaves half removed: titles and links, choices of characters, and a code that is cut short.
UNKNOWN_TO_RICH = r"\x1b\][^\x07\x1b\n]*(?:\x1b\\)?|\x1b[()].|\x1b(?:\[[0-?]*+)?\Z|\x07"
# How progress bars redraw: back to the line's start, back a character, up or down some lines, and erasing a line.
MOVES = r"[\r\n\x08]|\x1b\[[0-9]{0,4}[ABEFGK]"
# Text is split at both, and never joined again: rich's pattern takes quadratic time on titles that have no end.
BREAKS = re.compile(f"({MOVES})|{UNKNOWN_TO_RICH}")
SCREEN_LINES = 200  # the cursor cannot reach those above


class _Screen:
    def __init__(self) -> None:
        self._gone: list[str] = []
        self._lines: list[list[str]] = [[]]
        self._row, self._is_at_start = 0, True

    def write(self, text: str) -> None:
        if self._is_at_start:
            self._lines[self._row].clear()
        self._lines[self._row] += text
        self._is_at_start = False

    def move(self, code: str) -> None:
        letter, count = code[-1], int(code[2:-1] or 0)
        if letter == "\x08":
            del self._lines[self._row][-1:]
        elif letter == "K":
            if self._is_at_start or count:
                self._lines[self._row].clear()
        else:
            self._is_at_start = True
            if letter == "\n":
                self._next_line()
            elif letter in "AF":
                self._row = max(self._row - (count or 1), 0)
            elif letter in "BE":
                self._row = min(self._row + (count or 1), len(self._lines) - 1)

    def text(self) -> str:
        return "\n".join([*self._gone, *map("".join, self._lines)])

    def _next_line(self) -> None:
        if self._row == len(self._lines) - 1:
            self._lines.append([])
        if len(self._lines) > SCREEN_LINES:
            self._gone.append("".join(self._lines.pop(0)))
        else:
            self._row += 1


def as_displayed(output: str) -> str:
    if not any(control in output for control in "\r\x07\x08\x1b"):
        return output
    screen = _Screen()
    for place, piece in enumerate(BREAKS.split(output)):
        if piece and place % 2:
            screen.move(piece)
        elif piece and (text := re_ansi.sub("", piece)):
            screen.write(text)
    return screen.text()
