"""The header of a safetensors file.

The safetensors library names the types, and reads what is in memory anyway. It cannot do the rest. It writes metadata
in a random order, so the same tensors would get new digests, and only to a path or a copy in memory. It maps only from
a path, where a sandbox has a descriptor. And it reads no header without the whole file.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safetensors import TensorSpec

# By torch's name for a type.
ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float4_e2m1fn_x2", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
    **dict.fromkeys(("uint16", "int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("uint32", "int32", "float32"), 4),
    **dict.fromkeys(("uint64", "int64", "float64", "complex64"), 8),
    "complex128": 16,
}
PACKED = "float4_e2m1fn_x2"  # an item is two numbers, which the format counts singly
# The format has no complex128. Such a tensor is stored as float64 with a last axis of 2, and listed under this key.
COMPLEX_KEY = "gradserve.complex128"
# By the format's name. Files of layout version 1 may have C128, which is no longer written.
DTYPES = {
    "C128" if name == "complex128" else TensorSpec(dtype=name, shape=[1], data_ptr=0, data_len=0).dtype: name
    for name in ITEM_SIZES
}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_RESULT_HEADER_BYTES = 8 * 2**20


class TensorFileError(ValueError):
    """The bytes are not a whole safetensors file."""


class Entry(NamedTuple):
    """One tensor. `start` and `end` count from the file's first byte."""

    dtype: str
    shape: list[int]
    start: int
    end: int


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


def looks_like_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES


def read_header(data: bytes | memoryview, size: int | None = None) -> Header:
    """Parse and check the header of a file. `data` is all of it, or the start of one that has `size` bytes."""
    size = len(data) if size is None else size
    if not looks_like_safetensors(bytes(data[:9])):
        raise TensorFileError("it is not a safetensors file")
    body = 8 + int.from_bytes(data[:8], "little")
    if body > size:
        raise TensorFileError(f"it is cut off: it has {size:,} bytes, and its header alone needs {body:,}")
    try:
        fields = json.loads(bytes(data[8:body]))
        metadata = dict(fields.pop("__metadata__", None) or {})
        entries = {name: _entry(name, field, body) for name, field in fields.items()}
        for name in json.loads(metadata.pop(COMPLEX_KEY, "[]")):
            if name in entries:  # someone may have saved only some of the tensors again
                entries[name] = _as_complex(name, entries[name])
    except TensorFileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise TensorFileError(f"its header is damaged ({error!r})") from None
    needed = max((entry.end for entry in entries.values()), default=0)
    if needed > size:
        raise TensorFileError(f"it is cut off: it has {size:,} of {needed:,} bytes")
    return Header(entries, metadata)


def _entry(name: str, field: Mapping[str, Any], body: int) -> Entry:
    if (dtype := DTYPES.get(field["dtype"])) is None:
        raise TensorFileError(
            f"its tensor {name[:200]!r} has the type {field['dtype']!s:.20}, which cannot be read into torch. "
            "Convert it to a wider type"
        )
    shape, (start, end) = list(field["shape"]), field["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)):
        raise ValueError("a size is not a natural number")
    if dtype == PACKED:
        if not shape or shape[-1] % 2:
            raise TensorFileError(
                f"its tensor {name[:200]!r} is F4 with shape {shape}, and torch needs an even last axis. "
                "Convert it to a wider type"
            )
        shape[-1] //= 2
    if end - start != math.prod(shape) * ITEM_SIZES[dtype]:
        raise ValueError(f"shape {shape} does not fill {end - start} bytes")
    return Entry(dtype, shape, body + start, body + end)


def _as_complex(name: str, entry: Entry) -> Entry:
    if entry.dtype != "float64" or entry.shape[-1:] != [2]:
        raise ValueError(f"{name[:200]} is listed under {COMPLEX_KEY}, but is not pairs of float64")
    return entry._replace(dtype="complex128", shape=entry.shape[:-1])


def write_header(tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str]) -> bytes:
    """The header for tensors, each a dtype and a shape, whose bytes follow in this order."""
    if pairs := [name for name, (dtype, _) in tensors.items() if dtype == "complex128"]:
        metadata = {**metadata, COMPLEX_KEY: json.dumps(pairs)}
    fields: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, (dtype, shape) in tensors.items():
        end = start + math.prod(shape) * ITEM_SIZES[dtype]
        if dtype == "complex128":
            spec = TensorSpec(dtype="float64", shape=[*shape, 2], data_ptr=0, data_len=0)
        else:
            spec = TensorSpec(dtype=dtype, shape=shape, data_ptr=0, data_len=0)
        fields[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (start, end)}
        start = end
    return _framed(fields)


def with_metadata(header: bytes, metadata: Mapping[str, str]) -> bytes:
    """A header with these entries added. The same bytes may follow it."""
    fields = json.loads(header[8:])
    return _framed(fields | {"__metadata__": (fields.get("__metadata__") or {}) | dict(metadata)})


def _framed(fields: Mapping[str, object]) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # so that a mapped file's tensors are aligned
    return len(text).to_bytes(8, "little") + text


def in_standard_types(content: bytes) -> bytes:
    """The same file with no C128, for the library to read."""
    entries, metadata = read_header(content)
    if all(entry.dtype != "complex128" for entry in entries.values()):
        return content
    header = write_header({name: (entry.dtype, entry.shape) for name, entry in entries.items()}, metadata)
    return b"".join([header, *(content[entry.start : entry.end] for entry in entries.values())])
