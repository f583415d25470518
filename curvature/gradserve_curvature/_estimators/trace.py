"""The trace by XTrace, with normalised probes, or where that does not fit by plain ones.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import asked_for_half, in_enough_precision
from gradserve_curvature._estimators.preconditioning import preconditioned
from gradserve_curvature._estimators.probing import METHODS, ColumnsState, Method, ProbesState, probed, with_least_noise
from gradserve_curvature._estimators.products import Progress, SymmetricOperator
from gradserve_curvature._estimators.sketch import SketchState
from gradserve_curvature._estimators.vectors import column_blocks, inner, norm
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.spilling import Spill
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class TraceResult:
    """What `trace` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> list(trace(matrix).per_parameter)
        ['weight', 'bias']
    """

    trace: float
    std_error: float
    """Of `trace`; 0 where every column was computed, in float32 or wider."""
    per_parameter: dict[str, float]
    """Unbiased estimates for each parameter's own block, which sum to `trace`."""
    per_parameter_std_error: dict[str, float]
    products: int
    method: Method
    """One of "exact", from every column; "sketch"; and "probes", where the sketch did not fit."""


def trace(
    op: SymmetricOperator,
    *,
    max_products: int = 100,
    preconditioner: Tree = None,
    memory_budget: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    spill: Spill | None = None,
    journal: Journal = NO_JOURNAL,
) -> TraceResult:
    """The trace: an unbiased estimate, exact when `max_products` reaches the size, or twice a GGN's or a Fisher's rank.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        max_products: How many products to spend.
        preconditioner: The diagonal of a positive P, shaped like the parameters. The matrix is then P^-½·M·P^-½.
        memory_budget: In bytes. By default half of the free memory. The sketch needs 1.5 vectors for each product. If
            they do not fit, plain probes give a noisier estimate.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.
        spill: Where a job lets vectors go that do not fit `memory_budget`.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> trace(matrix).std_error
        0.0
    """

    def compute(matrix: SymmetricOperator) -> TraceResult:
        real = preconditioned(matrix, preconditioner)
        state, products = probed(real, "trace", max_products, memory_budget, seed, progress, spill, journal)
        sizes = [parameter.numel() for parameter in real.parameters.values()]
        if isinstance(state, ColumnsState):
            parts = torch.stack([part.sum() for part in state.diagonal.double().split(sizes)]).cpu()
            errors, std_error = torch.zeros_like(parts), 0.0
        elif isinstance(state, ProbesState):
            parts, errors, std_error = _of_independent(torch.cat(state.by_parameter), real.dtype)
        else:
            parts, errors, std_error = _XTrace(state).estimates(sizes)
        if half := asked_for_half(matrix):  # the forward pass's rounding is in every product, and does not average out
            rounding = torch.finfo(half).eps * parts.abs()
            errors, std_error = errors.hypot(rounding), math.hypot(std_error, float(rounding.sum()))
        per_parameter, of_each = (dict(zip(real.parameters, row.tolist(), strict=True)) for row in (parts, errors))
        return TraceResult(math.fsum(parts.tolist()), std_error, per_parameter, of_each, products, METHODS[type(state)])

    with with_least_noise(op):
        return in_enough_precision(op, compute, journal=journal)


