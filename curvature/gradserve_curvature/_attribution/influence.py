"""How much each training sample matters to the loss of a query (Koh and Liang, 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from gradserve_common.batches.reading import Use
from gradserve_curvature._attribution.scores import sample_scores
from gradserve_curvature._data.batches import in_data_set_order, one_batch
from gradserve_curvature._derivatives.gradient import gradient
from gradserve_curvature._errors import CurvatureError, ModelError
from gradserve_curvature._estimators.convergence import check_stopping
from gradserve_curvature._estimators.precision import for_measuring, in_enough_precision
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._estimators.solve import solve_as_it_is
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._samples.losses import loss_by_sample
from gradserve_curvature._tensors.trees import Tree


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

    def compute(matrix: Curvature) -> InfluenceResult:
        solved = solve_as_it_is(matrix, _gradient_of_query(matrix, query), tol, max_products, on_unconverged, progress)
        with matrix.in_own_precision():
            scores = sample_scores(matrix.of, solved.solution, matrix.audit, matrix.on_batch)
        return InfluenceResult(scores, solved.residual, solved.products, solved.histories[0])

    return in_enough_precision(matrix, compute, tol)


def _gradient_of_query(matrix: Curvature, query: Tree) -> dict[str, Tensor]:
    exact = for_measuring(matrix)  # a residual is true only of a true gradient
    try:
        with exact.in_own_precision():
            return gradient(loss_by_sample(exact.of).variant(batches=[query])).params
    except CurvatureError as error:
        error.in_query()
        raise
