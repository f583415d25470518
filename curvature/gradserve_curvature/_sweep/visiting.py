"""A pass over the data for those who keep their own account of each batch, and need no sum."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import length_hint

from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate
from gradserve_curvature._data.sample_rows import sample_count
from gradserve_curvature._errors import DataError
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.totals import Totals

Stages = Callable[[str, int, int], None]
"""Is told what is being counted, such as "batches scored", how many are done, and how many there are."""


def visit_batches(
    of: DataLoss,
    visit: Callable[[Step], None],
    stage: str,
    progress: Stages | None,
    order: int = 1,
    bookmark: Bookmark | None = None,
) -> Totals:
    """`visit` is given each batch, or piece of one, that has samples, in order. Each starts from the same buffers."""
    passing = sweep(of, _Visitor(visit, order))
    passing.bookmark, passing.moves_buffers = bookmark, False
    passing.add_batches(progress and (lambda done: progress(stage, done, max(done, length_hint(of.batches)))))
    return passing.totals


def require_samples(count: int) -> None:
    if not count:
        raise DataError("The data has no samples.", "Give a list or a DataLoader: a generator is spent after one pass.")


@dataclass
class _Visitor:
    visit: Callable[[Step], None]
    order: int
    title: str = "The gradient"
    reads_output: bool = True
    stack: None = None

    def __call__(self, step: Step) -> list[Tensor | None]:
        if step.is_trial:  # of a cut into pieces, which is judged by the gradient
            return differentiate([step.loss], step.variables)
        if sample_count(step.batch):
            self.visit(step)
        return [None] * len(step.variables)
