"""The queries, and the gradient of what is to be explained about each."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._attribution.gradients import GradientPasses
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._data.sample_rows import by_sample, sample_count
from gradserve_curvature._data.targets import check_class_labels
from gradserve_curvature._errors import CurvatureError, DataError, ModelError
from gradserve_curvature._kronecker.fitting import for_samples
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._loss.own import LossFunction
from gradserve_curvature._loss.tokens import CausalLoss
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._samples.losses import SampleLosses, sample_losses
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.flat import columns_by_name, zero_rows
from gradserve_curvature._tensors.trees import Tree

Measure = Literal["loss", "margin"] | LossFunction
_WITH_MARGINS = F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits


@contextmanager
def _in_queries() -> Iterator[None]:
    try:
        yield
    except CurvatureError as error:
        error.in_query()
        raise


class Queries:
    """Each sample of `batches` is one. Its gradient is that of what a helpful training sample lowers."""

    def __init__(self, of: DataLoss, batches: Tree, measure: Measure, passes: GradientPasses) -> None:
        with _in_queries():
            if callable(measure) and isinstance(loss := of.batch_loss(), CausalLoss):
                batches = [_with_labels(loss, sent) for sent in for_samples(of.with_data(batches)).batches]
            self._of = for_samples(_measuring(of, measure).replace(data=batches, pieces=1, share_of=None))
            self._batches = list(self._of.batches)
        self._counts = [count_samples(batch) for batch in self._batches]
        self._values, self._passes = _negated_margins if measure == "margin" else sample_losses, passes
        if not sum(self._counts):
            raise DataError("There are no queries.", "Give at least one batch.")

    def __len__(self) -> int:
        return sum(self._counts)

    def check(self) -> None:
        """Raises what the first query would."""
        self.gradients(range(1))

    def groups(self, most: int) -> list[range]:
        size = math.ceil(len(self) / math.ceil(len(self) / max(1, most)))
        return [range(first, min(first + size, len(self))) for first in range(0, len(self), size)]

    @_in_queries()
    def gradients(self, wanted: range) -> Tensor:
        """As (queries, size)."""
        parameters = self._of.parameters
        rows = zero_rows(len(wanted), parameters)
        columns = columns_by_name(rows, parameters)
        starts = list(accumulate(self._counts[:-1], initial=0))
        numbers = [
            at for at, start in enumerate(starts) if start < wanted.stop and start + self._counts[at] > wanted.start
        ]
        row = starts[numbers[0]] - wanted.start  # of the next sample, which may lie before those wanted

        def take(gradients: SampleGradients) -> None:
            nonlocal row
            among = range(max(0, -row), min(gradients.count, len(wanted) - row))
            for name, parameter in parameters.items():
                for samples, dense in gradients.dense(parameter, among):
                    columns[name][row + samples.start : row + samples.stop] = dense
            row += gradients.count

        chosen = self._of.variant(batches=self._batches[numbers[0] : numbers[-1] + 1], first_batch=numbers[0])
        self._passes.run(chosen, "batches of queries", take, values=self._values)
        check_finite("The gradient", columns, list(columns.values()))
        return rows


def _with_labels(loss: CausalLoss, sent: Tree) -> Tree:
    """With the labels that the loss would score, if it has none of its own."""
    if loss.reader.read(sent, None).target is not None:
        return sent
    batch = loss.read(sent)
    if isinstance(sent, Mapping):
        return {**sent, batch.target_key or "labels": batch.target}
    return batch.input, batch.target


def _measuring(of: DataLoss, measure: Measure) -> DataLoss:
    if callable(measure):
        return of.replace(loss=partial(_total, measure), objective=None, loss_args=None, reduction="sum")
    if measure not in ("loss", "margin"):
        raise ModelError(
            f"measure is {measure!r}.", "Use 'loss', 'margin', or a function of the output and the target."
        )
    loss = of.batch_loss()
    if measure == "loss" or (isinstance(loss, CriterionLoss) and loss.criterion.function in _WITH_MARGINS):
        return of
    raise ModelError(
        "measure='margin' needs a named loss over classes: 'cross_entropy', 'causal_lm', 'nll' or 'bce_with_logits'.",
        "Use measure='loss', or give the margin as a function of the output and the target.",
    )


def _total(measure: LossFunction, output: Tree, target: Tree) -> Tensor:
    """So that the function may give a value for each sample."""
    value = measure(output, target)
    return value.sum() if isinstance(value, Tensor) else value


def _negated_margins(of: DataLoss, step: Step) -> SampleLosses:
    """The margin is log p − log(1 − p), which does not saturate as the loss does. A sample's is its labels' mean."""
    loss, logits, count = of.batch_loss(), step.output, sample_count(step.batch)
    assert isinstance(loss, CriterionLoss)
    if loss.criterion.function is F.binary_cross_entropy_with_logits:
        margins = logits * (2 * step.batch.target.to(logits) - 1)
        is_scored = torch.ones_like(margins)
    else:
        ignored, axis = loss.criterion.options.get("ignore_index", -100), min(1, logits.ndim - 1)
        labels = check_class_labels(logits, step.batch.target, ignored)[0]
        is_scored = labels != ignored
        own = (labels * is_scored).unsqueeze(axis)
        others = logits.masked_fill(torch.zeros_like(logits, dtype=torch.bool).scatter_(axis, own, True), -torch.inf)
        margins = (logits.gather(axis, own).squeeze(axis) - others.logsumexp(axis)).where(is_scored, 0)
    margins, is_scored = (
        part.reshape(1, -1) if count == 1 else by_sample(part, count, "output").flatten(1)
        for part in (margins, is_scored)
    )
    values = -margins.sum(1) / is_scored.sum(1).clamp(min=1)
    return SampleLosses(values, torch.ones_like(values))
