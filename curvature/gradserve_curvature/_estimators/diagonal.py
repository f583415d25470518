"""The diagonal by XDiag.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import in_enough_precision
from gradserve_curvature._estimators.probing import METHODS, ColumnsState, Method, ProbesState, probed, with_least_noise
from gradserve_curvature._estimators.products import Progress, SymmetricOperator
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.sketch import SketchState
from gradserve_curvature._estimators.vectors import column_blocks
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.spilling import Spill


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
    method: Method
    """One of "exact", from every column; "sketch"; and "probes", where the sketch did not fit."""


def diagonal(
    op: SymmetricOperator,
    *,
    max_products: int = 100,
    memory_budget: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    spill: Spill | None = None,
    journal: Journal = NO_JOURNAL,
) -> DiagonalResult:
    """The diagonal: an unbiased estimate, exact when `max_products` reaches the size, or is well over twice
    the rank of a GGN or a Fisher.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        max_products: How many products to spend.
        memory_budget: In bytes. By default half of the free memory. The sketch needs 1.5 vectors for each product. If
            they do not fit, plain probes give a noisier estimate.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.
        spill: Where a job lets vectors go that do not fit `memory_budget`.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> diagonal(matrix).diagonal["bias"]
        tensor([1.1000, 1.1000])
    """

    def compute(matrix: SymmetricOperator) -> DiagonalResult:
        real = real_form(matrix)
        state, products = probed(real, "diagonal", max_products, memory_budget, seed, progress, spill, journal)
        if isinstance(state, ProbesState):
            assert state.total is not None
            flat = state.total / state.count
        else:
            flat = state.diagonal if isinstance(state, ColumnsState) else _xdiag(state)
        return DiagonalResult(real.unflatten(flat), products, METHODS[type(state)])

    with with_least_noise(op):
        return in_enough_precision(op, compute, journal=journal)


def _xdiag(state: SketchState) -> Tensor:
    """The mean over the probes of diag(PᵢM) + ωᵢ ⊙ (I − Pᵢ)Mωᵢ."""
    omega, (q, z, r, s) = state.probes, state.sketch()
    mean_projector = (torch.eye(len(q), dtype=torch.float64) - s.T @ s / len(omega)).to(q.device)
    outside = (s * (s * r).sum(1, keepdim=True)).to(q.device)  # (I − Pᵢ)Mωᵢ, in the coordinates of Q
    flat = torch.empty_like(omega[0])
    for block in column_blocks(omega):
        q_block = q[:, block].double()
        flat[block] = (mean_projector @ q_block * z[:, block]).sum(0) + (outside @ q_block * omega[:, block]).mean(0)
    return flat
