"""A Lanczos basis that can be restarted, and can take in a direction from outside.

Thick restarts: Wu and Simon (2000), "Thick-restart Lanczos method for large symmetric eigenvalue problems".
Several directions, one product at a time: Ruhe (1979), "Implementation aspects of band Lanczos algorithms".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._estimators.vectors import inner, new_rows, orthonormalise, recombine
from gradserve_curvature._tensors.spilling import Rows, Spill
from gradserve_curvature._tensors.state import State

Multiply = Callable[[Tensor], Tensor]


class RitzPairs(NamedTuple):
    """M·yᵢ = θᵢ·yᵢ + Fᵀcᵢ, where yᵢ = Vᵀsᵢ. Row i of each field belongs to pair i."""

    values: Tensor  # θ
    coordinates: Tensor  # s
    couplings: Tensor  # c, whose norm is that of the residual

    def taken(self, which: Tensor | slice) -> "RitzPairs":
        return RitzPairs(self.values[which], self.coordinates[which], self.couplings[which])


@dataclass(eq=False)
class KrylovBasis(State):
    """Orthonormal rows V, whose products are known, and after them the frontier F, where those products lead.

    M·Vᵀ = Vᵀ·T + Fᵀ·C. In plain Lanczos T is tridiagonal and F is one row.
    """

    rows: Rows
    t_over_c: Tensor

    @classmethod
    def empty(cls, op: SymmetricOperator, capacity: int, spill: Spill | None = None) -> "KrylovBasis":
        return cls(new_rows(op, capacity, spill), torch.zeros(0, 0, dtype=torch.float64))

    @property
    def known(self) -> Rows:
        return self.rows[: self.t_over_c.shape[1]]

    @property
    def frontier(self) -> Rows:
        return self.rows[len(self.known) : len(self.t_over_c)]

    def has_room_for(self, count: int) -> bool:
        capacity, size = self.rows.shape
        return min(size, len(self.t_over_c) + count) <= capacity

    def ritz_pairs(self) -> RitzPairs:
        t, c = self.t_over_c.tensor_split([len(self.known)])
        values, vectors = torch.linalg.eigh((t + t.T) / 2)
        return RitzPairs(values, vectors.T, (c @ vectors).T)

    def advance(self, direction: Tensor, multiply: Multiply) -> None:
        """Multiply Fᵀ·direction, which moves from the frontier into V."""
        known = len(self.known)
        if len(direction) > 1:
            self._turn_frontier(torch.linalg.qr(direction[:, None], mode="complete").Q.T)
        column = self._append(multiply(self.rows[known]))
        self.t_over_c = torch.cat([self.t_over_c, column[:, None]], 1)

    def take_in(self, vector: Tensor, multiply: Multiply) -> None:
        """Multiply the part of `vector` that lies outside V. This needs room for two rows."""
        direction = self._append(vector)[len(self.known) :]
        if len(direction):
            self.advance(direction, multiply)

    def restart(self, kept: RitzPairs) -> None:
        """Shrink V to these Ritz vectors, and the frontier to the span of their residuals."""
        c = kept.couplings.T
        if len(c) > len(kept.values):
            span, c = torch.linalg.qr(c)
        else:
            span = torch.eye(len(c), dtype=torch.float64)
        recombine(self.rows[: len(self.t_over_c)], torch.block_diag(kept.coordinates, span.T))
        self.t_over_c = torch.cat([kept.values.diag(), c])

    def along_frontier(self, vector: Tensor) -> Tensor:
        return inner(self.frontier, vector[None])[:, 0]

    def _append(self, vector: Tensor) -> Tensor:
        """Add what is new in `vector` to the frontier, and return its coordinates in V and F."""
        used = len(self.t_over_c)
        coordinates, length = orthonormalise(self.rows[:used], vector)
        if not length:
            return coordinates
        self.rows[used] = vector
        self.t_over_c = torch.cat([self.t_over_c, self.t_over_c.new_zeros(1, len(self.known))])
        return torch.cat([coordinates, coordinates.new_tensor([length])])

    def _turn_frontier(self, rotation: Tensor) -> None:
        recombine(self.frontier, rotation)
        c = self.t_over_c[len(self.known) :]
        c.copy_(rotation @ c)
