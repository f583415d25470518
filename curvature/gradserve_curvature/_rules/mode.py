"""Sends each call that a rule covers to that rule, and every other to torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from gradserve_curvature._rules import relu

# A rule has the signature of the function that it stands for, and returns None to leave the call to torch.
RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.relu: relu.relu,
    torch.relu: relu.relu,
    Tensor.relu: relu.relu,
    torch.relu_: relu.relu_,
    Tensor.relu_: relu.relu_,
}


def second_order_rules() -> AbstractContextManager[object]:
    """Run a forward pass under this, and its graph gives the same derivatives, with faster repeated products."""
    return _Rules()


class _Rules(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._outer_hooks = _saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rule := RULES.get(func)) and self._covers([*args, *kwargs.values()]):
            result = rule(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _covers(self, arguments: list[Any]) -> bool:
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        return (
            torch.is_grad_enabled()
            and any(it.requires_grad for it in tensors)
            and all(_is_plain(it) for it in tensors)
            and not torch.is_autocast_enabled("cpu")
            and not torch._C._are_functorch_transforms_active()
            and forward_ad._current_level < 0
            # A checkpoint runs its layers again outside this mode, and both runs must save the same tensors.
            and _saved_tensor_hooks() == self._outer_hooks
        )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def _saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
