"""The steps by which `eigen` grows its basis until the wanted pairs converge, and searches for any that it missed."""

import sys
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._estimators.krylov import KrylovBasis, RitzPairs
from gradserve_curvature._estimators.missed import Search
from gradserve_curvature._estimators.precision import ROUNDING_IN_EPS
from gradserve_curvature._estimators.products import Products
from gradserve_curvature._estimators.vectors import Draws, norm
from gradserve_curvature._tensors.state import State


@dataclass(eq=False)
class EigenState(State):
    basis: KrylovBasis
    lead: Tensor | None = None  # a direction to take in next
    phase: Literal["converging", "searching", "complete"] = "converging"
    matrix_norm: float = 0.0
    search: Search | None = None
    sides_searched: int = 0
    draws: int = 0  # of random vectors


class Lanczos:
    """Steps `state`, which can be saved between any two steps. A step takes at most one product."""

    def __init__(
        self,
        state: EigenState,
        products: Products,
        scaling: Tensor | None,
        k: int,
        sides: tuple[int, ...],
        tol: float,
        seed: int,
    ) -> None:
        self._products, self._scaling, self._k, self._sides, self._tol = products, scaling, k, sides, tol
        self.state, self.basis, self._op, self._draws = state, state.basis, products.op, Draws(products.op, seed)
        self._update_ritz_pairs()

    @property
    def is_done(self) -> bool:
        needs_a_product = self.state.phase == "converging" or self.state.search is not None
        return self.state.phase == "complete" or (needs_a_product and self._products.left <= 0)

    def step(self) -> None:
        state = self.state
        if state.phase == "searching":
            self._search()
        else:
            self._grow(state.lead)
            state.lead = None
            if len(self.ritz.values) >= self._k and not len(self._unconverged()):
                state.phase, state.sides_searched = "searching", 0

    def residuals(self, pairs: RitzPairs) -> Tensor:
        # The recurrence's residual goes on falling where the true one has met rounding.
        rounding = torch.finfo(self._op.dtype).eps * self.state.matrix_norm
        lengths: Tensor = pairs.couplings.norm(dim=1).clamp(min=rounding)
        return lengths / self._scales(pairs.values)

    def measured(self, vectors: Tensor, values: Tensor) -> Tensor:
        """The residuals of these pairs, by products of their own."""
        pairs = zip(vectors, values.tolist(), strict=True)
        lengths = values.new_tensor([norm(self._multiply(v).sub_(v, alpha=value)) for v, value in pairs])
        return lengths / self._scales(values)

    def _grow(self, lead: Tensor | None) -> None:
        if not self.basis.has_room_for(1 if lead is None else 2):
            self._restart()
        if lead is not None:
            self.basis.take_in(lead, self._multiply)
        elif len(unconverged := self._unconverged()):
            self.basis.advance(unconverged[0], self._multiply)
        else:  # at the start, or in an invariant subspace of fewer than k dimensions
            self.basis.take_in(self._draw(), self._multiply)
        self._update_ritz_pairs()

    def _draw(self) -> Tensor:
        self.state.draws += 1
        return self._draws.normal(self.state.draws - 1)

    def _search(self) -> None:
        state = self.state
        if state.sides_searched == len(self._sides) or len(self.basis.known) == self._op.size:
            state.phase = "complete"
            return
        if state.search is None:
            last = self.ritz.values[self._k - 1]
            tau = float(self._extremeness(last) + self._tol * self._scales(last))
            state.search = Search.start(tau, self._sides[state.sides_searched], self.basis, self.ritz, self._draw())
        else:
            state.search.step(self.basis, self._multiply)
        if state.search.verdict == "missed":
            state.phase, state.lead, state.search = "converging", state.search.direction, None
        elif state.search.verdict == "nothing missed":
            state.sides_searched, state.search = state.sides_searched + 1, None

    def _restart(self) -> None:
        # Half of the spare rows keep the next best pairs, which is what makes a restart lose little.
        spare = len(self.basis.rows) - self._k - len(self.basis.frontier) - 3
        self.basis.restart(self.ritz.taken(slice(self._k + max(0, spare // 2))))
        self._update_ritz_pairs()

    def _update_ritz_pairs(self) -> None:
        ritz = self.basis.ritz_pairs()
        self.ritz = ritz.taken(self._extremeness(ritz.values).argsort(descending=True, stable=True))
        self.state.matrix_norm = max([self.state.matrix_norm, *ritz.values.abs().tolist()])

    def _unconverged(self) -> Tensor:
        """The residuals, as directions in the frontier, of the wanted pairs that are not yet good enough."""
        wanted = self.ritz.taken(slice(self._k))
        return wanted.couplings[self.residuals(wanted) > self._tol]

    def _extremeness(self, values: Tensor) -> Tensor:
        return values.abs() if len(self._sides) == 2 else self._sides[0] * values

    def _scales(self, values: Tensor) -> Tensor:
        rounding = ROUNDING_IN_EPS * torch.finfo(self._op.dtype).eps * self.state.matrix_norm
        return values.abs().clamp(min=max(rounding, sys.float_info.min) / self._tol)

    def _multiply(self, vector: Tensor) -> Tensor:
        if self._scaling is None:
            return self._products(vector[None])[0]
        return self._products((self._scaling * vector)[None])[0].mul_(self._scaling)
