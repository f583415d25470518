"""Makes a sandbox's answer one that can be sent, whatever a job has put in it."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from gradserve_common.protocol.errors import ErrorInfo, JobFailure, Where
from gradserve_worker.messages import Done, frame

MAX_TEXT_CHARACTERS, MAX_TRACEBACK_CHARACTERS, MAX_NAME_CHARACTERS = 2000, 20_000, 500
MAX_DETAILS_CHARACTERS, MAX_DETAILS_ITEMS, MAX_DEPTH = 32_000, 100, 8
MAX_ANSWER_BYTES = 7 * 2**20  # below what the supervisor takes


def printable(text: str, limit: int) -> str:
    """Short enough, and valid UTF-8."""
    return (text if len(text) <= limit else text[:limit] + "…").encode(errors="backslashreplace").decode()


def text_of(thing: object) -> str:
    try:
        return str(thing)
    except BaseException:
        return "(its message cannot be printed)"


def error_info(failure: JobFailure, where: Where | None, traceback: str | None) -> ErrorInfo:
    code, message, hint = (
        printable(text_of(text), MAX_TEXT_CHARACTERS) for text in (failure.code, failure.message, failure.hint)
    )
    info = JobFailure(code, message, hint).info()
    info.details = _Plain(MAX_DETAILS_CHARACTERS, MAX_DETAILS_ITEMS).convert(dict(failure.details))
    if where is not None:
        info.where = Where(
            **{key: printable(value, MAX_NAME_CHARACTERS) if isinstance(value, str) else value for key, value in where}
        )
    if traceback:
        info.traceback = printable(traceback[-MAX_TRACEBACK_CHARACTERS:], MAX_TRACEBACK_CHARACTERS)
    return info


def framed(done: Done) -> bytes:
    try:
        data = frame(done)
    except ValueError:  # something in the values is not JSON
        values = _Plain(MAX_ANSWER_BYTES, MAX_ANSWER_BYTES).convert(done.values)
        data = frame(done.model_copy(update={"values": values}))
    if len(data) <= MAX_ANSWER_BYTES:
        return data
    failure = JobFailure(
        "invalid_model",
        f"The names and reports in the job's result take {len(data):,} bytes, and its record holds "
        f"{MAX_ANSWER_BYTES:,}.",
        "Ask for fewer parameters or taps in one job, or give them shorter names.",
        bytes=len(data),
        limit_bytes=MAX_ANSWER_BYTES,
    )
    return frame(Done(error=failure.info(), warnings=done.warnings))


class _Plain:
    """Turns anything into JSON of about so many characters. NaN and infinity become null."""

    def __init__(self, characters: int, items: int) -> None:
        self._left, self._items = characters, items

    def convert(self, thing: object, depth: int = 0) -> Any:
        self._left -= 8
        if isinstance(thing, np.generic) or (isinstance(thing, torch.Tensor) and thing.numel() == 1):
            thing = thing.item()
        if thing is None or isinstance(thing, bool):
            return thing
        if isinstance(thing, int) and thing.bit_length() < 64:
            return int(thing)
        if isinstance(thing, float):
            return float(thing) if math.isfinite(thing) else None
        if not isinstance(thing, Mapping | list | tuple | set):
            return self._text(thing)
        if depth >= MAX_DEPTH:
            return "…"
        kept = (item for item in islice(thing, self._items) if self._left > 0 or depth == 0)
        if isinstance(thing, Mapping):
            return {self._text(key): self.convert(thing[key], depth + 1) for key in kept}
        return [self.convert(item, depth + 1) for item in kept]

    def _text(self, thing: object) -> str:
        text = printable(text_of(thing), MAX_TEXT_CHARACTERS if self._left > 0 else 40)
        self._left -= len(text)
        return text
