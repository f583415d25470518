"""A job's warnings become Python's, at the caller's own line."""

import sys
import warnings
from collections.abc import Container
from types import FrameType

from gradserve_common.protocol.errors import JobWarning as JobWarning  # the package exports it from here
from gradserve_common.protocol.records import JobRecord

REMEMBERED = 10_000
_BETWEEN_US_AND_THE_CALLER = ("gradserve", "asyncio", "torch", "scipy", "contextlib")


class Warnings:
    """Each is raised once, however often its job is looked at."""

    def __init__(self) -> None:
        self._said: dict[tuple[str, str], None] = {}

    def pass_on(self, record: JobRecord, but: Container[str] = ()) -> None:
        for text, code in zip(record.warnings, record.warning_codes, strict=False):
            if code not in but and (record.id, text) not in self._said:
                self._said[record.id, text] = None
                if len(self._said) > REMEMBERED:
                    self._said.pop(next(iter(self._said)), None)
                warn_caller(text, code)


def warn_caller(text: str, code: str) -> None:
    warnings.warn(JobWarning(text, code), stacklevel=_callers_level())


def _callers_level() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN_US_AND_THE_CALLER:
        frame, level = frame.f_back, level + 1
    return level
