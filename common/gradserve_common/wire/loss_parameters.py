"""The parameters that a loss holds itself, such as a temperature that is learned."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn


def parameters_of(loss: object, role: str, model: nn.Module) -> dict[str, Tensor]:
    """Those that require a gradient and are not the model's, by names such as `loss.temperature`."""
    if loss is None or isinstance(loss, str):
        return {}
    own = dict(model.named_parameters())
    seen, found = set(map(id, own.values())), {}
    for name, tensor in _held(loss, role, set()):
        # A larger tensor that only requires a gradient is data, as a PINN's points are.
        is_learned = isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.numel() == 1)
        if is_learned and tensor.requires_grad and id(tensor) not in seen:
            seen.add(id(tensor))
            while name in own or name in found:
                name = f"_{name}"
            found[name] = tensor
    return found


def _held(holder: object, name: str, entered: set[int]) -> Iterator[tuple[str, Tensor]]:
    """A function holds what it reads from its closure, its globals and its defaults."""
    if isinstance(holder, Tensor):
        yield name, holder
    elif id(holder) not in entered:
        entered.add(id(holder))
        if isinstance(holder, nn.Module):
            yield from holder.named_parameters(name)
        for key, item in _entries(holder).items():
            yield from _held(item, f"{name}.{key}" if key != "" else name, entered)


def _entries(holder: object) -> dict[Any, object]:
    if isinstance(holder, partial):
        return dict([("", holder.func), *enumerate(holder.args), *holder.keywords.items()])
    if isinstance(holder, MethodType):
        return {"": holder.__self__}
    if isinstance(holder, FunctionType):
        return {} if holder.__module__ and holder.__module__.startswith("torch.") else _read_by(holder)
    if isinstance(holder, nn.Module):
        return {key: item for key, item in vars(holder).items() if isinstance(item, Tensor)}
    if isinstance(holder, dict | list | tuple):
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return {key: item for key, item in entries if isinstance(item, Tensor | nn.Module)}
    return dict(getattr(holder, "__dict__", {})) if callable(holder) and not isinstance(holder, type) else {}


def _read_by(function: FunctionType) -> dict[str, object]:
    names: list[str] = []
    bodies = [function.__code__]
    for body in bodies:  # with its comprehensions and inner functions
        names += body.co_names
        bodies += filter(inspect.iscode, body.co_consts)
    arguments = inspect.signature(function, follow_wrapped=False).parameters
    return {
        **{name: function.__globals__[name] for name in names if name in function.__globals__},
        **inspect.getclosurevars(function).nonlocals,
        **{name: argument.default for name, argument in arguments.items() if argument.default is not argument.empty},
    }
