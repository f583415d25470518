"""The loss of one batch, for each way to name a loss."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._batch_weights import BatchWeights, scored_labels
from gradserve_curvature._batches import TARGET_ALIASES, Batch, BatchReader
from gradserve_curvature._criteria import BY_NAME, Criterion, recognise
from gradserve_curvature._errors import DataError, ModelError, listed
from gradserve_curvature._forward import call, entry, part_of
from gradserve_curvature._sums import widened
from gradserve_curvature._targets import check_same_shape
from gradserve_curvature._trees import Tree, describe, leaves

LossFunction = Callable[[Any, Any], Tensor]
NAMES = (*BY_NAME, "sum", "vjp", "model")


class Term(NamedTuple):
    """A batch adds `scale * value` to the sum of the losses, and `weight` to what a mean divides that sum by."""

    value: Tensor
    scale: float = 1.0
    weight: float = 0.0


class BatchLoss(ABC):
    is_mean = False

    def __init__(self, reader: BatchReader, output_key: str | None = None) -> None:
        self.reader, self.output_key = reader, output_key

    def read(self, sent: Tree) -> Batch:
        batch = self.reader.read(sent, None)  # the target keeps its digits until the loss's dtype is known
        if batch.weight is not None:
            warnings.warn("Ignored batch_weight: it applies only to the mean of a loss of your own.", stacklevel=2)
        return batch

    @abstractmethod
    def __call__(self, batch: Batch) -> Term: ...

    def _output(self, batch: Batch) -> Tree:
        output = call(self.reader, *batch.arguments())
        if self.output_key is not None:
            return part_of(output, self.output_key)
        logits = entry(output, "logits")
        return output if logits is None else logits


class CriterionLoss(BatchLoss):
    def __init__(self, reader: BatchReader, output_key: str | None, criterion: Criterion) -> None:
        super().__init__(reader, output_key)
        self.criterion, self.is_mean = criterion, criterion.reduction != "sum"

    def __call__(self, batch: Batch) -> Term:
        if not isinstance(batch.target, Tensor):
            raise _no_target(batch)
        output = self._output(batch)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise ModelError(
                f"The loss needs one floating-point tensor, but the model's output is {describe(output)}.",
                "Set output_key to the part that the loss should read: a key, an attribute, or a position such as '0'.",
            )
        value, weight = self.criterion(widened(output), batch.target)
        return Term(value, weight or 1.0, weight) if self.is_mean else Term(value)


class OutputSum(BatchLoss):
    def __call__(self, batch: Batch) -> Term:
        return Term(_total([widened(part).sum() for part in _floats(self._output(batch)).values()]))


class OutputProduct(BatchLoss):
    """⟨output, target⟩, whose gradient is the vector-Jacobian product."""

    def __call__(self, batch: Batch) -> Term:
        cotangents = dict(leaves(batch.target))
        if not cotangents:
            raise _no_target(batch)
        whole = self.output_key is None and not isinstance(batch.target, Tensor)
        output = call(self.reader, *batch.arguments()) if whole else self._output(batch)
        parts = _floats(output)
        if not cotangents.keys() <= parts.keys():
            raise DataError(
                f"The target is {describe(batch.target)}, but the output is {describe(output)}.",
                "Nest the cotangent as the output is nested, or pick one part of the output with output_key.",
            )
        for path, cotangent in cotangents.items():
            check_same_shape(parts[path], cotangent)
        wide = {path: widened(parts[path]) for path in cotangents}
        return Term(_total([(part * cotangents[path].to(part.dtype)).sum() for path, part in wide.items()]))


class OwnLoss(BatchLoss):
    """A loss that the user's code computes, so that only the batch can say how much it weighs."""

    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None) -> None:
        super().__init__(reader, output_key)
        self.is_mean, self.weights = reduction != "sum", BatchWeights()

    def read(self, sent: Tree) -> Batch:
        batch = self.reader.read(sent, self.reader.dtype)
        if batch.weight is not None and not self.is_mean:
            warnings.warn("Ignored batch_weight: it does not apply with reduction='sum'.", stacklevel=2)
        return batch

    def __call__(self, batch: Batch) -> Term:
        weight = self.weights.of(batch, self._count(batch)) if self.is_mean else 1.0
        value = self._value(batch)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            raise ModelError(
                f"The loss must be one floating-point number in a tensor, but it is {describe(value)}.",
                "Reduce it with .mean() or .sum(), and return the tensor itself rather than its .item().",
            )
        if not weight:  # the mean of nothing is NaN, and counts for nothing
            return Term(value.new_zeros(()))
        return Term(value.reshape(()) if value.ndim else value, weight, weight)

    def _count(self, batch: Batch) -> float | None:
        """What the batch's mean was taken over, if that is known."""
        return None

    @abstractmethod
    def _value(self, batch: Batch) -> Tree: ...


