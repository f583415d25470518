"""What a solver is given, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Iterate:
    """A point z, f = f(z) and r = f - z, which nobody may change in place."""

    z: Tensor
    f: Tensor
    r: Tensor
    residual: float  # the worst sample's ‖r‖ / ‖f‖
    settled: Tensor | None = None  # the rows that have converged, if any has

    def as_one_system(self) -> "Iterate":
        return Iterate(self.z.reshape(1, -1), self.f.reshape(1, -1), self.r.reshape(1, -1), self.residual)

    def moved_to(self, z: Tensor) -> Tensor:
        """A row that has converged stays: its next step would be made of rounding errors."""
        return z if self.settled is None else torch.lerp(z, self.z, self.settled.to(z.dtype))


class Solver(Protocol):
    name: str

    def step(self, at: Iterate) -> Tensor:
        """The next point to evaluate."""

    def retreat(self) -> Tensor | None:
        """Another point to go on from, when the last one gave NaN or infinity."""
