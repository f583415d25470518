"""Determinants and solves."""

import torch
from torch import Tensor

LARGEST = 128  # rows; the polynomial takes as many matrix products


def det(A: Tensor) -> Tensor:
    """Torch differentiates it through the inverse, which a singular matrix lacks. But it is only a polynomial.

    With A = U·S·Vᴴ and U and V held fixed, the polynomial is taken at a diagonal matrix, where nothing cancels.
    """
    if not 0 < A.shape[-1] <= LARGEST:  # whose derivative at a singular matrix is NaN, and so is refused
        sign, logarithm = torch.linalg.slogdet(A)
        by_logarithm: Tensor = sign * logarithm.exp()
        return by_logarithm
    u, s, vh = torch.linalg.svd(A.detach().nan_to_num())
    phase: Tensor = torch.linalg.slogdet(u @ vh).sign
    return phase * _without_division(torch.diag_embed(s) + u.mH @ (A - A.detach()) @ vh.mH)


def is_nearly_singular(LU: Tensor) -> bool:
    """Torch's second derivative loses as many digits as the pivots span."""
    if not LU.numel():
        return False
    pivots = LU.diagonal(dim1=-2, dim2=-1).abs()
    limit = torch.finfo(LU.dtype).eps ** 0.5 if LU.shape[-1] <= LARGEST else 0
    return bool((pivots.amin(-1) <= limit * pivots.amax(-1)).any())


def _without_division(a: Tensor) -> Tensor:
    """Bird (2011): X ← μ(X)·A, where μ keeps what is above the diagonal, and puts −Σ Xⱼⱼ over j > i at (i, i)."""
    size, x = a.shape[-1], a
    later = torch.ones(size, size, dtype=a.dtype, device=a.device).tril(-1)
    for _ in range(size - 1):
        x = (x.triu(1) - torch.diag_embed(x.diagonal(dim1=-2, dim2=-1) @ later)) @ a
    return x[..., 0, 0] if size % 2 else -x[..., 0, 0]


# Torch's forward mode of the next three takes a factorisation of A for a constant.


def det_by_factors(A: Tensor, result: Tensor) -> Tensor:
    pivots = _pivots(A)
    return result * (pivots / pivots.detach()).prod(-1)


def slogdet(A: Tensor, sign: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(A)
    turn = (pivots / pivots.detach()).log().sum(-1).imag if A.is_complex() else None
    return sign if turn is None else sign * (1j * turn).exp(), pivots.abs().log().sum(-1)


def solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    are_vectors = B.dim() == 1 or B.shape == A.shape[:-1]
    factors, order, _ = torch.linalg.lu_factor_ex(A)
    solution: Tensor = torch.linalg.lu_solve(factors, order, B[..., None] if are_vectors else B, left=left)
    return solution[..., 0] if are_vectors else solution


def _pivots(A: Tensor) -> Tensor:
    factors: Tensor = torch.linalg.lu_factor_ex(A).LU
    return factors.diagonal(dim1=-2, dim2=-1)


def cholesky_inverse(self: Tensor, upper: bool = False) -> Tensor:
    """Torch's forward mode reads the half of the tangent that the operator ignores."""
    identity = torch.eye(self.shape[-1], dtype=self.dtype, device=self.device)
    inverse: Tensor = torch.linalg.solve_triangular(self, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """H₁·H₂·… with Hᵢ = I − τᵢ·vᵢ·vᵢᴴ, which `parametrizations.orthogonal` uses."""
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors, product = input.tril(-1) + identity, identity.expand_as(input).clone()
    for i in reversed(range(tau.shape[-1])):
        v = vectors[..., i : i + 1]
        product = product - tau[..., i, None, None] * v @ (v.mH @ product)
    return product