class FunctionLoss(OwnLoss):
    def __init__(self, reader: BatchReader, output_key: str | None, reduction: str | None, loss: LossFunction) -> None:
        super().__init__(reader, output_key, reduction)
        self.loss = loss

    def _value(self, batch: Batch) -> Tree:
        output = call(self.reader, *batch.arguments())
        output = output if self.output_key is None else part_of(output, self.output_key)
        if isinstance(output, Tensor) and isinstance(batch.target, Tensor) and batch.target.is_floating_point():
            _warn_of_broadcast(output, batch.target)
        try:
            return self.loss(output, batch.target)
        except (TypeError, AttributeError) as error:
            if batch.target is None and "NoneType" in str(error):
                raise _no_target(batch) from error
            raise


class ObjectiveLoss(OwnLoss):
    def __init__(self, reader: BatchReader, reduction: str | None, objective: LossFunction) -> None:
        super().__init__(reader, None, reduction)
        self.objective = objective

    def _value(self, batch: Batch) -> Tree:
        return self.objective(self.reader.model, batch.as_sent())


class ModelLoss(OwnLoss):
    """The model returns its loss, or something with a `loss`."""

    def _count(self, batch: Batch) -> float | None:
        labelled = batch.target_key == "labels" or (batch.target is not None and "labels" in self.reader.named)
        return scored_labels(self.reader.model, batch, self.weights) if labelled else None

    def _value(self, batch: Batch) -> Tree:
        output = call(self.reader, *self._arguments(batch))
        if isinstance(output, Tensor):
            return output
        loss = entry(output, "loss")
        if loss is None and isinstance(output, tuple | list):
            scalars = [item for item in output if isinstance(item, Tensor) and item.ndim == 0]
            loss = scalars[0] if len(scalars) == 1 else None
        if loss is None and batch.target is None and self.reader.named.keys() & TARGET_ALIASES:
            raise _no_target(batch)
        if loss is None:
            raise ModelError(
                f"With loss='model' the model must return its loss, but it returns {describe(output)}.",
                "Return a scalar, or something with a `loss`; or name a loss such as 'cross_entropy'.",
            )
        return loss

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
            warnings.warn(
                "Ignored the batches' target: with loss='model', forward has no argument for it.", stacklevel=2
            )
            return args, kwargs
        return args, {**kwargs, names[0]: batch.target}


def choose_loss(
    reader: BatchReader,
    loss: str | LossFunction | None,
    objective: LossFunction | None,
    loss_args: Mapping[str, Any],
    reduction: str | None,
    output_key: str | None,
) -> BatchLoss:
    criterion = recognise(loss, loss_args)
    if reduction not in (None, "mean", "sum"):
        raise ModelError(f"reduction is {reduction!r}.", "Use 'mean' or 'sum'.")
    if loss_args and criterion is None:
        raise ModelError("loss_args applies only to torch's own losses.", "Bind the arguments with functools.partial.")
    if output_key is not None and (objective is not None or loss == "model"):
        raise ModelError("output_key applies only to a loss that reads the model's output.", "Leave it out.")
    chosen: BatchLoss
    if objective is not None and loss is None:
        chosen = ObjectiveLoss(reader, reduction, objective)
    elif objective is not None or loss is None:
        raise ModelError("Give either loss or objective.", f"A loss is a function, or one of {listed(NAMES)}.")
    elif criterion is not None:
        chosen = CriterionLoss(reader, output_key, criterion)
    elif loss in ("sum", "vjp"):
        chosen = (OutputSum if loss == "sum" else OutputProduct)(reader, output_key)
    elif loss == "model":
        chosen = ModelLoss(reader, None, reduction)
    elif isinstance(loss, str | type) or not callable(loss):
        raise ModelError(
            f"{loss!r} is not a loss.", f"Give a function, a module's instance, or one of {listed(NAMES)}."
        )
    else:
        chosen = FunctionLoss(reader, output_key, reduction, loss)
    if reduction is not None and chosen.is_mean != (reduction == "mean"):
        raise ModelError(
            f"reduction={reduction!r} contradicts the loss, which is a {'mean' if chosen.is_mean else 'sum'}.",
            "Leave reduction out, and set it on torch's loss itself, as in nn.MSELoss(reduction='sum').",
        )
    return chosen


def _no_target(batch: Batch) -> DataError:
    if batch.target is None:
        problem = f"The loss needs a target, but the batch is {describe(batch.sent)}."
    else:
        problem = f"The loss needs one tensor as its target, but the target is {describe(batch.target)}."
    return DataError(problem, "Send (input, target), or a mapping with 'target' or 'labels'.", expected="target")


def _floats(output: Tree) -> dict[str, Tensor]:
    parts = {path: part for path, part in leaves(output) if part.is_floating_point()}
    if not parts:
        raise ModelError(f"The model's output is {describe(output)}.", "Return floating-point tensors from forward.")
    return parts


def _total(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum()


def _warn_of_broadcast(output: Tensor, target: Tensor) -> None:
    """Only a warning, since the user's loss may well squeeze one of them."""
    if output.numel() > 1 and (output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)):
        warnings.warn(
            "The output and the target differ by a last axis of size 1, as (N, 1) and (N,) do. "
            "Unless your loss reshapes one of them, they broadcast to (N, N).",
            stacklevel=2,
        )
