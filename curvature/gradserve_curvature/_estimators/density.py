"""The density of the eigenvalues by stochastic Lanczos quadrature.

Golub and Welsch (1969), "Calculation of Gauss quadrature rules"; Lin, Saad and Yang (2016), "Approximating spectral
densities of large matrices".
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradserve_curvature._estimators.precision import in_enough_precision
from gradserve_curvature._estimators.products import Products, Progress, SymmetricOperator, check_count, finished
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import Draws, orthonormalise
from gradserve_curvature._tensors.state import State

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
    memory_budget: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> DensityResult:
    """The density of the eigenvalues.

    Each probe v gives a rule Σ weight·f(node) that equals vᵀf(M)v for polynomials of degree below 2·steps.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        steps: The products for each probe. More resolve finer detail.
        probes: How many random vectors to average over.
        memory_budget: In bytes, for the vectors that are kept to reorthogonalise against. It is at most 512 MiB.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> density(matrix, steps=4, probes=2).nodes.shape
        torch.Size([2, 4])
    """
    check_count("steps", steps)
    check_count("probes", probes)
    if memory_budget is not None:
        check_count("memory_budget", memory_budget, least=0)
    budget = _MOST_BASIS_BYTES if memory_budget is None else min(memory_budget, _MOST_BASIS_BYTES)
    return in_enough_precision(op, lambda matrix: _density(real_form(matrix), steps, probes, budget, seed, progress))


def _density(
    op: SymmetricOperator, steps: int, probes: int, budget: int, seed: int, progress: Progress | None
) -> DensityResult:
    most_steps = min(steps, op.size)
    products = Products(op, probes * most_steps, progress)
    # Without reorthogonalisation a node may come twice, but the copies share its weight and the rule stays good.
    fits = probes * most_steps * op.size * op.dtype.itemsize <= budget
    remembered = most_steps if fits else 2
    columns = steps if steps <= _MOST_PADDED_STEPS else most_steps
    make_room(
        op,
        f"density with probes={probes:,} and steps={steps:,}",
        "Lower probes or steps",
        vectors=probes * (remembered + 3),  # the latest, its copy in the stack, and its product
        host_bytes=probes * (_BYTES_OF_A_RUN + 16 * columns),
    )
    runs = finished(DensityState.start(Draws(op, seed).signs(probes), most_steps, remembered), products).runs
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
    """The probes step together, so that they share each pass over the data."""

    runs: list[ProbeRun]
    steps_left: int

    @classmethod
    def start(cls, signs: Tensor, steps: int, remembered: int) -> "DensityState":
        size = signs.shape[1]
        return cls([ProbeRun(probe / math.sqrt(size), probe.new_empty(remembered, size)) for probe in signs], steps)

    @property
    def is_done(self) -> bool:
        return not self.steps_left or all(run.has_ended for run in self.runs)

    def step(self, products: Products) -> None:
        going = [run for run in self.runs if not run.has_ended]
        for run, image in zip(going, products(torch.stack([run.latest for run in going])), strict=True):
            run.take(image)
        self.steps_left -= 1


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
