"""Weighted sums over batches, in at least single precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._torch_internals import is_zeros_shorthand


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def with_memory(tensor: Tensor) -> Tensor:
    """Autograd's shorthand for zeros cannot be added to in place, and few kernels take a sparse gradient."""
    if is_zeros_shorthand(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def read_together(scalars: Sequence[Tensor]) -> list[Any]:
    """As Python's numbers. Each read waits for the device to finish all its work, so there is only one."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist() if scalars else []


class WeightedSums:
    """Σᵢ scaleᵢ·termᵢ for several tensors at once, where None stands for zeros.

    Scales count relative to the first, so that a single batch costs no arithmetic and no copy.
    """

    def __init__(self, count: int) -> None:
        self._sums: list[Tensor | None] = [None] * count
        self._owned = [False] * count  # autograd may return one tensor twice, or one of the caller's
        self._unit = 0.0

    def add(self, terms: Sequence[Tensor | None], scale: float) -> None:
        self._unit = self._unit or scale
        factor = scale / self._unit
        for at, (total, term) in enumerate(zip(self._sums, terms, strict=True)):
            if term is None:
                continue
            if total is None:
                self._sums[at] = term if factor == 1 else widened(term) * factor
            elif self._owned[at]:
                total.add_(term, alpha=factor)
            else:
                self._sums[at], self._owned[at] = torch.add(widened(total), term, alpha=factor), True

    def divided_by(self, divisor: float) -> list[Tensor | None]:
        factor = self._unit / divisor
        if factor != 1:
            for at, total in enumerate(self._sums):
                if total is not None:
                    self._sums[at] = total.mul_(factor) if self._owned[at] else widened(total) * factor
        return self._sums
