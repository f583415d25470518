"""The loss of one batch, when the user's own code computes it."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from gradserve_curvature._autograd.reductions import reductions_in
from gradserve_curvature._data.batches import Batch, BatchReader
from gradserve_curvature._data.calling import call, part_of
from gradserve_curvature._data.cut_trial import Tolerance, may_come_from_cutting
from gradserve_curvature._errors import DataError, ModelError, UnsplittableError, warn
from gradserve_curvature._loss.metrics import loss_and_metrics
from gradserve_curvature._loss.named import BatchLoss, Term, no_target
from gradserve_curvature._loss.trial import Basis, LossOnRows, Trial, leaving_no_trace
from gradserve_curvature._loss.weights import Sighting, UnknownWeight, Weighing, length_of
from gradserve_curvature._model_state.buffers import ScratchBuffers
from gradserve_curvature._tensors.forks import forked
from gradserve_curvature._tensors.randomness import generators_kept
from gradserve_curvature._tensors.trees import Tree, describe

LossFunction = Callable[[Any, Any], Tensor]


class OwnLoss(BatchLoss):
    """A loss that the user's code computes, so that what a batch weighs in it has to be found out."""

    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None) -> None:
        super().__init__(reader, output_key)
        self.reduction = reduction
        self.weighing = Weighing()
        self.is_alone: Callable[[], bool] = lambda: False
        """Whether a batch is all the data, so that its weight cancels."""
        self.is_one_sample = False
        """Whether it is given a batch's samples one by one, whose weights must then be in one unit."""
        self._done = 0
        self._has_batch_weights: bool | None = None
        self._doubt: UnknownWeight | None = None

    @property
    def is_mean(self) -> bool:
        return self.reduction != "sum" and self.weighing.basis is not Basis.SUM

    def read(self, sent: Tree) -> Batch:
        batch = self.reader.read(sent, self.reader.dtype)
        if batch.weight is not None and self.reduction == "sum":
            warn("ignored_data", "Ignored batch_weight: it does not apply with reduction='sum'.")
        return batch

    def __call__(self, batch: Batch) -> Term:
        self._check_batch_weight(batch)
        self._weigh_first_batch(batch)
        if self._doubt is not None:
            raise self._doubt
        value, output = self._evaluate(batch)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            raise ModelError(
                f"The loss must be one floating-point number in a tensor, but it is {describe(value)}.",
                "Reduce it with .mean() or .sum(), and return the tensor itself rather than its .item().",
            )
        weight = self._weight(batch, value)
        self._done += 1
        if not weight:  # the mean of nothing is NaN, and counts for nothing
            return Term(value.new_zeros(()), output=output)
        return Term(value.reshape(()) if value.ndim else value, weight, weight if self.is_mean else 0.0, output)

    def _weight(self, batch: Batch, value: Tensor) -> float:
        if self.reduction == "sum":
            return 1.0
        if batch.weight is not None:
            return batch.weight
        if self.reduction == "mean":
            return self._stated_weight(batch)
        now = Sighting.of(batch, reductions_in(value, length_of(batch)))
        if self.is_alone():
            return self._weight_alone(batch, now)
        try:
            return self._found_weight(batch, now)
        except UnknownWeight as doubt:
            if self._done:
                raise
            self._doubt = doubt
            return now.length

    def _stated_weight(self, batch: Batch) -> float:
        return length_of(batch)

    def _weight_alone(self, batch: Batch, now: Sighting) -> float:
        return 0.0 if now.is_empty else now.count or now.length

    def _found_weight(self, batch: Batch, now: Sighting) -> float:
        return self.weighing.by_graph(now)

    def _check_batch_weight(self, batch: Batch) -> None:
        if self.reduction != "sum" and self._has_batch_weights not in (None, batch.weight is not None):
            raise DataError("Some batches have a batch_weight and some have none.", "Give one in every batch.")
        self._has_batch_weights = batch.weight is not None

    def _weigh_first_batch(self, batch: Batch) -> None:
        """So that every share of a data set weighs its batches as one pass over it all would."""
        sent, self.weighing.first_batch = self.weighing.first_batch, None
        if sent is not None and self.reduction is None and batch.weight is None and self._is_weighed_by_first(batch):
            with generators_kept(self.reader.device), ScratchBuffers(self.reader.model.modules()):
                self(self.read(sent))
            self.weighing.trials = 0

    def _is_weighed_by_first(self, batch: Batch) -> bool:
        return True

    @abstractmethod
    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        """The loss, and the output that it read if that is known."""


