"""Checks on a target, made before torch can broadcast it quietly or trip an assert on the device."""

import torch
from torch import Tensor

from gradserve_curvature._errors import DataError
from gradserve_curvature._tensors.trees import describe


def check_same_shape(output: Tensor, target: Tensor) -> None:
    if target.shape != output.shape:
        raise DataError(
            f"The target has shape {tuple(target.shape)}, but the loss needs the output's, {tuple(output.shape)}.",
            f"Reshape the target to {tuple(output.shape)}, or change what the model returns. Nothing is broadcast.",
            expected=list(output.shape),
            found=list(target.shape),
        )


def class_count(output: Tensor) -> int:
    if output.ndim == 0:
        raise DataError(f"The output is {describe(output)}, which has no axis of classes.", "Choose another loss.")
    return output.shape[min(1, output.ndim - 1)]


def check_class_labels(output: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """The labels as int64, and those that are scored, on the CPU."""
    expected = output.shape[:1] + output.shape[2:] if output.ndim > 1 else torch.Size()
    target = _as_labels(target, output.shape, expected)
    if target.shape != expected:
        raise DataError(
            f"An output of shape {tuple(output.shape)} needs class labels of shape {tuple(expected)}, "
            f"but the target is {describe(target)}.",
            "Give one label for each sample, and put the output's classes on axis 1.",
            classes_last=output.ndim > 2 and target.shape == output.shape[:-1],
            expected=list(expected),
            found=list(target.shape),
        )
    if target.is_floating_point() or target.is_complex():
        raise DataError(f"Class labels must be integers, but the target is {describe(target)}.", "Save them as int64.")
    target, classes = target.long(), class_count(output)
    scored = target.cpu()
    if not _within(scored, classes):
        scored = scored if ignore_index is None else scored[scored != ignore_index]
        if not _within(scored, classes):
            label = int(scored[(scored < 0) | (scored >= classes)][0])
            raise DataError(
                f"The target holds the label {label}, but the output has {classes} classes, 0 to {classes - 1}.",
                "Count the classes from 0. If that label marks padding, pass it as ignore_index.",
                label=label,
                classes=classes,
            )
    elif ignore_index is not None and 0 <= ignore_index < classes:
        scored = scored[scored != ignore_index]
    return target, scored


def _as_labels(target: Tensor, output: torch.Size, expected: torch.Size) -> Tensor:
    """Labels as other tools keep them: in a column, as whole floats, or as one-hot integers."""
    if target.is_complex() or len(output) < 2 or output[1] < 2:
        return target
    if target.shape == output and not target.is_floating_point():
        is_one_hot = bool(((target == 0) | (target == 1)).all()) and bool((target.sum(1) == 1).all())
        return target.byte().argmax(1) if is_one_hot else target
    if target.shape == (output[0], 1, *output[2:]):
        target = target.squeeze(1)
    # Half precision may have rounded a label to its neighbour.
    if target.shape == expected and target.dtype in (torch.float32, torch.float64):
        return target.long() if torch.equal(target.long().to(target.dtype), target) else target
    return target


def _within(labels: Tensor, classes: int) -> bool:
    if not labels.numel():
        return True
    lowest, highest = labels.aminmax()
    return int(lowest) >= 0 and int(highest) < classes