def _of_independent(samples: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """From (probes, parameters): each parameter's mean and its standard error, and that of their sum."""
    means = samples.mean(0)
    rounding = 4 * torch.finfo(dtype).eps * means.abs()
    errors = (samples.var(0) / len(samples) + rounding**2).sqrt()
    return means, errors, math.sqrt(float(samples.sum(1).var() / len(samples) + rounding.sum() ** 2))


class _XTrace:
    """The mean of tᵢ = tr(PᵢM) + νᵢ·gᵢᵀMgᵢ, where gᵢ = (I − Pᵢ)ωᵢ and νᵢ = rank(I − Pᵢ)/‖gᵢ‖².

    Row i of each small matrix belongs to probe i, and is in the coordinates of Q.
    """

    def __init__(self, state: SketchState) -> None:
        self.omega = omega = state.probes
        self.q, self.z, self.r, self.s = state.sketch()
        h, omega_z = inner(self.z, self.q), inner(omega, self.z)
        self.h = (h + h.T) / 2  # Q·M·Qᵀ
        self.w = inner(omega, self.q)  # ωᵢ
        self.x = self._projected(self.w)  # Pᵢωᵢ
        self.mg = omega_z - self.x @ self.h  # Mgᵢ
        self.shs = _rowwise(self.s @ self.h, self.s)
        self.gmg = _rowwise(self.w, self.r) - _rowwise(self.x, omega_z + self.mg)
        self.gg = h.new_tensor([norm(omega[i]) ** 2 for i in range(len(omega))]) - _rowwise(self.x, self.x)
        self.dimensions = omega.shape[1] - len(self.q) + _rowwise(self.s, self.s)
        self.nu = self.dimensions / self.gg

    def estimates(self, sizes: list[int]) -> tuple[Tensor, Tensor, float]:
        """The trace of each run of so many coordinates, its standard error, and that of the whole.

        The paper's estimate treats the tᵢ as independent. Their covariance is added here, and so is rounding. It is
        known only for the whole, and each part's error grows by the same factor.
        """
        means, errors, _ = _of_independent(self._by_parameter(sizes), self.q.dtype)
        samples = self.nu * self.gmg - self.shs  # tᵢ, less the tr(H) that all have
        apart = float(samples.var()) / len(samples)
        variance = apart + max(0.0, self._covariance())
        rounding = 4 * torch.finfo(self.q.dtype).eps * float(torch.linalg.eigvalsh(self.h).abs().sum())
        errors = (errors**2 * (variance / apart if apart > rounding**2 else 1) + rounding**2).sqrt()
        return means, errors, math.sqrt(variance + rounding**2)

    def _by_parameter(self, sizes: list[int]) -> Tensor:
        """Each tᵢ in parts: the diagonal of PM + MP − PMP, and νg ⊙ (I − P)Mg for that of (I − P)M(I − P)."""
        small = self.s, self.h, self.r - self._projected(self.mg), self.x, self.nu[:, None], self.shs[:, None]
        s, h, outside, x, nu, shs = (matrix.to(self.q.device) for matrix in small)
        ends = torch.tensor(sizes).cumsum(0).to(self.q.device)
        samples = s.new_zeros(len(s), len(sizes))
        for block in column_blocks(self.omega):
            q, z = self.q[:, block].double(), self.z[:, block].double()
            hq, lost = h @ q, s @ q
            shares = (q * (2 * z - hq)).sum(0) + lost * (2 * (s @ (hq - z)) - shs * lost)
            shares += nu * (self.omega[:, block] - x @ q) * (outside @ q - x @ z)
            columns = torch.arange(block.start, block.start + q.shape[1], device=q.device)
            samples.index_add_(1, torch.bucketize(columns, ends, right=True), shares)
        return samples.cpu()

    def _covariance(self) -> float:
        """Cov(tᵢ, tⱼ) = E[ΔᵢⱼΔⱼᵢ], where Δᵢⱼ is the change in tᵢ when probe j is left out as well.

        That takes from Pᵢ the unit vector u along sⱼ − (sᵢ·sⱼ)sᵢ, and adds (u·ωᵢ)u to gᵢ.
        """
        count = len(self.s)
        changes = torch.zeros(count, count, dtype=torch.float64)
        for i, s_i in enumerate(self.s):
            u = torch.nn.functional.normalize(self.s - torch.outer(self.s @ s_i, s_i), dim=1)
            uhu, uw = _rowwise(u @ self.h, u), u @ self.w[i]
            nu = (self.dimensions[i] + _rowwise(u, u)) / (self.gg[i] + uw**2)
            gmg = self.gmg[i] + 2 * uw * (u @ self.mg[i]) + uw**2 * uhu
            changes[i] = nu * gmg - uhu - self.nu[i] * self.gmg[i]
        changes.fill_diagonal_(0)
        return float((changes * changes.T).sum()) / (count * (count - 1))

    def _projected(self, rows: Tensor) -> Tensor:
        return rows - self.s * _rowwise(self.s, rows)[:, None]


def _rowwise(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)
