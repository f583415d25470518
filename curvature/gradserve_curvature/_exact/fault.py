"""What is known of an operator whose derivative torch gets wrong, and what is done about it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._errors import NotDifferentiableError

ANY_ORDER = 99
IN_FORWARD_MODE = ANY_ORDER + 1  # reverse mode is right at every order


@dataclass(frozen=True, eq=False)
class Fault:
    """The parameters of its functions are named as in the operator's schema, which is how a node names what it keeps.

    They may also take the operator's results as constants, such as `result2`, and a formula may take `output_shape`.
    """

    operators: tuple[str, ...]
    wrong_from: int  # the first order at which torch's reverse mode is wrong or missing
    _: KW_ONLY
    only_if: Callable[..., bool] | None = None  # where it is wrong only for some arguments
    overrides: bool = True  # False leaves the operator alone in forward mode and in `torch.func`

    def is_due(self) -> bool:
        """In the running backward pass. One that makes no graph takes only a first derivative."""
        return torch.is_grad_enabled() or self.wrong_from == 1


@dataclass(frozen=True, eq=False)
class Formula(Fault):
    """The operator's first result, or its first few, in operations that torch differentiates to any order."""

    function: Callable[..., Tensor | tuple[Tensor, ...]]
    varied: tuple[str, ...] = ("self",)  # the arguments that have a derivative, in order
    is_length: bool = False  # it has a kink at 0, which squaring takes away

    def __call__(self, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """In float32 at least, as the kernels compute."""
        given = {name: _widened(arguments[name]) for name in parameters_of(self.function) if name in arguments}
        device = next(value.device.type for value in given.values() if isinstance(value, Tensor))
        with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
            results = self.function(**given)
        return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True, eq=False)
class Refusal(Fault):
    name: str
    when: str  # a clause
    hint: str

    def error(self) -> NotDifferentiableError:
        message = f"Torch has no true derivative for {self.name} {self.when}."
        return NotDifferentiableError(message, self.hint, operation=self.name)


@cache
def parameters_of(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
