"""A Lanczos basis that can be restarted, and can take in a direction from outside.

Thick restarts: Wu and Simon (2000), "Thick-restart Lanczos method for large symmetric eigenvalue problems".
Several directions, one product at a time: Ruhe (1979), "Implementation aspects of band Lanczos algorithms".
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._estimators.vectors import inner, orthonormalise, recombine


class RitzPairs(NamedTuple):
    """M·yᵢ = θᵢ·yᵢ + Fᵀcᵢ, where yᵢ = Vᵀsᵢ. Row i of each field belongs to pair i."""

    values: Tensor  # θ
    coordinates: Tensor  # s
    couplings: Tensor  # c, whose norm is that of the residual

    def taken(self, which: Tensor | slice) -> "RitzPairs":
        return RitzPairs(self.values[which], self.coordinates[which], self.couplings[which])


class KrylovBasis:
    """Orthonormal rows V, whose products are known, and after them the frontier F, where those products lead.

    M·Vᵀ = Vᵀ·T + Fᵀ·C. In plain Lanczos T is tridiagonal and F is one row.
    """

    def __init__(self, op: SymmetricOperator, multiply: Callable[[Tensor], Tensor], capacity: int) -> None:
        self._multiply = multiply
        self._rows = torch.empty(capacity, op.size, dtype=op.dtype, device=op.device)
        self._t_over_c = torch.zeros(0, 0, dtype=torch.float64)

    @property
    def known(self) -> Tensor:
        return self._rows[: self._t_over_c.shape[1]]

    @property
    def frontier(self) -> Tensor:
        return self._rows[len(self.known) : len(self._t_over_c)]

    def has_room_for(self, count: int) -> bool:
        capacity, size = self._rows.shape
        return min(size, len(self._t_over_c) + count) <= capacity

    def ritz_pairs(self) -> RitzPairs:
        t, c = self._t_over_c.tensor_split([len(self.known)])
        values, vectors = torch.linalg.eigh((t + t.T) / 2)
        return RitzPairs(values, vectors.T, (c @ vectors).T)

    def advance(self, direction: Tensor) -> None:
        """Multiply Fᵀ·direction, which moves from the frontier into V."""
        known = len(self.known)
        if len(direction) > 1:
            self._turn_frontier(torch.linalg.qr(direction[:, None], mode="complete").Q.T)
        column = self._append(self._multiply(self._rows[known]))
        self._t_over_c = torch.cat([self._t_over_c, column[:, None]], 1)

    def take_in(self, vector: Tensor) -> None:
        """Multiply the part of `vector` that lies outside V. This needs room for two rows."""
        direction = self._append(vector)[len(self.known) :]
        if len(direction):
            self.advance(direction)

    def restart(self, kept: RitzPairs) -> None:
        """Shrink V to these Ritz vectors, and the frontier to the span of their residuals."""
        c = kept.couplings.T
        if len(c) > len(kept.values):
            span, c = torch.linalg.qr(c)
        else:
            span = torch.eye(len(c), dtype=torch.float64)
        recombine(self._rows[: len(self._t_over_c)], torch.block_diag(kept.coordinates, span.T))
        self._t_over_c = torch.cat([kept.values.diag(), c])

    def along_frontier(self, vector: Tensor) -> Tensor:
        return inner(self.frontier, vector[None])[:, 0]

    def _append(self, vector: Tensor) -> Tensor:
        """Add what is new in `vector` to the frontier, and return its coordinates in V and F."""
        used = len(self._t_over_c)
        coordinates, length = orthonormalise(self._rows[:used], vector)
        if not length:
            return coordinates
        self._rows[used] = vector
        self._t_over_c = torch.cat([self._t_over_c, self._t_over_c.new_zeros(1, len(self.known))])
        return torch.cat([coordinates, coordinates.new_tensor([length])])

    def _turn_frontier(self, rotation: Tensor) -> None:
        recombine(self.frontier, rotation)
        c = self._t_over_c[len(self.known) :]
        c.copy_(rotation @ c)
