"""The density of the eigenvalues by stochastic Lanczos quadrature.

Golub and Welsch (1969), "Calculation of Gauss quadrature rules"; Lin, Saad and Yang (2016), "Approximating spectral
densities of large matrices".
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import in_enough_precision
from gradserve_curvature._estimators.preconditioning import preconditioned
from gradserve_curvature._estimators.products import (
    COPIES_OF_A_ROW_IN_A_PASS,
    Products,
    Progress,
    SymmetricOperator,
    check_budget,
    check_count,
    finished,
    resumed,
    row_bytes,
)
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import Draws, orthonormalise, stacked
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.state import State
from gradserve_curvature._tensors.trees import Tree

_GRID_POINTS = 1024
_KERNEL_WIDTH = 0.005  # of the range of the nodes
_MOST_BASIS_BYTES = 2**29
_MOST_PADDED_STEPS = 256
_NODES_AT_ONCE = 512  # each takes a column as long as the grid
_BYTES_OF_A_RUN = 1000  # Python's and torch's own objects


@dataclass(frozen=True)
class DensityResult:
    """What `density` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> result = density(matrix)
        >>> round(torch.trapezoid(result.density, result.grid).item(), 3)
        1.0
    """

    grid: Tensor
    density: Tensor
    """The quadrature under a Gaussian kernel, whose deviation is 0.5% of the range of the nodes. It integrates to 1."""
    nodes: Tensor
    """(probes, steps), ascending. A probe that needs fewer steps repeats its last node, with no weight.

    With over 256 `steps`, there are no more columns than the matrix has.
    """
    weights: Tensor
    """(probes, steps); each probe's sum to 1."""
    products: int


def density(
    op: SymmetricOperator,
    *,
    steps: int = 64,
    probes: int = 4,
    preconditioner: Tree = None,
    memory_budget: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    journal: Journal = NO_JOURNAL,
) -> DensityResult:
    """The density of the eigenvalues.

    Each probe v gives a rule Σ weight·f(node) that equals vᵀf(M)v for polynomials of degree below 2·steps.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        steps: The products for each probe. More resolve finer detail.
        probes: How many random vectors to average over.
        preconditioner: The diagonal of a positive P, shaped like the parameters. The matrix is then P^-½·M·P^-½.
        memory_budget: In bytes, for its vectors. With less, it does not reorthogonalise, and then takes fewer probes
            at a time.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> density(matrix, steps=4, probes=2).nodes.shape
        torch.Size([2, 4])
    """
    check_count("steps", steps)
    check_count("probes", probes)
    check_budget(memory_budget)

    def compute(matrix: SymmetricOperator) -> DensityResult:
        real = preconditioned(matrix, preconditioner)
        products = Products(real, probes * min(steps, real.size), progress, journal=journal)
        return _density(products, steps, probes, memory_budget, seed)

    return in_enough_precision(op, compute, journal=journal)


