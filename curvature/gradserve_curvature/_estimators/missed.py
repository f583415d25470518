"""Whether M has an eigenvalue beyond a threshold τ that a Lanczos basis has missed.

One start vector meets each eigenspace in a single direction, so the basis alone cannot tell. But M − τ has as many
positive eigenvalues as T − τ and its Schur complement together (Haynsworth, 1968), and that complement is at most
S − τ, where, on the space orthogonal to V,

    S = M + Fᵀ·(Σ cᵢcᵢᵀ / (τ − θᵢ) over the Ritz values θᵢ < τ)·F.

So nothing is missed if τ − S is positive definite. Conjugate gradients on (τ − S)x = z find out: while they meet only
positive curvature, their residual keeps at least z's component along any eigenvector of S beyond τ. For a standard
normal z that component is standard normal, and so is smaller than δ with probability below δ (compare Kuczyński and
Woźniakowski, 1992). Only the eigenvalues near τ that V has not absorbed slow them down.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._estimators.krylov import KrylovBasis, RitzPairs
from gradserve_curvature._estimators.vectors import add_combination, dot, norm, orthonormalise, project_out
from gradserve_curvature._tensors.state import State

MISS_PROBABILITY = 1e-3


@dataclass(eq=False)
class Search(State):
    """Above τ in the spectrum of side·M, with conjugate gradients in their Lanczos form."""

    tau: float
    side: int
    schur: Tensor
    q: Tensor
    q_before: Tensor
    direction: Tensor
    """If something was missed, it brings a Ritz value beyond τ into the basis."""
    residual: float
    verdict: Literal["open", "nothing missed", "missed"]
    beta: float = 0.0
    pivot: float = 1.0

    @classmethod
    def start(cls, tau: float, side: int, basis: KrylovBasis, ritz: RitzPairs, z: Tensor) -> "Search":
        below = ritz.taken(side * ritz.values < tau)
        schur = below.couplings.T @ (below.couplings / (tau - side * below.values)[:, None])
        _, residual = orthonormalise(basis.known, z)
        return cls(
            tau, side, schur, z, torch.zeros_like(z), z.clone(), residual, "open" if residual else "nothing missed"
        )

    def step(self, basis: KrylovBasis, multiply: Callable[[Tensor], Tensor]) -> None:
        q = self.q
        w = multiply(q).mul_(self.side).sub_(self.q_before, alpha=self.beta)
        if len(self.schur):
            add_combination(w, basis.frontier, self.schur @ basis.along_frontier(q))
        alpha = dot(q, w)
        project_out(basis.known, w.sub_(q, alpha=alpha))
        self.pivot = self.tau - alpha - self.beta**2 / self.pivot  # the curvature of τ − S along the direction
        self.beta = norm(w)
        if self.pivot <= torch.finfo(q.dtype).eps * self.beta:
            self.verdict = "missed"
            return
        self.residual *= self.beta / self.pivot
        if self.residual <= MISS_PROBABILITY:
            self.verdict = "nothing missed"
            return
        self.q, self.q_before = w.div_(self.beta), q
        self.direction.mul_(self.beta / self.pivot).add_(self.q)
