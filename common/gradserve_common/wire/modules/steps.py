"""What the reducers write a structure with."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from gradserve_common.wire.modules import rebuild

Reduced = tuple[Any, ...]  # what `__reduce__` returns

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_SETTINGS_DEPTH, _SETTINGS_SIZE = 3, 1000  # anything deeper or longer is data
_PLAIN = {bool, int, float, tuple, type(None)}
_LOWEST_ADDRESS = 2**22


class Call:
    """Arrives as the result of calling `function` on the worker."""

    __slots__ = ("reduced",)

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = (function, arguments)


class KeyedByIds:
    """A dict, a set or a list that may name objects by their `id`."""

    def __init__(self, held: Collection[Any]) -> None:
        self.held = held


class IfSent:
    """Arrives as a list of these objects, with None for each that nothing else brought along."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self.arrived: list[Any] = [None] * len(objects)


# Arrives as the `Arrival` that is reading the structure.
ARRIVAL = Call(rebuild.current_arrival)


def then(made: Reduced, steps: list[Call]) -> Reduced:
    """Make an object and only then take these steps, which may therefore refer to it."""
    return (*made, steps, None, None, rebuild.finish) if steps else made


def names_a_device(name: object, value: object) -> bool:
    """Whether this is `device = "cuda"` or the like, which must follow the model as a `torch.device` does."""
    return (
        type(value) is str
        and _DEVICE.fullmatch(value) is not None
        and isinstance(name, str)
        and ("device" in name.lower() or name.lower() == "dev")
    )


def _names_a_dtype(name: object, value: object) -> bool:
    """Whether this is `self.dtype` or the like, which must follow the weights. One for autocast has another name."""
    is_real = type(value) is torch.dtype and value.is_floating_point
    return is_real and isinstance(name, str) and name.lower().strip("_") in ("dtype", "torch_dtype", "param_dtype")


def portable(name: str, value: object) -> object:
    """What to send for the value of this variable or attribute."""
    if type(value) in _PLAIN:
        return value
    if names_a_device(name, value):
        return Call(rebuild.device_name, ARRIVAL, name)
    if _names_a_dtype(name, value):
        return Call(rebuild.dtype, ARRIVAL, value)
    if isinstance(value, dict | set | list) and _starts_with_an_id(value):
        return KeyedByIds(value)
    if isinstance(value, dict | list) and (entries := list(_placed_entries(value, _SETTINGS_DEPTH))):
        return Call(rebuild.with_entries, value, entries)  # pickle has no hook for dicts, and a copy would unshare it
    return value


def _starts_with_an_id(held: Collection[Any]) -> bool:
    first = next(iter(held), None)
    return type(first) is int and first > _LOWEST_ADDRESS and all(type(key) is int for key in held)


def _placed_entries(held: dict[Any, Any] | list[Any], depth: int) -> Iterator[tuple[object, str, object]]:
    if len(held) <= _SETTINGS_SIZE:
        for name, value in held.items() if isinstance(held, dict) else enumerate(held):
            if names_a_device(name, value) or _names_a_dtype(name, value):
                yield held, str(name), portable(str(name), value)
            elif depth and isinstance(value, dict | list):
                yield from _placed_entries(value, depth - 1)


def portable_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: portable(name, value) for name, value in values.items()}
