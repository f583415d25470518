"""A result file as JSON, for those without a safetensors reader."""

import json
from typing import Any

import numpy as np

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.tensorfile import Entry, read_header


def to_json(content: bytes) -> str:
    """Each array under its flat name, as nested lists. A complex number is `[real, imaginary]`."""
    entries = read_header(content).entries
    return json.dumps({name: _lists(name, content, entry) for name, entry in entries.items()}, separators=(",", ":"))


def _lists(name: str, content: bytes, entry: Entry) -> Any:
    data = memoryview(content)[entry.start : entry.end]
    if entry.dtype.startswith("float8"):
        raise Refusal("invalid_request", f"format: {name} is {entry.dtype}, which JSON cannot carry. Use safetensors.")
    if entry.dtype == "bfloat16":  # the upper half of a float32
        array = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(entry.shape)
    else:
        array = np.frombuffer(data, entry.dtype).reshape(entry.shape)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind == "f" and not np.isfinite(array).all():  # a buffer may hold a mask of infinities
        return np.where(np.isfinite(array), array.astype(object), array.astype(str)).tolist()
    return array.tolist()
