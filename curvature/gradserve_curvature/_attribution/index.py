"""The training samples' gradients, stored small, so that a query needs no pass over them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from gradserve_curvature._attribution.attribution import AttributionResult
from gradserve_curvature._attribution.gradients import GradientPasses
from gradserve_curvature._attribution.queries import Measure, Queries
from gradserve_curvature._attribution.ranking import Ranking, Scores, Selection, check_scores
from gradserve_curvature._attribution.sketch import Sketch
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.ekfac import EKFAC
from gradserve_curvature._kronecker.factors import Factors, require_version
from gradserve_curvature._kronecker.fitting import for_samples
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._sweep.visiting import require_samples
from gradserve_curvature._tensors.flat import row_bytes, rows_at_once
from gradserve_curvature._tensors.shelf import Shelf

VERSION = 1


@dataclass(frozen=True, repr=False)
class Index:
    """What `index` gives: a short row for each training sample, and the factors that whitened it.

    Examples:
        >>> model, query = nn.Linear(3, 2), (torch.randn(1, 3), torch.randn(1, 2))
        >>> stored = index(DataLoss(model, (torch.randn(8, 3), torch.randn(8, 2)), "mse"), dimensions=64)
        >>> stored.attribution(DataLoss(model, query, "mse"), top_k=3).indices.shape
        torch.Size([1, 3])
    """

    rows: Tensor
    """(samples, dimensions), in the data set's order."""
    factors: Factors
    damping: float
    seed: int

    def attribution(
        self,
        queries: DataLoss,
        *,
        measure: Measure = "loss",
        top_k: int | None = None,
        bottom_k: int | None = None,
        resources: Resources | None = None,
    ) -> AttributionResult:
        """An estimate of what `attribution` gives, from the rows alone.

        Args:
            queries: The loss that the index was made with, over the queries.
            measure: As for `attribution`.
            top_k: Keep only each query's so many highest scores.
            bottom_k: Keep only the lowest.
            resources: The memory to plan for, and who is told of progress.
        """
        of, resources, selection = for_samples(queries), resources or Resources(), Selection.of(top_k, bottom_k)
        ekfac = EKFAC(of, damping=self.damping, factors=self.factors, resources=resources)
        sketch, found = Sketch(ekfac, self.rows.shape[1], self.seed), []
        asked = Queries(of, of.arguments["data"], measure, GradientPasses(of, resources))
        for wanted in asked.groups(resources.budget(of) // 2 // row_bytes(of.parameters)):
            sketches, ranking = sketch.of_rows(asked.gradients(wanted)), Ranking(selection)
            for some in rows_at_once(len(self.rows), max(self.rows.shape[1], len(sketches))):
                ranking.add(sketches @ self.rows[some].to(sketches).T)
                resources.shelf.release(self.rows[some])
                resources.report("samples scored", ranking.samples, len(self.rows))
            found.append(ranking.result())
        scores = Scores.of_groups(found)
        approximation = (
            f"EKFAC is an approximation of the GGN, and an index of {self.rows.shape[1]:,} dimensions adds noise to it."
        )
        return AttributionResult(scores.values, scores.indices, None, len(self.rows), self.damping, approximation)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, which `torch.load` reads with `weights_only=True`. The tensors are not copied."""
        held = {"rows": self.rows, "factors": self.factors.state_dict(), "damping": self.damping, "seed": self.seed}
        return {"version": VERSION, **held}

    @classmethod
    def from_state_dict(cls, saved: Mapping[str, Any]) -> "Index":
        """The inverse of `state_dict`."""
        require_version(saved, VERSION, "The index's rows")
        return cls(saved["rows"], Factors.from_state_dict(saved["factors"]), saved["damping"], saved["seed"])

    def __repr__(self) -> str:
        return f"<Index of {len(self.rows):,} samples in {self.rows.shape[1]:,} dimensions>"


def index(
    of: DataLoss,
    *,
    factors: Factors | None = None,
    dimensions: int = 4096,
    damping: float | None = None,
    resources: Resources | None = None,
) -> Index:
    """Whiten each sample's gradient by EKFAC, and project it at random, by the loss's `seed`.

    Args:
        of: The loss over the training data.
        factors: From `factors`. Else they are fitted now.
        dimensions: How many numbers a sample keeps. A score's noise falls as their square root.
        damping: By default a tenth of the mean eigenvalue.
        resources: The memory to plan for, where the rows are kept, and who is told of progress.

    Examples:
        >>> index(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse"), dimensions=64)
        <Index of 8 samples in 64 dimensions>
    """
    check_count("dimensions", dimensions)
    of, resources = for_samples(of), resources or Resources()
    ekfac = EKFAC(of, damping=damping, factors=factors, resources=resources)
    sketch, rows = Sketch(ekfac, dimensions, of.seed), _IndexRows(resources.shelf)

    def take(gradients: SampleGradients) -> None:
        sketches = sketch.of_samples(gradients)
        check_scores(sketches.T, rows.count)
        rows.merge(sketches)

    add = partial(GradientPasses(of, resources).run, of, "batches indexed", take)
    return Index(resources.total("rows", rows, add, rows.result, is_last=True), ekfac.factors, ekfac.damping, of.seed)


class _IndexRows:
    def __init__(self, shelf: Shelf) -> None:
        self._rows, self.count = shelf.rows(), 0

    def value(self) -> Tensor | None:
        return self._rows.joined() if self.count else None

    def merge(self, later: Tensor | None, /) -> None:
        if later is not None:
            self._rows.append(later)
            self.count += len(later)

    def result(self) -> Tensor:
        require_samples(self.count)
        return self._rows.joined()
