"""Sends each call that a rule covers to that rule, and every other to torch."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradserve_curvature._rules.activation import activation, activation_by_output
from gradserve_curvature._rules.attention import attention
from gradserve_curvature._rules.batch_norm import batch_norm
from gradserve_curvature._rules.convolution import convolution, small_convolution
from gradserve_curvature._rules.folding import Folding
from gradserve_curvature._rules.group_norm import group_norm, layer_norm
from gradserve_curvature._rules.layout import restore_gradient_layout
from gradserve_curvature._rules.linear import linear
from gradserve_curvature._rules.max_pool import max_pool2d
from gradserve_curvature._rules.relu import relu, relu_
from gradserve_curvature._rules.softmax import cross_entropy, log_softmax, softmax
from gradserve_curvature._rules.table import is_on
from gradserve_curvature._torch_internals import (
    in_forward_mode,
    in_func_transform,
    running_node,
    saved_tensor_hooks,
    version_of,
)

# A handler has the signature of the function that it stands for, and returns None to leave the call to the next.
Handler = Callable[..., Tensor | None]

# By the rules' names in the table.
_HANDLERS: dict[str, dict[Any, Handler]] = {
    "linear": {F.linear: linear},
    "winograd": {F.conv2d: small_convolution},
    "convolution": {function: partial(convolution, function) for function in (F.conv1d, F.conv2d, F.conv3d)},
    "batch_norm": {F.batch_norm: batch_norm},
    "layer_norm": {F.layer_norm: layer_norm},
    "group_norm": {F.group_norm: group_norm},
    "relu": {F.relu: relu, torch.relu: relu, Tensor.relu: relu, torch.relu_: relu_, Tensor.relu_: relu_},
    "activation": {
        **{function: partial(activation, function) for function in (F.gelu, F.silu, F.mish, F.elu, F.softplus)},
        **{
            function: partial(activation_by_output, function)
            for function in (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid)
        },
    },
    "softmax": {
        F.softmax: softmax,
        torch.softmax: softmax,
        Tensor.softmax: softmax,
        F.log_softmax: log_softmax,
        torch.log_softmax: log_softmax,
        Tensor.log_softmax: log_softmax,
        F.cross_entropy: cross_entropy,
    },
    "attention": {F.scaled_dot_product_attention: attention},
    "max_pool": {F.max_pool2d: max_pool2d},
}
_RULES_OF = {
    function: [rule for rule in _HANDLERS if function in _HANDLERS[rule]]
    for handlers in _HANDLERS.values()
    for function in handlers
}
# The ways to a gradient inside the model.
_TOUCH_THE_GRAPH = {
    *(Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.grad, torch.autograd.backward),
    inspect.getattr_static(Tensor, "grad_fn").__get__,
}
_DATA = inspect.getattr_static(Tensor, "data")
_GET_DATA, _SET_DATA = _DATA.__get__, _DATA.__set__


class RunAgain(Exception):
    """The forward pass must be repeated, under the same `Tuning`."""


class Tuning:
    """The rules for one pass over the data, until its model writes to an activation through `.data`.

    Such a write leaves no mark on the tensor, so a rule would go on with its copy of what was there before.
    """

    def __init__(self, also: tuple[str, ...] = ()) -> None:
        self._also, self._is_on = also, True

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        rules = SecondOrderRules(self._also)
        with rules:
            yield
        if rules.has_seen_hidden_write():
            self._is_on = False
            raise RunAgain


class SecondOrderRules(TorchFunctionMode):
    """Run a forward pass under this, and its graph gives the same derivatives, with faster repeated products.

    `also` names rules that are on whatever the device.
    """

    def __init__(self, also: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._also = also
        self._outer_hooks = saved_tensor_hooks()
        self._outer_node = running_node()
        self._folding = Folding()
        self._data_was_set = False
        self._data_taken: list[Tensor] = []  # each has a version of its own, from 0

    def has_seen_hidden_write(self) -> bool:
        return self._data_was_set or any(map(version_of, self._data_taken))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TOUCH_THE_GRAPH:
            self._folding.has_touched_the_graph = True
        result = self._call(func, types, args, kwargs or {})
        if func == _GET_DATA and not args[0].is_leaf:
            self._data_taken.append(result)
        elif func == _SET_DATA and not args[0].is_leaf:
            self._data_was_set = True
        if func is not Tensor.dim:  # which BatchNorm asks first
            self._folding.latest = weakref.ref(result) if func in _HANDLERS["convolution"] else None
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if rules := _RULES_OF.get(func):
            device_type = self._covered_device([*args, *kwargs.values()])
            for rule in rules:
                handler = _HANDLERS[rule][func]
                if device_type and self._is_on(rule, device_type) and _fits(handler, len(args), tuple(kwargs)):
                    folds = handler is batch_norm and is_on("folding", device_type)
                    result = handler(*args, **kwargs, folding=self._folding) if folds else handler(*args, **kwargs)
                    if result is not None:
                        return result
        elif func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            if self._covered_device([*args, *kwargs.values()]):
                with self:  # a mode is off inside the calls that it hands on
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
        elif func is Tensor.register_hook:
            restore_gradient_layout(args[0])
        elif func is torch.autograd.grad:
            for variable in args[1]:
                if isinstance(variable, Tensor):
                    restore_gradient_layout(variable)
        return func(*args, **kwargs)

    def _is_on(self, rule: str, device_type: str) -> bool:
        return rule in self._also or is_on(rule, device_type)

    def _covered_device(self, arguments: list[Any]) -> str | None:
        """The type of the call's device, or None for a call that no rule may take."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_covered = (
            torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
            and any(tensor.requires_grad for tensor in tensors)
            and all(_is_plain(tensor) for tensor in tensors)
            and {tensor.dtype for tensor in tensors} - {torch.bool, torch.int64} in ({torch.float32}, {torch.float64})
            and len({tensor.device for tensor in tensors}) == 1
            and not _is_autocast(tensors[0].device.type)
            and not in_func_transform()
            and not in_forward_mode()
            # The mode may stay on in a backward pass that the model starts, where the calls are the rules' own.
            and running_node() is self._outer_node
            # A checkpoint runs its layers again outside this mode, and both runs must save the same tensors.
            and saved_tensor_hooks() == self._outer_hooks
        )
        return tensors[0].device.type if is_covered else None


def _is_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dim() > 0
        and tensor.numel() > 0
    )


@cache
def _fits(handler: Handler, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
