"""Sends each call that a rule covers to that rule, and every other to torch."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from gradserve_curvature._rules.activation import activation, activation_by_output
from gradserve_curvature._rules.attention import attention
from gradserve_curvature._rules.batch_norm import batch_norm
from gradserve_curvature._rules.convolution import convolution
from gradserve_curvature._rules.group_norm import group_norm, layer_norm
from gradserve_curvature._rules.layout import restore_gradient_layout
from gradserve_curvature._rules.linear import linear
from gradserve_curvature._rules.max_pool import max_pool2d
from gradserve_curvature._rules.relu import relu, relu_
from gradserve_curvature._rules.softmax import cross_entropy, log_softmax, softmax

# A rule has the signature of the function that it stands for, and returns None to leave the call to torch.
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: linear,
    **{it: partial(convolution, it) for it in (F.conv1d, F.conv2d, F.conv3d)},
    F.batch_norm: batch_norm,
    F.layer_norm: layer_norm,
    F.group_norm: group_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), relu_),
    **{it: partial(activation, it) for it in (F.gelu, F.silu, F.mish, F.elu, F.softplus)},
    **{it: partial(activation_by_output, it) for it in (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid)},
    **dict.fromkeys((F.softmax, torch.softmax, Tensor.softmax), softmax),
    **dict.fromkeys((F.log_softmax, torch.log_softmax, Tensor.log_softmax), log_softmax),
    F.cross_entropy: cross_entropy,
    F.scaled_dot_product_attention: attention,
    F.max_pool2d: max_pool2d,
}
_signature = cache(inspect.signature)


def second_order_rules() -> AbstractContextManager[object]:
    """Run a forward pass under this, and its graph gives the same derivatives, with faster repeated products."""
    return _Rules()


class _Rules(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._outer_hooks = _saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if rule := _RULES.get(func):
            if self._covers([*args, *kwargs.values()]) and _fits(rule, args, kwargs):
                result = rule(*args, **kwargs)
                if result is not None:
                    return result
        elif func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            if self._covers([*args, *kwargs.values()]):
                with self:  # a mode is off inside the calls that it hands on
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
        elif func is Tensor.register_hook:
            restore_gradient_layout(args[0])
        elif func is torch.autograd.grad:
            for variable in args[1]:
                if isinstance(variable, Tensor):
                    restore_gradient_layout(variable)
        return func(*args, **kwargs)

    def _covers(self, arguments: list[Any]) -> bool:
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        return (
            torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
            and any(it.requires_grad for it in tensors)
            and all(_is_plain(it) for it in tensors)
            and {it.dtype for it in tensors} - {torch.bool, torch.int64} in ({torch.float32}, {torch.float64})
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
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dim() > 0
        and tensor.numel() > 0
    )


def _fits(rule: Callable[..., object], args: Any, kwargs: Any) -> bool:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
