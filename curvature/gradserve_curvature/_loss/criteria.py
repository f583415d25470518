"""Torch's own losses, each with the count that its mean divides by.

A mean over several batches is Σ wᵢ·lossᵢ / Σ wᵢ, where wᵢ is that count for batch i.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradserve_curvature._data.targets import check_class_labels, check_same_shape, class_count
from gradserve_curvature._errors import DataError, ModelError, listed
from gradserve_curvature._loss.large_logits import RowLosses, are_large
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.trees import describe
from gradserve_curvature._torch_internals import forward_hooks, forward_pre_hooks

Function = Callable[..., Tensor]

BY_NAME: dict[str, Function] = {
    "cross_entropy": F.cross_entropy,
    "causal_lm": F.cross_entropy,
    "nll": F.nll_loss,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
}

# Each module's function, and the attributes that it passes on beside `reduction`.
_MODULES: dict[type, tuple[Function, tuple[str, ...]]] = {
    nn.BCELoss: (F.binary_cross_entropy, ("weight",)),
    nn.BCEWithLogitsLoss: (F.binary_cross_entropy_with_logits, ("weight", "pos_weight")),
    nn.CrossEntropyLoss: (F.cross_entropy, ("weight", "ignore_index", "label_smoothing")),
    nn.HingeEmbeddingLoss: (F.hinge_embedding_loss, ("margin",)),
    nn.HuberLoss: (F.huber_loss, ("delta",)),
    nn.KLDivLoss: (F.kl_div, ("log_target",)),
    nn.L1Loss: (F.l1_loss, ()),
    nn.MSELoss: (F.mse_loss, ()),
    nn.MultiLabelMarginLoss: (F.multilabel_margin_loss, ()),
    nn.MultiLabelSoftMarginLoss: (F.multilabel_soft_margin_loss, ("weight",)),
    nn.MultiMarginLoss: (F.multi_margin_loss, ("p", "margin", "weight")),
    nn.NLLLoss: (F.nll_loss, ("weight", "ignore_index")),
    nn.PoissonNLLLoss: (F.poisson_nll_loss, ("log_input", "full", "eps")),
    nn.SmoothL1Loss: (F.smooth_l1_loss, ("beta",)),
    nn.SoftMarginLoss: (F.soft_margin_loss, ()),
}
_FUNCTIONS = [function for function, _ in _MODULES.values()]
_OVER_CLASSES = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)


@dataclass(frozen=True)
class Criterion:
    function: Function
    options: Mapping[str, Any]
    reduction: str
    class_axis: int | None = None
    shifts_labels: bool = False
    """These two say how the loss lines up the output and the target. The criterion gets them with the classes on 1."""

    def __call__(self, output: Tensor, target: Tensor) -> tuple[Tensor, float]:
        """The loss and its weight. With a weight of 0 there is no mean, and the loss is the sum."""
        options = {
            key: torch.as_tensor(option, dtype=output.dtype).to(output.device) if _is_weights(key, option) else option
            for key, option in self.options.items()
        }
        if self.function in _OVER_CLASSES:
            target, weight = self._count_classes(output, target, options)
        else:
            target, weight = self._count_elements(output, target, options)
        if (in_chunks := self.in_chunks(output, target)) is not None:
            total = in_chunks.of(output).sum()
            return total / weight if weight and self.reduction == "mean" else total, weight
        try:
            return self.function(output, target, reduction=self.reduction if weight else "sum", **options), weight
        except (RuntimeError, ValueError, IndexError) as error:
            if is_machines_fault(error):
                raise
            raise DataError(
                f"{self.function.__name__} refuses the output, {describe(output)}, with the target, "
                f"{describe(target)}. Torch says: {str(error).rstrip('.')}.",
                "Check that the loss suits the range of the model's output and of the target.",
            ) from error

    def in_chunks(self, output: Tensor, target: Tensor) -> RowLosses | None:
        """The loss of each row, if this is a cross-entropy of large logits with one label for each."""
        if self.function is not F.cross_entropy or not are_large(output) or target.shape != output.shape[:1]:
            return None
        options = dict(self.options)
        if options.get("weight") is not None:
            options["weight"] = torch.as_tensor(options["weight"], dtype=output.dtype).to(output.device)
            if options["weight"].requires_grad:  # for torch to refuse
                return None
        return RowLosses(target.long(), **options)

    def _count_classes(self, output: Tensor, target: Tensor, options: dict[str, Any]) -> tuple[Tensor, float]:
        classes, weights = class_count(output), options.get("weight")
        if weights is not None and weights.shape != (classes,):
            raise DataError(
                f"The loss's weight has shape {tuple(weights.shape)}, but the output has {classes} classes.",
                "Give one weight for each class.",
            )
        if self.function is F.cross_entropy and target.is_floating_point() and target.shape == output.shape:
            if options.get("ignore_index", -1) >= 0:
                raise DataError("ignore_index does not apply to class probabilities.", "Send integer labels.")
            return target.to(output.dtype), output.numel() / classes
        if self.function is F.multi_margin_loss:
            return check_class_labels(output, target, None)[0], target.numel()
        target, scored = check_class_labels(output, target, options.get("ignore_index", -100))
        return target, scored.numel() if weights is None else float(weights.detach().cpu().double()[scored].sum())

    def _count_elements(self, output: Tensor, target: Tensor, options: dict[str, Any]) -> tuple[Tensor, float]:
        check_same_shape(output, target)
        for key, weights in options.items():
            if _is_weights(key, weights) and not _broadcasts(weights, output):
                raise DataError(
                    f"The loss's {key} has shape {tuple(weights.shape)}, but the output is {describe(output)}.",
                    "Give one weight for each entry of the output's last axis.",
                )
        if self.function is F.multilabel_margin_loss:
            return target, output.shape[:-1].numel()
        if self.function in (F.mse_loss, F.l1_loss) and options.get("weight") is not None:
            return target.to(output.dtype), float(options["weight"].sum())
        return target.to(output.dtype), output.shape[:1].numel() if self.reduction == "batchmean" else output.numel()


def recognise(loss: object, arguments: Mapping[str, Any]) -> Criterion | None:
    """The criterion that `loss` is, or None if it is the user's own. A subclass or a hook makes it theirs."""
    options = dict(arguments)
    while isinstance(loss, functools.partial) and not loss.args:
        options = {**loss.keywords, **options}
        loss = loss.func
    is_causal = isinstance(loss, str) and loss == "causal_lm"
    if isinstance(loss, str):
        loss = BY_NAME.get(loss)
    if isinstance(loss, nn.Module) and type(loss) in _MODULES and not (forward_hooks(loss) or forward_pre_hooks(loss)):
        function, names = _MODULES[type(loss)]
        loss, options = function, {name: getattr(loss, name) for name in (*names, "reduction")} | options
    known = next((function for function in _FUNCTIONS if function is loss), None)
    if known is None:
        return None
    class_axis = -1 if is_causal else options.pop("class_axis", None) if known is F.cross_entropy else None
    if not isinstance(class_axis, int | None):
        raise ModelError(f"class_axis is {class_axis!r}.", "Give the axis of the classes, such as -1.")
    code = known.__code__
    if unknown := [key for key in options if key not in code.co_varnames[2 : code.co_argcount]]:
        name = "causal_lm" if is_causal else known.__name__
        raise ModelError(f"{name} has no argument {listed(unknown)}.", "Remove it from loss_args.")
    reduction = options.pop("reduction", "mean")
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("mean", "sum", "batchmean"):
        raise ModelError(f"A loss with reduction={reduction!r} is not a scalar.", "Use 'mean' or 'sum'.")
    return Criterion(known, options, reduction, class_axis, is_causal)


def _is_weights(key: str, value: object) -> bool:
    return key in ("weight", "pos_weight") and value is not None


def _broadcasts(weights: Tensor, output: Tensor) -> bool:
    sizes = zip(reversed(weights.shape), reversed(output.shape), strict=False)
    return weights.ndim <= output.ndim and all(size in (1, wanted) for size, wanted in sizes)
