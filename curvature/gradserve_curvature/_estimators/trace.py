"""The trace by XTrace, with normalised probes.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import asked_for_half, in_enough_precision
from gradserve_curvature._estimators.products import Products, Progress, SymmetricOperator
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.sketch import exact_diagonal, planned_products, sketch
from gradserve_curvature._estimators.vectors import Draws, column_blocks, dot, inner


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
    """Unbiased estimates for each parameter's own block, which sum to `trace`. `std_error` does not bound them."""
    products: int


def trace(
    op: SymmetricOperator, *, max_products: int = 100, seed: int = 0, progress: Progress | None = None
) -> TraceResult:
    """The trace: an unbiased estimate, exact when `max_products` reaches the size or exceeds twice the rank.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        max_products: How many products to spend.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> trace(matrix).std_error
        0.0
    """
    return in_enough_precision(op, lambda matrix: _trace(matrix, max_products, seed, progress))


def _trace(matrix: SymmetricOperator, max_products: int, seed: int, progress: Progress | None) -> TraceResult:
    op = real_form(matrix)
    products = Products(op, planned_products(op, "trace", max_products), progress)
    if products.most == op.size:
        shares, std_error = exact_diagonal(products).double(), 0.0
    else:
        estimator = _XTrace(products, Draws(op, seed).normal(products.most // 2))
        shares, std_error = estimator.shares(), estimator.std_error()
    if half := asked_for_half(matrix):  # the forward pass's rounding is in every product, and does not average out
        std_error = math.hypot(std_error, torch.finfo(half).eps * float(shares.abs().sum()))
    parts = shares.split([parameter.numel() for parameter in op.parameters.values()])
    per_parameter = dict(zip(op.parameters, torch.stack([part.sum() for part in parts]).tolist(), strict=True))
    return TraceResult(math.fsum(per_parameter.values()), std_error, per_parameter, products.done)


class _XTrace:
    """The mean of tᵢ = tr(PᵢM) + νᵢ·gᵢᵀMgᵢ, where gᵢ = (I − Pᵢ)ωᵢ and νᵢ = rank(I − Pᵢ)/‖gᵢ‖².

    Row i of each small matrix belongs to probe i, and is in the coordinates of Q.
    """

    def __init__(self, products: Products, omega: Tensor) -> None:
        self.omega = omega
        self.q, self.z, self.r, self.s = sketch(products, omega)
        h, omega_z = inner(self.z, self.q), inner(omega, self.z)
        self.h = (h + h.T) / 2  # Q·M·Qᵀ
        self.w = inner(omega, self.q)  # ωᵢ
        self.x = self._projected(self.w)  # Pᵢωᵢ
        self.mg = omega_z - self.x @ self.h  # Mgᵢ
        self.shs = _rowwise(self.s @ self.h, self.s)
        self.gmg = _rowwise(self.w, self.r) - _rowwise(self.x, omega_z + self.mg)
        self.gg = h.new_tensor([dot(probe, probe) for probe in omega]) - _rowwise(self.x, self.x)
        self.dimensions = omega.shape[1] - len(self.q) + _rowwise(self.s, self.s)
        self.nu = self.dimensions / self.gg

    def shares(self) -> Tensor:
        """Each coordinate's share: the diagonal of PM + MP − PMP, and νg ⊙ (I − P)Mg for that of (I − P)M(I − P)."""
        count, s, h = len(self.omega), self.s, self.h
        mean_lost = s.T @ s / count
        mean_p = torch.eye(len(h), dtype=torch.float64) - mean_lost
        mean_pmp = h - mean_lost @ h - h @ mean_lost + s.T @ (self.shs[:, None] * s) / count
        outside = self.r - self._projected(self.mg)
        mean_p, mean_pmp, outside, x, nu = (m.to(self.q.device) for m in (mean_p, mean_pmp, outside, self.x, self.nu))
        shares = torch.empty_like(self.omega[0], dtype=torch.float64)
        for block in column_blocks(self.omega):
            q, z = self.q[:, block].double(), self.z[:, block].double()
            sketched = (q * (2 * mean_p @ z - mean_pmp @ q)).sum(0)
            shares[block] = sketched + nu @ ((self.omega[:, block] - x @ q) * (outside @ q - x @ z)) / count
        return shares

    def std_error(self) -> float:
        """The paper's estimate treats the tᵢ as independent. Their covariance is added here, and so is rounding."""
        samples = self.nu * self.gmg - self.shs  # tᵢ, less the tr(H) that all have
        variance = float(samples.var()) / len(samples) + max(0.0, self._covariance())
        rounding = 4 * torch.finfo(self.q.dtype).eps * float(torch.linalg.eigvalsh(self.h).abs().sum())
        return math.sqrt(variance + rounding**2)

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
