"""The `layers` format: a stack of `torch.nn` modules, described in JSON."""

import difflib
import inspect
from collections import OrderedDict
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.models import Layer
from gradserve_curvature import is_out_of_memory

_MODULES = {name: value for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, nn.Module)}


def build_stack(layers: list[Layer], place: str = "model.layers") -> nn.Sequential:
    stack: OrderedDict[str, nn.Module] = OrderedDict()
    for index, layer in enumerate(layers):
        name, here = layer.name or str(index), f"{place}[{index}]"
        if name in stack or hasattr(nn.Sequential(), name):
            raise _bad_layer(here, f"is named {name!r}, and that name is taken", "Give it another name.")
        stack[name] = _build(layer, here)
    return nn.Sequential(stack)


def _build(layer: Layer, place: str) -> nn.Module:
    kind = _module_class(layer.type, place)
    if layer.layers is not None:
        if kind is not nn.Sequential:
            raise _bad_layer(place, f"is a {kind.__name__}, which has no `layers`", 'Nest layers in a "Sequential".')
        return build_stack(layer.layers, f"{place}.layers")
    args = [_argument(value, f"{place}.args[{index}]") for index, value in enumerate(layer.args)]
    kwargs = {name: _argument(value, f"{place}.kwargs.{name}") for name, value in layer.kwargs.items()}
    kwargs.pop("device", None)  # the job's own applies
    if isinstance(dtype := kwargs.get("dtype"), str):
        kwargs["dtype"] = vars(torch).get(dtype.removeprefix("torch."), dtype)
    try:
        return kind(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        hint = f"Give `args` and `kwargs` as for {kind.__name__}({', '.join(inspect.signature(kind).parameters)})."
        raise _bad_layer(place, f"cannot be built as a {kind.__name__}: {reason}", hint) from error


def _module_class(written: str, place: str) -> type[nn.Module]:
    name = written.removeprefix("torch.").removeprefix("nn.")
    if name not in _MODULES:
        by_lower_case = {known.lower(): known for known in _MODULES}
        near = [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case)]
        guess = f"Did you mean {' or '.join(near)}? " if near else ""
        hint = f"{guess}A class of your own needs format 'source'."
        raise _bad_layer(place, f"has type {written!r}, which is not a module of torch.nn", hint)
    if _MODULES[name].forward is nn.Module.forward:
        raise _bad_layer(place, f"is a {name}, which cannot be called", 'Nest layers in a "Sequential".')
    return _MODULES[name]


def _argument(value: Any, place: str) -> Any:
    """JSON has no tuples, and a layer may take another, as `TransformerEncoder` does."""
    if isinstance(value, list):
        return tuple(_argument(item, f"{place}[{index}]") for index, item in enumerate(value))
    if not isinstance(value, dict):
        return value
    try:
        layer = Layer.model_validate(value)
    except ValidationError:
        hint = 'Write a layer as {"type": "Linear", "args": [64, 10]}.'
        raise _bad_layer(place, "is an object, but not a layer", hint) from None
    return _build(layer, place)


def _bad_layer(place: str, problem: str, hint: str) -> JobFailure:
    return JobFailure("invalid_model", f"{place} {problem}.", hint, layer=place)
