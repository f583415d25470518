"""The diagonal by XDiag.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import in_enough_precision
from gradserve_curvature._estimators.products import Products, Progress, SymmetricOperator
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.sketch import exact_diagonal, planned_products, sketch
from gradserve_curvature._estimators.vectors import Draws, column_blocks


@dataclass(frozen=True)
class DiagonalResult:
    """What `diagonal` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> diagonal(matrix).diagonal["weight"].shape
        torch.Size([2, 3])
    """

    diagonal: dict[str, Tensor]
    """A complex entry holds that of the real part, and as its imaginary part that of the imaginary."""
    products: int


def diagonal(
    op: SymmetricOperator, *, max_products: int = 100, seed: int = 0, progress: Progress | None = None
) -> DiagonalResult:
    """The diagonal: an unbiased estimate, exact when `max_products` reaches the size or well exceeds twice the rank.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        max_products: How many products to spend.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> diagonal(matrix).diagonal["bias"]
        tensor([1.1000, 1.1000])
    """
    return in_enough_precision(op, lambda matrix: _diagonal(real_form(matrix), max_products, seed, progress))


def _diagonal(op: SymmetricOperator, max_products: int, seed: int, progress: Progress | None) -> DiagonalResult:
    products = Products(op, planned_products(op, "diagonal", max_products), progress)
    if products.most == op.size:
        flat = exact_diagonal(products)
    else:
        flat = _xdiag(products, Draws(op, seed).signs(products.most // 2))
    return DiagonalResult(op.unflatten(flat), products.done)


def _xdiag(products: Products, omega: Tensor) -> Tensor:
    """The mean over the probes of diag(PᵢM) + ωᵢ ⊙ (I − Pᵢ)Mωᵢ."""
    q, z, r, s = sketch(products, omega)
    mean_projector = (torch.eye(len(q), dtype=torch.float64) - s.T @ s / len(omega)).to(q.device)
    outside = (s * (s * r).sum(1, keepdim=True)).to(q.device)  # (I − Pᵢ)Mωᵢ, in the coordinates of Q
    flat = torch.empty_like(omega[0])
    for block in column_blocks(omega):
        q_block = q[:, block].double()
        flat[block] = (mean_projector @ q_block * z[:, block]).sum(0) + (outside @ q_block * omega[:, block]).mean(0)
    return flat
