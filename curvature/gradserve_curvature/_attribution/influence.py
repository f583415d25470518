"""How much each training sample matters to the loss of a query (Koh and Liang, 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradserve_common.batches.reading import Use
from gradserve_curvature._attribution.ranking import Ranking, Scores
from gradserve_curvature._attribution.tangents import add_sample_scores
from gradserve_curvature._data.batches import in_data_set_order, one_batch
from gradserve_curvature._derivatives.gradient import gradient
from gradserve_curvature._errors import CurvatureError, ModelError
from gradserve_curvature._estimators.convergence import check_stopping
from gradserve_curvature._estimators.precision import for_measuring, in_enough_precision
from gradserve_curvature._estimators.products import Products, check_count
from gradserve_curvature._estimators.solve import solve_as_it_is
from gradserve_curvature._kronecker.ekfac import REFINED_DAMPING
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._matrices.base import Curvature, Precision
from gradserve_curvature._matrices.together import lead
from gradserve_curvature._samples.losses import loss_by_sample
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._tensors.journal import Division
from gradserve_curvature._tensors.trees import Tree

_PROBES = 8  # the damping matters only to within a factor of two


@dataclass(frozen=True)
class InfluenceResult:
    """What `influence` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> result = influence(matrix, (torch.randn(1, 3), torch.randn(1, 2)))
        >>> most_helpful = result.scores.topk(3).indices
    """

    scores: Tensor
    """In the data set's order, on the CPU. Training more on a sample with a positive score helps the query."""
    residual: float
    """Of the solve, relative to the query's gradient."""
    products: int
    history: list[float] = field(default_factory=list, repr=False)
    """The solve's residual at the start and after each product."""


def influence(
    matrix: Curvature,
    query: Tree,
    *,
    tol: float = 1e-4,
    max_products: int = 1000,
    on_unconverged: Literal["raise", "warn"] = "raise",
    progress: Callable[[int, int], None] | None = None,
    division: Division | None = None,
) -> InfluenceResult:
    """∇ℓᵢ·(M + damping·I)⁻¹∇loss(query) for each sample i of the matrix's data, where ℓᵢ is that sample's own loss.

    It takes one solve, and one more pass over the data.

    Args:
        matrix: M + damping·I, over the training data.
        query: One batch, whose loss is to be explained.
        tol: The largest relative residual of the solve.
        max_products: The most products to spend on a vector.
        on_unconverged: If `tol` is missed, "raise" a `ConvergenceError`, or "warn" and return the best answer.
        progress: Is told the products done, and the most there can be.
        division: How a job saves the work, and shares it among processes.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> influence(matrix, (torch.randn(1, 3), torch.randn(1, 2))).scores.shape
        torch.Size([8])
    """
    if matrix.of.wrt != "params":
        raise ModelError(f"Influence acts through the parameters, but wrt is {matrix.of.wrt!r}.", "Use wrt='params'.")
    query = one_batch(query, Use.of(matrix.of.loss, matrix.of.objective))
    in_data_set_order(matrix.of.batches)  # data with no order is refused before the solve, and not after it
    check_stopping(tol, on_unconverged)
    check_count("max_products", max_products)

    def after_batch(_stage: str, done: int, _total: int) -> None:
        if matrix.on_batch is not None:
            matrix.on_batch(done)

    division, ranking = division or Division(), Ranking(None)
    journal, group = division.journal, division.group

    def solve(form: Curvature) -> dict[str, Any]:
        found = solve_as_it_is(
            form, _gradient_of_query(form, query), tol, max_products, on_unconverged, progress, journal
        )
        figures = found.residual, found.products, found.histories[0]
        return {"solution": found.solution, "figures": figures, "precision": form.precision}

    def solve_together() -> Any:
        own = lead(matrix, group, lambda: in_enough_precision(matrix, solve, tol, journal))
        return own if group is None else group.agreed(lambda: own)

    solved = journal.once("solve", solve_together)

    def score(bookmark: Bookmark) -> None:
        form = matrix.in_precision(Precision(*solved["precision"]))
        with form.in_own_precision():
            add_sample_scores(form.of, solved["solution"], form.audit, ranking, after_batch, bookmark)

    scores = Resources(division=division).total("scores", ranking, score, ranking.result, is_last=True)
    return InfluenceResult(Scores(*scores).values[0], *solved["figures"])


def choose_damping(matrix: Curvature) -> float:
    """A damping that suits `influence`: four times the size of the matrix's mean eigenvalue, from a few products.

    Args:
        matrix: Its own damping is left out of the estimate.

    Examples:
        >>> matrix = GGN(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", params="bias")
        >>> matrix.damping = choose_damping(matrix)
        >>> round(matrix.damping, 3)
        4.0
    """

    def mean_eigenvalue(matrix: Curvature) -> float:
        products, generator = Products(matrix, _PROBES, None), torch.Generator().manual_seed(matrix.of.seed)
        total = 0.0
        for _ in range(_PROBES):
            signs = 2 * torch.randint(2, (1, matrix.size), generator=generator, dtype=torch.int8, device="cpu") - 1
            probe = signs.to(matrix.device).to(matrix.dtype)
            total += float((probe * products(probe)).sum().real)
        return total / (_PROBES * matrix.size) - matrix.damping

    return REFINED_DAMPING * abs(in_enough_precision(matrix, mean_eigenvalue))


def _gradient_of_query(matrix: Curvature, query: Tree) -> dict[str, Tensor]:
    exact = for_measuring(matrix)  # a residual is true only of a true gradient
    try:
        with exact.in_own_precision():
            return gradient(loss_by_sample(exact.of).variant(batches=[query])).params
    except CurvatureError as error:
        error.in_query()
        raise
