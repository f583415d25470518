"""What a solver is given, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradserve_layers._deq.ranks import Ranks


@dataclass(frozen=True)
class Task:
    solver: str
    tol: float
    max_iter: int
    is_adjoint: bool  # then the map is linear, and has one fixed point
    widths: tuple[int, ...]  # the columns of each scale
    mixes_samples: bool
    ranks: Ranks
    eps: float  # the rounding of the dtype in which the cell computes
    overflows_early: bool  # it computes in float16


@dataclass(frozen=True)
class Iterate:
    """A point z, f = f(z) and r = f - z, which nobody may change in place."""

    z: Tensor
    f: Tensor
    r: Tensor
    residual: float  # the worst ‖r‖ / ‖f‖, of any sample, scale and rank
    residuals: Tensor  # for each row and scale
    settled: Tensor | None = None  # the rows that have converged, if any has
    units: Tensor | None = None  # what each entry is best measured in, if the scales differ much in size

    def as_one_system(self) -> "Iterate":
        units = None if self.units is None else self.units.expand_as(self.z).reshape(1, -1)
        z, f, r = (matrix.reshape(1, -1) for matrix in (self.z, self.f, self.r))
        return Iterate(z, f, r, self.residual, self.residuals.new_full((1, 1), self.residual), None, units)

    def within(self, tol: float) -> Tensor:
        """A column that is true for each row whose scales all are."""
        return (self.residuals <= tol).all(1, keepdim=True)

    def moved_to(self, z: Tensor) -> Tensor:
        """A row that has converged stays: its next step would be made of rounding errors."""
        return z if self.settled is None else torch.lerp(z, self.z, self.settled.to(z.dtype))


class Rule(Protocol):
    """The way from one iterate to the next."""

    name: str

    def step(self, at: Iterate) -> Tensor:
        """The next point to evaluate."""


class Solver(Rule, Protocol):
    def retreat(self) -> Tensor | None:
        """Another point to go on from, when the last one gave NaN or infinity."""
