"""The loss of one batch, when the user's own code computes it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from gradserve_curvature._batch_weights import BatchWeights, scored_labels
from gradserve_curvature._batches import TARGET_ALIASES, Batch, BatchReader
from gradserve_curvature._errors import ModelError, warn
from gradserve_curvature._forks import forked
from gradserve_curvature._forward import call, entry, part_of
from gradserve_curvature._losses import BatchLoss, Term, no_target
from gradserve_curvature._trees import Tree, describe

LossFunction = Callable[[Any, Any], Tensor]


class OwnLoss(BatchLoss):
    """A loss that the user's code computes, so that only the batch can say how much it weighs."""

    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None) -> None:
        super().__init__(reader, output_key)
        self.is_mean, self.weights = reduction != "sum", BatchWeights()

    def read(self, sent: Tree) -> Batch:
        batch = self.reader.read(sent, self.reader.dtype)
        if batch.weight is not None and not self.is_mean:
            warn("ignored_data", "Ignored batch_weight: it does not apply with reduction='sum'.")
        return batch

    def __call__(self, batch: Batch) -> Term:
        weight = self.weights.of(batch, self._count(batch)) if self.is_mean else 1.0
        value, output = self._evaluate(batch)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            raise ModelError(
                f"The loss must be one floating-point number in a tensor, but it is {describe(value)}.",
                "Reduce it with .mean() or .sum(), and return the tensor itself rather than its .item().",
            )
        if not weight:  # the mean of nothing is NaN, and counts for nothing
            return Term(value.new_zeros(()), output=output)
        return Term(value.reshape(()) if value.ndim else value, weight, weight if self.is_mean else 0.0, output)

    def _count(self, batch: Batch) -> float | None:
        """What the batch's mean was taken over, if that is known."""
        return None

    @abstractmethod
    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        """The loss, and the output that it read if that is known."""


class FunctionLoss(OwnLoss):
    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None, loss: LossFunction) -> None:
        super().__init__(reader, output_key, reduction)
        self.loss = loss

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        output = call(self.reader, *batch.arguments())
        output = output if self.output_key is None else part_of(output, self.output_key)
        if isinstance(output, Tensor) and isinstance(batch.target, Tensor) and batch.target.is_floating_point():
            _warn_of_broadcast(output, batch.target)
        given, read = forked(output) if self.forks_output else (output, output)
        try:
            return self.loss(given, batch.target), read
        except (TypeError, AttributeError) as error:
            if batch.target is None and "NoneType" in str(error):
                raise no_target(batch) from error
            raise


class ObjectiveLoss(OwnLoss):
    def __init__(self, reader: BatchReader, reduction: str | None, objective: LossFunction) -> None:
        super().__init__(reader, None, reduction)
        self.objective = objective

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        return self.objective(self.reader.model, batch.as_sent()), None


class ModelLoss(OwnLoss):
    """The model returns its loss, or something with a `loss`."""

    def _count(self, batch: Batch) -> float | None:
        labelled = batch.target_key == "labels" or (batch.target is not None and "labels" in self.reader.named)
        return scored_labels(self.reader.model, batch, self.weights) if labelled else None

    def _evaluate(self, batch: Batch) -> tuple[Tree, Tree]:
        output = call(self.reader, *self._arguments(batch))
        if isinstance(output, Tensor):
            return output, None
        loss = entry(output, "loss")
        if loss is None and isinstance(output, tuple | list):
            scalars = [item for item in output if isinstance(item, Tensor) and item.ndim == 0]
            loss = scalars[0] if len(scalars) == 1 else None
        if loss is None and batch.target is None and self.reader.named.keys() & TARGET_ALIASES:
            raise no_target(batch)
        if loss is None:
            raise ModelError(
                f"With loss='model' the model must return its loss, but it returns {describe(output)}.",
                "Return a scalar, or something with a `loss`; or name a loss such as 'cross_entropy'.",
            )
        return loss, None

    def _arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The input, and the target under whichever name `forward` has for it."""
        args, kwargs = batch.arguments()
        if isinstance(batch.sent, Mapping) and "labels" in batch.sent and batch.target_key != "labels":
            kwargs["labels"] = batch.sent["labels"]
        if batch.target is None or batch.target_key in kwargs:
            return args, kwargs
        free = [name for name in list(self.reader.named)[len(args) :] if name not in kwargs]
        takes_any = any(it.kind is it.VAR_KEYWORD for it in self.reader.signature.parameters.values())
        names = [name for name in free if name == batch.target_key]
        names += [name for name in free if name.lower() in TARGET_ALIASES]
        names += [name for name in free if self.reader.named[name]]
        names += [batch.target_key] if takes_any and isinstance(batch.target_key, str) else []
        if not names:
            warn("ignored_data", "Ignored the batches' target: with loss='model', forward has no argument for it.")
            return args, kwargs
        return args, {**kwargs, names[0]: batch.target}


def _warn_of_broadcast(output: Tensor, target: Tensor) -> None:
    """Only a warning, since the user's loss may well squeeze one of them."""
    if output.numel() > 1 and (output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)):
        warn(
            "broadcast",
            "The output and the target differ by a last axis of size 1, as (N, 1) and (N,) do. "
            "Unless your loss reshapes one of them, they broadcast to (N, N).",
        )
