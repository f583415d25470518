"""A result file as JSON, for those without a safetensors reader."""

import json
from typing import Any

import numpy as np
import safetensors

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.tensorfile import DTYPES, TensorFileError, in_standard_types, read_header


def to_json(content: bytes) -> str:
    """Each array under its flat name, as nested lists. A complex number is `[real, imaginary]`."""
    try:
        stored = dict(safetensors.deserialize(in_standard_types(content)))  # type: ignore[no-untyped-call]
        arrays = {name: stored[name] for name in read_header(content).entries}  # the library loses their order
    except (safetensors.SafetensorError, TensorFileError):  # an old result has no digest to show the damage
        raise Refusal("not_found", "The job's result is damaged in the blob storage. Run it again.") from None
    lists = {
        name: as_lists(name, DTYPES[array["dtype"]], array["shape"], array["data"]) for name, array in arrays.items()
    }
    return json.dumps(lists, separators=(",", ":"))


def as_lists(name: str, dtype: str, shape: list[int], data: bytes | bytearray) -> Any:
    if dtype.startswith(("float8", "float4")):
        raise Refusal("invalid_request", f"format: {name} is {dtype}, which JSON cannot carry. Use safetensors.")
    if dtype == "bfloat16":  # the upper half of a float32
        array = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    else:
        array = np.frombuffer(data, dtype).reshape(shape)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind == "f" and not np.isfinite(array).all():  # a buffer may hold a mask of infinities
        return np.where(np.isfinite(array), array.astype(object), array.astype(str)).tolist()
    return array.tolist()
