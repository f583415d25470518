"""What a user or a job wrote must not drive a terminal, or reorder what stands around it."""

import re
from collections.abc import Iterable

UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
BREAKS = re.compile(r"[\t\n\r\u2028\u2029]")


def plain(text: str) -> str:
    """With such characters spelt out, as in `\\x1b`. Tabs and line ends stay."""
    return UNSAFE.sub(lambda match: "\n" if match[0] == "\r" else _spelt(match), text.replace("\r\n", "\n"))


def plain_line(text: str) -> str:
    """With tabs and line ends spelt out too."""
    return plain(BREAKS.sub(_spelt, text))


def _spelt(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def listed(names: Iterable[str], most: int = 8) -> str:
    """Many names, cut to a length that suits a message."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
