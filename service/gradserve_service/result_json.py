"""A result file as JSON, for those without a safetensors reader."""

import json
from typing import Any

import numpy as np
import safetensors

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.tensorfile import DTYPES, TensorFileError, in_standard_types


def to_json(content: bytes, record: JobRecord) -> str:
    """Each array under its flat name, as nested lists. A complex number is `[real, imaginary]`."""
    try:
        stored = dict(safetensors.deserialize(content if record.result_digest else in_standard_types(content)))
        arrays = {name: stored[name] for name in record.tensors}
    except (safetensors.SafetensorError, TensorFileError, KeyError):  # an old result has no digest to show damage
        message = f"The result of job {record.id} is damaged in the blob storage. Run it again."
        raise Refusal("not_found", message) from None
    lists = {name: _lists(name, DTYPES[it["dtype"]], it["shape"], it["data"]) for name, it in arrays.items()}
    return json.dumps(lists, separators=(",", ":"))


def _lists(name: str, dtype: str, shape: list[int], data: bytearray) -> Any:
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
