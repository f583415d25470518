"""Which training samples are behind each of many queries (Grosse et al., 2023)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._attribution import refining
from gradserve_curvature._attribution.gradients import GradientPasses
from gradserve_curvature._attribution.queries import Measure, Queries
from gradserve_curvature._attribution.ranking import Ranking, Scores, Selection
from gradserve_curvature._attribution.tangents import add_token_scores, require_tokens
from gradserve_curvature._data.subset import Subset
from gradserve_curvature._errors import ModelError, listed
from gradserve_curvature._estimators.products import Products, check_count
from gradserve_curvature._kronecker.ekfac import EKFAC, REFINED_DAMPING
from gradserve_curvature._kronecker.factors import Factors
from gradserve_curvature._kronecker.fitting import for_samples
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._matrices.ggn import GGN
from gradserve_curvature._matrices.together import lead_and_tell
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._tensors.flat import columns_by_name, row_bytes
from gradserve_curvature._tensors.trees import Tree

Per = Literal["sample", "token", "parameter"]
_SAMPLES_COMPARED = 2048  # to tell how far refinement's last step moved the ranking


@dataclass(frozen=True)
class AttributionResult:
    """What `attribution` gives. Its tensors are on the CPU.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")
        >>> result = attribution(loss, (torch.randn(2, 3), torch.randn(2, 2)), top_k=3)
        >>> result.scores.shape, result.indices.shape
        (torch.Size([2, 3]), torch.Size([2, 3]))
    """

    scores: Tensor
    """(queries, samples), or (queries, k), with a last axis for `per`. A sample with a positive score helps."""
    indices: Tensor | None
    """With `top_k` or `bottom_k`: which samples those are."""
    labels: Tensor | None
    """With `per="token"`: each token's label, or -100. Shaped as one query's `scores`, or with `indices` as all."""
    samples: int
    damping: float | None
    approximation: str | None
    """How the scores depart from the exact ones, or None if they do not."""
    ranking_change: float | None = None
    """With `refine`: 1 − the rank correlation of the scores before and after the last step, for the worst query."""


def attribution(
    of: DataLoss,
    queries: Tree,
    *,
    method: Literal["ekfac", "dot"] = "ekfac",
    factors: Factors | None = None,
    refine: int = 0,
    damping: float | None = None,
    measure: Measure = "loss",
    top_k: int | None = None,
    bottom_k: int | None = None,
    per: Per = "sample",
    resources: Resources | None = None,
) -> AttributionResult:
    """∇ℓᵢ·(M + damping·I)⁻¹∇m for each training sample i and each query's measure m. M is EKFAC's, or the GGN.

    Args:
        of: The loss over the training data.
        queries: One batch or several, each of whose samples is one query.
        method: "ekfac" approximates the GGN. "dot" gives the plain products of gradients.
        factors: From `factors`. Else they are fitted now.
        refine: Steps of preconditioned CG on the true GGN. Each costs a product for each query.
        damping: By default a tenth of the mean eigenvalue, or with `refine` four times it.
        measure: What is explained: the "loss", the "margin", or your own `measure(output, target)`. A positive score
            means that the sample lowers the loss or the function, or raises the margin.
        top_k: Keep only each query's so many highest scores, highest first.
        bottom_k: Keep only the lowest, lowest first.
        per: Split each score by "token" or by "parameter", on a last axis that adds up to it.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")
        >>> attribution(loss, (torch.randn(2, 3), torch.randn(2, 2))).scores.shape
        torch.Size([2, 8])
    """
    of, resources, selection = for_samples(of), resources or Resources(), Selection.of(top_k, bottom_k)
    _check_options(of, method, per, refine, damping, factors)
    passes = GradientPasses(of, resources)
    asked = Queries(of, queries, measure, passes)
    copies = refining.VECTORS_FOR_EACH_QUERY if refine else 1
    most = resources.budget(of) // 2 // (copies * row_bytes(of.parameters))
    groups = asked.groups(resources.division.journal.once("queries at once", lambda: most))
    if method == "ekfac" and factors is None:
        asked.check()  # before the fit, which may take hours
    ekfac = None if method == "dot" else EKFAC(of, damping=damping, factors=factors, resources=resources)
    if ekfac is not None and refine and damping is None:
        ekfac.damping = REFINED_DAMPING * ekfac.factors.mean_eigenvalue
    refiner = _Refiner(of, ekfac, refine, asked, passes, resources) if ekfac is not None and refine else None

    def directions_of(wanted: range) -> Tensor:
        if refiner is not None:
            return refiner.directions(wanted)
        gradients = asked.gradients(wanted)
        return gradients if ekfac is None else ekfac.transform_(gradients, torch.reciprocal)

    def scores_of(wanted: range) -> Scores:
        ranking = Ranking(selection)

        def add(bookmark: Bookmark) -> None:
            _add_scores(of, directions_of(wanted), per, ranking, passes, resources, bookmark)

        return Scores(
            *resources.total(f"scores {wanted.start}", ranking, add, ranking.result, is_last=wanted == groups[-1])
        )

    scores = Scores.of_groups([scores_of(wanted) for wanted in groups])
    if not of.is_share:
        passes.proven.warn_of_unreached()
    return AttributionResult(
        scores.values,
        scores.indices,
        scores.labels,
        scores.samples,
        damping=None if ekfac is None else ekfac.damping,
        approximation=None if ekfac is None else approximation(refine),
        ranking_change=None if refiner is None else max(map(refiner.ranking_change, groups)),
    )


def approximation(refine: int = 0) -> str:
    if refine:
        return f"EKFAC's approximation of the inverse GGN, refined by {refine} steps of conjugate gradients."
    return "EKFAC is an approximation of the GGN, so these are not the scores of its exact inverse."


def _check_options(
    of: DataLoss, method: str, per: str, refine: int, damping: float | None, factors: Factors | None
) -> None:
    check_count("refine", refine, least=0)
    if method not in ("ekfac", "dot"):
        raise ModelError(f"method is {method!r}.", "Use 'ekfac' or 'dot'.")
    if per not in ("sample", "token", "parameter"):
        raise ModelError(f"per is {per!r}.", "Use 'sample', 'token' or 'parameter'.")
    if per == "token":
        require_tokens(of)
    given = {"refine": refine or None, "damping": damping, "factors": factors}
    if method == "dot" and (unused := [name for name, value in given.items() if value is not None]):
        raise ModelError(f"method='dot' uses no curvature, so {listed(unused)} would have no effect.", "Leave it out.")


def _add_scores(
    of: DataLoss,
    directions: Tensor,
    per: Per,
    ranking: Ranking,
    passes: GradientPasses,
    resources: Resources,
    bookmark: Bookmark | None = None,
) -> None:
    columns = columns_by_name(directions, of.parameters)

    def take(gradients: SampleGradients) -> None:
        parts = (gradients.products(of.parameters[name], part).to(part) for name, part in columns.items())
        ranking.add(torch.stack(list(parts), 2) if per == "parameter" else sum(parts, directions.new_zeros(())))

    if per == "token":
        add_token_scores(of, list(zip(*columns.values(), strict=True)), ranking, resources.progress, bookmark)
    else:
        passes.run(of, "batches scored", take, bookmark)


class _Refiner:
    def __init__(
        self, of: DataLoss, ekfac: EKFAC, steps: int, asked: Queries, passes: GradientPasses, resources: Resources
    ) -> None:
        self._of, self._ekfac, self._steps, self._asked, self._passes, self._resources = (
            of,
            ekfac,
            steps,
            asked,
            passes,
            resources,
        )
        self._matrix = GGN(of, damping=ekfac.damping, memory_budget=resources.budget(of) // 2)
        self._found: dict[range, tuple[Tensor, float]] = {}

    def directions(self, wanted: range) -> Tensor:
        return self._refined(wanted)[0].to(self._ekfac.device)

    def ranking_change(self, wanted: range) -> float:
        return self._refined(wanted)[1]

    def _refined(self, wanted: range) -> tuple[Tensor, float]:
        division = self._resources.division
        together = partial(lead_and_tell, self._matrix, division.group, partial(self._refine, wanted))
        if wanted not in self._found:
            self._found[wanted] = division.journal.once(f"refined {wanted.start}", together)
        return self._found[wanted]

    def _refine(self, wanted: range) -> tuple[Tensor, float]:
        of, resources, steps = self._of, self._resources, self._steps
        progress = partial(resources.report, "products")
        products = Products(
            self._matrix.widened(), steps * len(self._asked), progress, journal=resources.division.journal
        )
        products.done = steps * wanted.start
        gradients = partial(self._asked.gradients, wanted)
        solution, before = refining.refine(gradients, products, self._ekfac, steps, str(wanted.start))
        change = 1.0  # before the first step there is no ranking
        if steps > 1:
            compared, ranking = of.variant(batches=Subset.of(of.batches, _SAMPLES_COMPARED, of.seed)), Ranking(None)
            _add_scores(compared, torch.cat([solution, before]), "sample", ranking, self._passes, resources)
            change = refining.ranking_change(*ranking.result().values.chunk(2))
        return resources.shelf.keep(solution), change
