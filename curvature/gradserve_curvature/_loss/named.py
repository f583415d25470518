"""The loss of one batch, and the named losses, whose weight in a mean is known exactly."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._data.batches import Batch, BatchReader
from gradserve_curvature._data.calling import call, read_by_loss
from gradserve_curvature._data.labels import shifts_labels
from gradserve_curvature._data.targets import check_same_shape
from gradserve_curvature._errors import DataError, ModelError, warn
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import Tree, describe, leaves


class Term(NamedTuple):
    """A batch adds `scale * value` to the sum of the losses, and `weight` to what a mean divides that sum by."""

    value: Tensor
    scale: float = 1.0
    weight: float = 0.0
    output: Tree = None  # the model's, as the loss read it; None where the two cannot be told apart
    metrics: Mapping[str, float] = {}  # an objective's, which are scaled as `value` is


class BatchLoss(ABC):
    forks_output = False  # a loss of the user's reads copies of the outputs, which `Term.output` then lists

    def __init__(self, reader: BatchReader, output_key: str | None = None) -> None:
        self.reader, self.output_key = reader, output_key

    @property
    def is_mean(self) -> bool:
        """Of a loss of the user's, this may be known only after the first batch."""
        return False

    def read(self, sent: Tree) -> Batch:
        batch = self.reader.read(sent, None)  # the target keeps its digits until the loss's dtype is known
        if batch.weight is not None:
            warn("ignored_data", "Ignored batch_weight: it applies only to the mean of a loss of your own.")
        return batch

    @abstractmethod
    def __call__(self, batch: Batch) -> Term: ...

    def _output(self, batch: Batch) -> Tree:
        return read_by_loss(call(self.reader, *batch.arguments()), self.output_key)


class CriterionLoss(BatchLoss):
    shifts_labels = False  # whether a row of `batch.target` ends up with the label that the user gave the next position

    def __init__(self, reader: BatchReader, output_key: str | None, criterion: Criterion) -> None:
        super().__init__(reader, output_key)
        self.criterion = criterion

    @property
    def is_mean(self) -> bool:
        return self.criterion.reduction != "sum"

    def __call__(self, batch: Batch) -> Term:
        if not isinstance(batch.target, Tensor):
            raise no_target(batch)
        output = self._output(batch)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise ModelError(
                f"The loss needs one floating-point tensor, but the model's output is {describe(output)}.",
                "Set output_key to the part that the loss should read: a key, an attribute, or a position such as '0'.",
            )
        output, batch.target = self._aligned(widened(output), batch.target)
        try:
            value, weight = self.criterion(output, batch.target.detach())
        except DataError as error:
            if error.details.get("classes_last"):
                error.advise(self._for_classes_last())
            raise
        return Term(value, weight or 1.0, weight, output) if self.is_mean else Term(value, output=output)

    def _aligned(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the target as the criterion takes them."""
        return output, target

    def _for_classes_last(self) -> str:
        as_they_are = "loss='cross_entropy' with loss_args={'class_axis': -1}"
        if shifts_labels(self.reader.model) is False:
            return f"Torch reads the classes from axis 1, and here they are last. Use {as_they_are}."
        return (
            "Torch reads the classes from axis 1, and here they seem to be last. If each position predicts the next "
            "token, use loss='causal_lm', which shifts the labels. If the labels are already those of each position, "
            f"use {as_they_are}."
        )


class OutputSum(BatchLoss):
    def __call__(self, batch: Batch) -> Term:
        parts = _floats(self._output(batch))
        return Term(_total([widened(part).sum() for part in parts.values()]), output=parts)


class OutputProduct(BatchLoss):
    """⟨output, target⟩, whose gradient is the vector-Jacobian product."""

    def __call__(self, batch: Batch) -> Term:
        cotangents = dict(leaves(batch.target))
        if not cotangents:
            raise no_target(batch)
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
        products = [(part * cotangents[path].to(part.dtype)).sum() for path, part in wide.items()]
        return Term(_total(products), output=wide)


def no_target(batch: Batch) -> DataError:
    if batch.target is None:
        problem = f"The loss needs a target, but the batch is {describe(batch.sent)}."
    else:
        problem = f"The loss needs one tensor as its target, but the target is {describe(batch.target)}."
    hint = "Send (input, target), or a mapping with 'target' or 'labels'."
    if batch.target is None and isinstance(batch.input, Mapping) and "input_ids" in batch.input:
        hint += " To score a language model on its input's own tokens, use loss='causal_lm'."
    return DataError(problem, hint, expected="target")


def _floats(output: Tree) -> dict[str, Tensor]:
    if any(part.is_complex() for _, part in leaves(output)):
        hint = "Return torch.view_as_real of it, pick a real part with output_key, or give a loss of your own."
        raise ModelError("The model's output is complex, and this loss needs real numbers.", hint)
    parts = {path: part for path, part in leaves(output) if part.is_floating_point()}
    if not parts:
        raise ModelError(f"The model's output is {describe(output)}.", "Return floating-point tensors from forward.")
    return parts


def _total(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum()
