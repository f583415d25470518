"""Tells one batch from many, and turns tensors into files. torch is imported only once there is a tensor."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from io import IOBase
from typing import Any

from gradserve._inputs import Uploaded
from gradserve._payloads import Payload, Spool, from_path, from_pieces
from gradserve.errors import RequestError


def batches(data: Any) -> Iterator[tuple[Payload, bool]]:
    """Each batch, copied, and whether it has been uploaded."""
    spool, count = Spool(), 0
    for count, batch in enumerate(_split(data), 1):
        if isinstance(batch, Uploaded):
            yield from ((payload, True) for payload in batch.payloads)
        elif isinstance(batch, str | os.PathLike):
            yield from_path(batch), False
        else:
            yield spool.add(_encode(batch, f"data[{count - 1}]")), False
    if not count:
        raise RequestError("data: there are no batches. If it is an iterator, has it been used up?")


def tensor_file(value: Any, field: str) -> tuple[Payload, bool]:
    """A vector or a checkpoint, and whether it has been uploaded."""
    if isinstance(value, Uploaded):
        if len(value) != 1:
            raise RequestError(f"{field}: this upload is {len(value)} files, not one. Upload a mapping or one tensor.")
        return value.payloads[0], True
    if isinstance(value, str | os.PathLike):
        return from_path(value), False
    tree = list(value) if isinstance(value, Iterator) else value
    return from_pieces(lambda: _encode(tree, field)), False


def _split(data: Any) -> Iterable[Any]:
    if isinstance(data, Uploaded | str | os.PathLike | Mapping) or _is_array(data) or _is_pair(data):
        return [data]
    if torch_data := sys.modules.get("torch.utils.data"):  # noqa: SIM102
        if isinstance(data, torch_data.Dataset) and not isinstance(data, torch_data.IterableDataset):
            raise RequestError("data: a Dataset holds samples, not batches. Wrap it in a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, bytes | bytearray | memoryview | IOBase):
        raise RequestError(f"data: expected a batch, a file's path or an iterable of them, not {type(data).__name__}.")
    return data


def _is_pair(data: Any) -> bool:
    """Whether this is `(input, target)`, and not two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if any(isinstance(item, Uploaded | str | os.PathLike) for item in data):
        return False
    first, second = data
    if isinstance(data, tuple):
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys().isdisjoint(second)
    return not (isinstance(first, tuple | list) and isinstance(second, tuple | list))


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _encode(tree: Any, field: str) -> Iterator[bytes | memoryview]:
    from gradserve_common.wire import tensors, trees

    try:
        yield from tensors.encode(tree)
    except trees.Unsendable as error:
        raise RequestError(f"{field}: {error}") from None
