"""Weighted sums over batches, in at least single precision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._tensors.state import State
from gradserve_curvature._torch_internals import is_zeros_shorthand


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def norm_of(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(widened(tensor.detach())))


def with_memory(tensor: Tensor) -> Tensor:
    """Autograd's shorthand for zeros cannot be added to in place, and few kernels take a sparse gradient."""
    if is_zeros_shorthand(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def read_together(scalars: Sequence[Tensor]) -> list[Any]:
    """As Python's numbers. Each read waits for the device to finish all its work, so there is only one."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist() if scalars else []


@dataclass(eq=False)
class WeightedSums(State):
    """Σᵢ scaleᵢ·termᵢ = unit·sums, for several tensors at once, where None stands for zeros.

    The unit is the first scale, so that a single batch costs no arithmetic and no copy.
    """

    sums: dict[int, Tensor] = field(default_factory=dict)  # by position
    unit: float = 0.0
    owned: set[int] = field(default_factory=set)  # autograd may return one tensor twice, or one of the caller's

    def add(self, terms: Sequence[Tensor | None], scale: float) -> None:
        self._add(enumerate(terms), scale)

    def merge(self, other: "WeightedSums") -> None:
        if other.sums:
            other.owned.clear()  # the two may now share tensors
            self._add(other.sums.items(), other.unit)

    def divided_by(self, divisor: float, count: int) -> list[Tensor | None]:
        """The first `count` sums. It is done in place, by a change of unit."""
        if (factor := self.unit / divisor) != 1:
            for at, total in self.sums.items():
                self.sums[at] = total.mul_(factor) if at in self.owned else widened(total) * factor
        self.unit, self.owned = divisor, set()
        return [self.sums.get(at) for at in range(count)]

    def _add(self, terms: Iterable[tuple[int, Tensor | None]], scale: float) -> None:
        self.unit = self.unit or scale
        factor = scale / self.unit
        for at, term in terms:
            if term is None:
                continue
            if at not in self.sums:
                self.sums[at] = term if factor == 1 else widened(term) * factor
            elif at in self.owned:
                self.sums[at].add_(term, alpha=factor)
            else:
                self.sums[at] = torch.add(widened(self.sums[at]), term, alpha=factor)
                self.owned.add(at)
