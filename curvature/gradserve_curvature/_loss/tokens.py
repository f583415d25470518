"""Cross-entropy with a label for each position of a sample.

Both losses give the criterion, and whoever reads the step, the logits as (positions, classes) and `batch.target` with
a row for each position. Where the classes are last the logits are only viewed so, since they may fill the memory.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._data.batches import Batch, BatchReader
from gradserve_curvature._data.labels import IGNORED_LABEL, shifts_labels
from gradserve_curvature._errors import DataError, ModelError
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._tensors.trees import Tree, describe

_TOO_MANY_FOR_CHANCE = 32  # labels that each equal the next token


class ClassAxisLoss(CriterionLoss):
    """The classes are on `class_axis`, and each position has its own label."""

    def _aligned(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        axis = self.criterion.class_axis
        assert axis is not None
        if not -output.ndim <= axis < output.ndim or axis % output.ndim == 0:
            raise ModelError(
                f"class_axis is {axis}, but the model's output is {describe(output)}, with the samples on axis 0.",
                "Give the axis of the classes, which is -1 if they are last.",
            )
        logits = output.movedim(axis, -1)
        if target.shape == logits.shape[:-1]:
            return logits.flatten(0, -2), target.flatten()
        if target.shape == output.shape:  # probabilities, or one-hot labels
            return logits.flatten(0, -2), target.movedim(axis, -1).flatten(0, -2)
        raise DataError(
            f"With class_axis={axis}, an output of shape {tuple(output.shape)} needs class labels of shape "
            f"{tuple(logits.shape[:-1])}, but the target is {describe(target)}.",
            "Give one label for each position, with -100 for those that should not count.",
            expected=list(logits.shape[:-1]),
            found=list(target.shape),
        )


class CausalLoss(CriterionLoss):
    """Each position is scored on the label of the next. With no labels, those are the input's own tokens."""

    shifts_labels = True

    def __init__(self, reader: BatchReader, output_key: str | None, criterion: Criterion) -> None:
        super().__init__(reader, output_key, criterion)
        self._ignored: int = criterion.options.get("ignore_index", IGNORED_LABEL)
        if shifts_labels(reader.model) is False:
            raise ModelError(
                f"'causal_lm' scores each position on the next token, which {type(reader.model).__name__} does not "
                "predict: it is a masked model, a classifier or an encoder-decoder.",
                "Use loss='cross_entropy' with loss_args={'class_axis': -1}, or loss='model'.",
            )

    def read(self, sent: Tree) -> Batch:
        batch = super().read(sent)
        if isinstance(batch.input, Mapping) and "labels" in batch.input:  # the model would compute a loss as well
            batch.input = dict(batch.input)
            inner = batch.input.pop("labels")
            batch.target = inner if batch.target is None else batch.target
        args, kwargs = batch.arguments()
        given = dict(zip(self.reader.named, args, strict=False)) | kwargs
        ids = given.get("input_ids", args[0] if args else given.get(next(iter(self.reader.named), "")))
        if batch.target is None:
            beside = batch.sent if isinstance(batch.sent, Mapping) else {}
            batch.target = _own_labels(ids, {**beside, **given}.get("attention_mask"))
        else:
            _check_labels(batch.target, ids)
        if "use_cache" not in given and _keeps_cache(self.reader):
            batch.keywords["use_cache"] = False
        return batch

    def _aligned(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.ndim == 3 and output.shape[1] - target.shape[1] == (prompt := _virtual_tokens(self.reader.model)):
            target = F.pad(target, (prompt, 0), value=IGNORED_LABEL)
        if output.shape[:-1] != target.shape:
            raise DataError(
                f"With labels of shape {tuple(target.shape)}, 'causal_lm' needs logits of shape "
                f"({', '.join(map(str, target.shape))}, vocabulary), but the model's output is {describe(output)}.",
                "Give a label for each token of the input, and let the model return the logits of every position. "
                "The loss shifts the labels itself.",
                expected=list(output.shape[:-1]),
                found=list(target.shape),
            )
        shifted = F.pad(target[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        return output.flatten(0, 1), shifted.masked_fill(shifted == IGNORED_LABEL, self._ignored)


def _own_labels(ids: Tree, mask: Tree) -> Tensor:
    if not isinstance(ids, Tensor) or not _are_tokens(ids):
        raise DataError(
            "With no labels, 'causal_lm' scores the input's own tokens, which must be integers of shape "
            f"(samples, tokens), but {'the batch has no input_ids' if ids is None else f'they are {describe(ids)}'}.",
            "Send the tokens as 'input_ids', with an axis of samples even for one text; or send 'labels' too.",
            expected="target",
        )
    labels = ids.to(torch.int64, copy=True)  # the model is free to overwrite its input
    if mask is None:
        return labels
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise DataError(
            f"attention_mask is {describe(mask)}, so it does not say which of the {tuple(ids.shape)} tokens are "
            "padding.",
            "Send 'labels' too: the tokens, with -100 for those that should not count.",
            expected="target",
        )
    is_padding = mask == 0
    labels[:, 1:].masked_fill_(is_padding[:, :-1], IGNORED_LABEL)  # after left padding, nothing predicts the first
    return labels.masked_fill_(is_padding, IGNORED_LABEL)


def _check_labels(labels: Tree, ids: Tree) -> None:
    if not isinstance(labels, Tensor) or not _are_tokens(labels):
        raise DataError(
            f"'causal_lm' needs integer labels of shape (samples, tokens), but they are {describe(labels)}.",
            "Give a label for each token, with -100 for those that should not count; or send no labels.",
        )
    if not isinstance(ids, Tensor) or ids.shape != labels.shape or not _are_tokens(ids):
        return
    early = labels[:, :-1]
    is_scored = early != IGNORED_LABEL
    telling = is_scored & (ids[:, 1:] != ids[:, :-1])
    if bool((telling.sum() >= _TOO_MANY_FOR_CHANCE) & ((early == ids[:, 1:]) | ~is_scored).all()):
        raise DataError(
            "Each label is already the input's next token, and 'causal_lm' would shift the labels a second time.",
            "Use loss='cross_entropy' with loss_args={'class_axis': -1}, or send no labels.",
        )


def _are_tokens(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.shape[1] > 0 and not (tensor.is_floating_point() or tensor.is_complex())


def _keeps_cache(reader: BatchReader) -> bool:
    """Hugging Face's models keep every layer's keys and values unless told not to. PEFT's pass the argument on."""
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in reader.signature.parameters.values())
    return "use_cache" in reader.named or (takes_any and hasattr(getattr(reader.model, "config", None), "use_cache"))


def _virtual_tokens(model: Any) -> int:
    """How many positions PEFT's prompt tuning puts before the input's."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
