"""Long vectors in a file, for an estimator whose own do not fit its device."""

import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, overload

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spill:
    """A folder in which an estimator may keep so many bytes of vectors. Its files have no names."""

    folder: Path
    bytes: int

    def rows(self, count: int, size: int, dtype: torch.dtype, device: torch.device) -> "SpilledRows":
        return SpilledRows(_File(self.folder, count * size * dtype.itemsize), range(count), size, dtype, device)


class _File:
    def __init__(self, folder: Path, size: int) -> None:
        self.stream: BinaryIO = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.stream.close)
        self.stream.truncate(size)

    def move(self, values: Tensor, offset: int, *, is_write: bool) -> None:
        """Not through a mapping, where a full disk would kill the process."""
        rest = values.numpy().data.cast("B")
        while rest:
            moved = (os.pwritev if is_write else os.preadv)(self.stream.fileno(), [rest], offset)
            if not moved:
                raise EOFError("a file of spilled vectors was cut short")
            rest, offset = rest[moved:], offset + moved


@dataclass(frozen=True)
class SpilledRows:
    """Indexed as a tensor of shape (rows, size) is. A slice of rows is a view, and all else a copy on `device`."""

    file: _File
    numbers: range
    size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.size

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, where: slice) -> "SpilledRows": ...
    @overload
    def __getitem__(self, where: int | tuple[slice, slice]) -> Tensor: ...
    def __getitem__(self, where: int | slice | tuple[slice, slice]) -> "Tensor | SpilledRows":
        if isinstance(where, slice):
            return replace(self, numbers=self.numbers[where])
        offsets, width = self._places(where)
        values = torch.empty(len(offsets), width, dtype=self.dtype, device="cpu")
        for row, offset in zip(values, offsets, strict=True):
            self.file.move(row, offset, is_write=False)
        return (values[0] if isinstance(where, int) else values).to(self.device)

    def __setitem__(self, where: int | slice | tuple[slice, slice], values: Tensor) -> None:
        offsets, width = self._places(where)
        rows = values.detach().to("cpu", self.dtype).reshape(len(offsets), width).contiguous()
        for row, offset in zip(rows, offsets, strict=True):
            self.file.move(row, offset, is_write=True)

    def _places(self, where: int | slice | tuple[slice, slice]) -> tuple[list[int], int]:
        rows, block = where if isinstance(where, tuple) else (where, slice(None))
        numbers, columns = (
            [self.numbers[rows]] if isinstance(rows, int) else self.numbers[rows],
            range(self.size)[block],
        )
        return [(number * self.size + columns.start) * self.dtype.itemsize for number in numbers], len(columns)


Rows = Tensor | SpilledRows
