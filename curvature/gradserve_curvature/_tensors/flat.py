"""Vectors as rows that hold all the chosen parameters, flattened and in order."""

from collections.abc import Iterable, Mapping
from functools import reduce

import torch
from torch import Tensor

_ENTRIES_AT_ONCE = 2**22


def flat_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """At least float32."""
    return reduce(torch.promote_types, {parameter.dtype for parameter in parameters}, torch.float32)


def zero_rows(count: int, parameters: Mapping[str, Tensor]) -> Tensor:
    size, device = sum(map(torch.numel, parameters.values())), next(iter(parameters.values())).device
    return torch.zeros(count, size, dtype=flat_dtype(parameters.values()), device=device)


def row_bytes(parameters: Mapping[str, Tensor]) -> int:
    return sum(map(torch.numel, parameters.values())) * flat_dtype(parameters.values()).itemsize


def columns_by_name(rows: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of (k, size) rows, each (k, entries)."""
    return dict(zip(parameters, rows.split([parameter.numel() for parameter in parameters.values()], 1), strict=True))


def rows_at_once(count: int, entries: int) -> list[slice]:
    """So that what is made from them on the way stays small."""
    step = max(1, _ENTRIES_AT_ONCE // max(1, entries))
    return [slice(first, first + step) for first in range(0, count, step)]
