"""Calling the model, and telling a batch that does not fit it from a fault in its own code."""

import traceback
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gradserve_curvature._autograd.graphs import nodes_behind
from gradserve_curvature._data.batches import BatchReader
from gradserve_curvature._errors import DataError, ModelError, listed
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.trees import Tree, describe, leaves


def call(reader: BatchReader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    try:
        with reader.running():
            return reader.model(*args, **kwargs)
    except (TypeError, RuntimeError, IndexError, ValueError, AssertionError, AttributeError) as error:
        misfit = _wrong_arguments(reader, args, kwargs) if isinstance(error, TypeError) else None
        misfit = misfit or _rejected_by_first_layer(reader.model, (args, kwargs), error)
        if misfit is None:
            raise
        raise misfit from error


def read_by_loss(output: Tree, key: str | None) -> Tree:
    """The part of the output that a named loss reads."""
    if key is not None:
        return part_of(output, key)
    logits = entry(output, "logits")
    return output if logits is None else logits


def part_of(output: Tree, key: str) -> Tree:
    """The part of a structured output that a path such as `logits` or `aux/0` names."""
    for step in key.split("/"):
        found = entry(output, step)
        if found is None:
            raise ModelError(
                f"The loss reads {key!r} from the model's output, but finds {describe(output)}.",
                "Set output_key to the part that the loss should read: a key, an attribute, or a position such as '0'.",
                output_key=key,
            )
        output = found
    return output


def entry(output: Tree, name: str) -> Tree:
    if isinstance(output, Mapping):
        return next((value for key, value in output.items() if str(key) == name), None)
    if isinstance(output, tuple | list) and name.isdecimal():
        return output[int(name)] if int(name) < len(output) else None
    return None if isinstance(output, Tensor) else getattr(output, name, None)


def _wrong_arguments(reader: BatchReader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DataError | None:
    try:
        reader.signature.bind(*args, **kwargs)
    except TypeError as mismatch:
        expected = list(reader.signature.parameters)
        return DataError(
            f"{type(reader.model).__name__}.forward takes {listed(expected)}, but the batch gives it "
            f"{len(args)} by position and {listed(kwargs)} by name ({mismatch}).",
            "Call the entries 'input' and 'target', or name them after the arguments of forward.",
            expected=expected,
            found=[str(key) for key in kwargs],
        )
    return None


def _rejected_by_first_layer(model: nn.Module, inputs: Tree, error: Exception) -> DataError | None:
    """The batch is at fault if one of torch's own layers refused it before any parameter had touched it."""
    if is_machines_fault(error):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    start = max((at for at, frame in enumerate(frames) if frame.f_code.co_name == "forward"), default=None)
    if start is None or not all(frame.f_globals.get("__name__", "").startswith("torch.") for frame in frames[start:]):
        return None
    layer, given, *_ = [frames[start].f_locals.get(name) for name in frames[start].f_code.co_varnames[:2]] + [None]
    name = next((name for name, module in model.named_modules() if module is layer), None)
    if name is not None and next(leaves(inputs), None) is None:
        return DataError("The input holds no tensor.", "Send it as an array of numbers, with the samples on axis 0.")
    if name is None or not isinstance(given, Tensor):
        return None
    if any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in nodes_behind([given])):
        return None
    sent = next((tensor for _, tensor in leaves(inputs) if tensor.numel() == given.numel()), None)
    if sent is None:
        return None
    if sent.is_floating_point() and given.is_floating_point() and given.dtype != sent.dtype:  # the model cast it
        return None
    found = describe(sent)
    if isinstance(error, IndexError) and not sent.is_floating_point() and sent.numel():
        found += f" with values from {sent.min().item()} to {sent.max().item()}"
    title = f"{type(layer).__name__}({layer.extra_repr()})" if isinstance(layer, nn.Module) else ""
    return DataError(
        f"The input, {found}, does not fit the model's first layer, {f'{name}: ' if name else ''}{title}. "
        f"Torch says: {str(error).rstrip('.')}.",
        "Check the input's shape, dtype and range against that layer. Its first axis counts the samples.",
        layer=name,
        shape=list(sent.shape),
    )
