"""How much each training sample matters to the loss of a query (Koh and Liang, 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from gradserve_common.batches.reading import Use
from gradserve_curvature._data.batches import in_data_set_order, one_batch
from gradserve_curvature._derivatives.gradient import gradient
from gradserve_curvature._errors import CurvatureError, ModelError, NonFiniteError
from gradserve_curvature._estimators.convergence import check_stopping
from gradserve_curvature._estimators.precision import for_measuring, in_enough_precision
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._estimators.solve import solve_as_it_is
from gradserve_curvature._linear.jacobian import Jacobian
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._samples.losses import loss_by_sample, sample_losses, warn_unless_added_up
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class InfluenceResult:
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

    `query` is one batch. It takes one solve, whose options these are, and one more pass over the data.
    """
    if matrix.of.wrt != "params":
        raise ModelError(f"Influence acts through the parameters, but wrt is {matrix.of.wrt!r}.", "Use wrt='params'.")
    query, ordered = one_batch(query, Use.of(matrix.of.loss, matrix.of.objective)), in_data_set_order(matrix.of.batches)
    check_stopping(tol, on_unconverged)
    check_count("max_products", max_products)

    def compute(matrix: Curvature) -> InfluenceResult:
        exact = for_measuring(matrix)  # a residual is true only of a true gradient
        with exact.in_own_precision():
            wanted = _gradient_of_query(loss_by_sample(exact.of), query)
        del exact
        solved = solve_as_it_is(matrix, wanted, tol, max_products, on_unconverged, progress)
        with matrix.in_own_precision():
            of = loss_by_sample(matrix.of).variant(batches=ordered)
            rule = _Scores(of, matrix, solved.solution)
            sweep(of, rule).run(matrix.on_batch)
        return InfluenceResult(torch.cat(rule.scores), solved.residual, solved.products, solved.histories[0])

    return in_enough_precision(matrix, compute, tol)


def _gradient_of_query(of: DataLoss, query: Tree) -> dict[str, Tensor]:
    try:
        return gradient(of.variant(batches=[query])).params
    except CurvatureError as error:
        error.in_query()
        raise


class _Scores:
    """J·u, where row i of J is ∇ℓᵢ: all of a batch's scores for the price of one product."""

    title, order, stack, reads_output = "The influence", 2, None, True

    def __init__(self, of: DataLoss, matrix: Curvature, u: dict[str, Tensor]) -> None:
        self._of, self._audit = of, matrix.audit
        self._u = [u[name].to(it) for name, it in of.parameters.items()]
        self.scores: list[Tensor] = []

    def __call__(self, step: Step) -> list[Tensor | None]:
        losses = sample_losses(self._of, step)
        warn_unless_added_up(losses)
        values = losses.values
        jacobian = Jacobian([values], replace(step, loss=values.sum()), self._audit)
        (scores,) = jacobian.jvp(self._u)
        scores = widened(torch.zeros_like(values) if scores is None else scores).cpu()
        if faulty := (~scores.isfinite()).nonzero().flatten().tolist():
            sample = sum(map(len, self.scores)) + faulty[0]
            raise NonFiniteError(
                f"The influence of sample {sample} is {scores[faulty[0]].item()}.",
                "Look at that sample's gradient, and raise the damping.",
                sample=sample,
            )
        if step.is_trial:  # a piece must give its samples the scores that they have in the whole batch
            return jacobian.vjp([losses.shares * scores.to(values)])
        self.scores.append(scores)
        return [it.new_zeros(()).expand_as(it) for it in step.variables]
