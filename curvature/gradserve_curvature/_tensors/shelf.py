"""Where a large result waits."""

from typing import Protocol

import torch
from torch import Tensor


class Rows(Protocol):
    """A tensor that grows along axis 0."""

    def append(self, rows: Tensor, /) -> None: ...

    def joined(self) -> Tensor: ...


class Shelf:
    """Keeps results in the CPU's memory. A subclass that keeps them in mapped files lets them outgrow it.

    Examples:
        >>> rows = Shelf().rows()
        >>> rows.append(torch.ones(2, 3))
        >>> rows.append(torch.ones(1, 3))
        >>> rows.joined().shape
        torch.Size([3, 3])
    """

    def rows(self) -> Rows:
        """A new tensor, with no rows yet."""
        return _RowsInMemory()

    def keep(self, tensor: Tensor) -> Tensor:
        """The same values, which will only be read."""
        rows = self.rows()
        rows.append(tensor)
        return rows.joined()

    def release(self, tensor: Tensor) -> None:
        """A kept tensor, or a slice of one, is not needed for now."""


class _RowsInMemory:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def append(self, rows: Tensor, /) -> None:
        self._parts.append(rows.cpu())

    def joined(self) -> Tensor:
        return self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)
