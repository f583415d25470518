"""What the reducers write a structure with."""

import re
from collections.abc import Callable
from typing import Any

from gradserve_common.wire.modules import rebuild

Reduced = tuple[Any, ...]  # what `__reduce__` returns

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


class Call:
    """Arrives as the result of calling `function` on the worker."""

    __slots__ = ("reduced",)

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = (function, arguments)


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


def portable(name: str, value: object) -> object:
    return Call(rebuild.device_name, ARRIVAL, name) if names_a_device(name, value) else value


def portable_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: portable(name, value) if type(value) is str else value for name, value in values.items()}