def _first_state(op: SymmetricOperator, steps: int, probes: int, budget: int | None, seed: int) -> "DensityState":
    most_steps = min(steps, op.size)
    # Without reorthogonalisation a node may come twice, but the copies share its weight and the rule stays good.
    fits = probes * most_steps * row_bytes(op) <= min(_MOST_BASIS_BYTES, math.inf if budget is None else budget)
    remembered, at_once = most_steps if fits else 2, probes
    if not fits and budget is not None:
        at_once = max(1, min(probes, budget // ((3 + COPIES_OF_A_ROW_IN_A_PASS) * row_bytes(op))))
    make_room(
        op,
        f"density with probes={probes:,} and steps={steps:,}",
        "Lower probes or steps",
        vectors=at_once * (remembered + 3),  # the latest, its copy in the stack, and its product
        host_bytes=probes * (_BYTES_OF_A_RUN + 16 * _columns(op, steps)),
    )
    return DensityState(probes, most_steps, remembered, at_once, seed)


def _columns(op: SymmetricOperator, steps: int) -> int:
    return steps if steps <= _MOST_PADDED_STEPS else min(steps, op.size)


def _density(products: Products, steps: int, probes: int, budget: int | None, seed: int) -> DensityResult:
    op, columns = products.op, _columns(products.op, steps)
    runs = finished(resumed(lambda: _first_state(op, steps, probes, budget, seed), products), products).runs
    # The tridiagonal matrix, its eigenvectors, and LAPACK's room for two more.
    taken = max(len(run.alphas) for run in runs)
    if taken > _MOST_PADDED_STEPS:
        make_room(op, f"density with steps={steps:,}", "Lower steps", vectors=0, host_bytes=4 * 8 * taken**2)
    nodes, weights = (torch.stack(column) for column in zip(*(run.quadrature(columns) for run in runs), strict=True))
    grid, smoothed = _smoothed(nodes.flatten(), weights.flatten() / probes, torch.finfo(op.dtype).eps)
    return DensityResult(grid, smoothed, nodes, weights, products.done)


@dataclass(eq=False)
class ProbeRun(State):
    """One probe's tridiagonal matrix. Each vector is made orthogonal to those before it that `ring` has room for."""

    latest: Tensor
    ring: Tensor
    alphas: list[float] = field(default_factory=list)
    betas: list[float] = field(default_factory=list)
    matrix_norm: float = 0.0
    has_ended: bool = False

    def take(self, image: Tensor) -> None:
        done = len(self.alphas)
        at = done % len(self.ring)
        self.ring[at] = self.latest
        components, beta = orthonormalise(self.ring[: done + 1], image)
        self.alphas.append(float(components[at]))
        self.betas.append(beta)
        self.matrix_norm = max(self.matrix_norm, abs(self.alphas[-1]), beta)
        self.latest, self.has_ended = image, beta <= 8 * torch.finfo(image.dtype).eps * self.matrix_norm

    def quadrature(self, columns: int) -> tuple[Tensor, Tensor]:
        alphas, betas = (torch.tensor(entries, dtype=torch.float64) for entries in (self.alphas, self.betas[:-1]))
        nodes, vectors = torch.linalg.eigh(alphas.diag() + betas.diag(1) + betas.diag(-1))
        unused = columns - len(nodes)
        return torch.cat([nodes, nodes[-1].expand(unused)]), torch.cat([vectors[0] ** 2, nodes.new_zeros(unused)])


@dataclass(eq=False)
class DensityState(State):
    """Probes step together, `at_once` at a time, so that they share each pass over the data."""

    probes: int
    steps: int
    remembered: int
    at_once: int
    seed: int
    runs: list[ProbeRun] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return len(self.runs) == self.probes and not self._going()

    def step(self, products: Products) -> None:
        if not self._going():
            draws, size = Draws(products.op, self.seed), products.op.size
            for number in range(len(self.runs), min(self.probes, len(self.runs) + self.at_once)):
                probe = draws.signs(number).div_(math.sqrt(size))
                self.runs.append(ProbeRun(probe, probe.new_empty(self.remembered, size)))
            del probe
        going = self._going()
        for run, image in zip(going, products(stacked([run.latest for run in going])), strict=True):
            run.take(image)
            if run.has_ended or len(run.alphas) == self.steps:
                run.latest, run.ring, run.has_ended = image.new_empty(0), image.new_empty(0), True

    def _going(self) -> list[ProbeRun]:
        return [run for run in self.runs[-self.at_once :] if not run.has_ended]


def _smoothed(nodes: Tensor, weights: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    low, high = float(nodes.min()), float(nodes.max())
    magnitude = max(-low, high)
    is_one_point = high - low <= 100 * eps * magnitude
    sigma = _KERNEL_WIDTH * ((magnitude or 1.0) if is_one_point else high - low)
    grid = torch.linspace(low - 6 * sigma, high + 6 * sigma, _GRID_POINTS, dtype=torch.float64)
    smoothed, counts = torch.zeros_like(grid), weights > 0
    for some, their_weights in zip(
        nodes[counts].split(_NODES_AT_ONCE), weights[counts].split(_NODES_AT_ONCE), strict=True
    ):
        smoothed += torch.exp(-0.5 * ((grid[:, None] - some) / sigma) ** 2) @ their_weights
    return grid, smoothed / torch.trapezoid(smoothed, grid)