class FunctionLoss(OwnLoss):
    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None, loss: LossFunction) -> None:
        super().__init__(reader, output_key, reduction)
        self.loss = self._users_loss = loss
        self._output_in_hand: Tree = None

    def output_of(self, batch: Batch) -> Tree:
        output = call(self.reader, *batch.arguments())
        return output if self.output_key is None else part_of(output, self.output_key)

    def on_rows(self, output: Tree, target: Tree, samples: int) -> LossOnRows:
        return LossOnRows(self._apply, output, target, samples)

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        return leaving_no_trace(self._users_loss, self.reader.device)

    def __call__(self, batch: Batch) -> Term:
        try:
            return super().__call__(batch)
        finally:
            self._output_in_hand = None

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        self._output_in_hand = output = self.output_of(batch)
        if isinstance(output, Tensor) and isinstance(batch.target, Tensor) and batch.target.is_floating_point():
            _warn_of_broadcast(output, batch.target)
        given, read = forked(output) if self.forks_output else (output, output)
        try:
            return self._apply(given, batch.target), read
        except (TypeError, AttributeError) as error:
            if batch.target is None and "NoneType" in str(error):
                raise no_target(batch) from error
            raise

    def _apply(self, output: Tree, target: Tree) -> Tensor:
        with self.reader.running():
            return self.loss(output, target)

    def _found_weight(self, batch: Batch, now: Sighting) -> float:
        weighing = self.weighing
        if now.is_empty:
            return 0.0
        if weighing.needs_trials and self._done >= weighing.trials:  # a later pass meets the same batches
            try:
                with self.leaving_no_trace():
                    loss = self.on_rows(self._output_in_hand, batch.target, now.length)
                    tolerance = Tolerance.of([self.reader.autocast, *(tensor.dtype for tensor in loss.rows)])
                    return weighing.by_trial(Trial(loss, weighing.witness, tolerance), now, batch.target)
            except UnknownWeight:
                raise
            except Exception as error:
                if not isinstance(error, UnsplittableError) and not may_come_from_cutting(error):
                    raise
                weighing.needs_trials = weighing.basis is not None
        return weighing.by_graph(now) if weighing.basis is None else weighing.as_tried(now)


class ObjectiveLoss(OwnLoss):
    def __init__(self, reader: BatchReader, reduction: str | None, objective: LossFunction) -> None:
        super().__init__(reader, None, reduction)
        self.objective = objective
        self._metrics: dict[str, float] = {}

    def __call__(self, batch: Batch) -> Term:
        term = super().__call__(batch)
        return term._replace(metrics=self._metrics) if term.weight or not self.is_mean else term

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        with self.reader.running():
            returned: Tree = self.objective(self.reader.model, batch.as_sent())
        loss, self._metrics = loss_and_metrics(returned)
        return loss, None

    def _weight_alone(self, batch: Batch, now: Sighting) -> float:
        return super()._weight_alone(batch, now) if now.counts_labels or self.is_one_sample else now.length


def _warn_of_broadcast(output: Tensor, target: Tensor) -> None:
    """Only a warning, since the user's loss may well squeeze one of them."""
    if output.numel() > 1 and (output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)):
        warn(
            "broadcast",
            "The output and the target differ by a last axis of size 1, as (N, 1) and (N,) do. "
            "Unless your loss reshapes one of them, they broadcast to (N, N).",
        )
