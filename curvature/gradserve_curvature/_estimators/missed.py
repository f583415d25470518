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
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.krylov import KrylovBasis, RitzPairs
from gradserve_curvature._estimators.vectors import dot, norm, orthonormalise, project_out

MISS_PROBABILITY = 1e-3


class Search(NamedTuple):
    nothing_missed: bool
    lead: Tensor | None = None
    """A direction that brings a Ritz value beyond τ into the basis. With neither, the products ran out."""


def search_beyond(
    tau: float,
    side: int,
    basis: KrylovBasis,
    ritz: RitzPairs,
    multiply: Callable[[Tensor], Tensor],
    z: Tensor,
    max_products: int,
) -> Search:
    """Search above τ in the spectrum of side·M, with conjugate gradients in their Lanczos form."""
    below = ritz.taken(side * ritz.values < tau)
    schur = below.couplings.T @ (below.couplings / (tau - side * below.values)[:, None])
    _, residual = orthonormalise(basis.known, z)
    q, q_before, direction = z, torch.zeros_like(z), z.clone()
    beta, pivot = 0.0, 1.0
    if not residual:
        return Search(nothing_missed=True)
    for _ in range(max_products):
        w = multiply(q).mul_(side).sub_(q_before, alpha=beta)
        if len(schur):
            w.addmv_(basis.frontier.T, (schur @ basis.along_frontier(q)).to(w))
        alpha = dot(q, w)
        project_out(basis.known, w.sub_(q, alpha=alpha))
        pivot = tau - alpha - beta**2 / pivot  # the curvature of τ − S along the direction
        beta = norm(w)
        if pivot <= torch.finfo(z.dtype).eps * beta:
            return Search(nothing_missed=False, lead=direction)
        residual *= beta / pivot
        if residual <= MISS_PROBABILITY:
            return Search(nothing_missed=True)
        q, q_before = w.div_(beta), q
        direction.mul_(beta / pivot).add_(q)
    return Search(nothing_missed=False)
