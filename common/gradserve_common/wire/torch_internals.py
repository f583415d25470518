"""All that the wire and the SDK use of torch's private names. A worker tries each as it starts."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._library import custom_ops
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
AnyDropout = nn.modules.dropout._DropoutNd
AnyRunningNorm = nn.modules.batchnorm._NormBase  # batch and instance norms
CustomOperator = custom_ops.CustomOpDef
OPERATOR_CLASSES = torch._ops.OpOverloadPacket, torch._ops.OpOverload

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
version_of: Callable[[Tensor], int] = attrgetter("_version")
hook_table: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")

wrap_as = Tensor._make_subclass  # (class, values, requires_grad), with no call of the class's own code
without_subclasses = torch._C.DisableTorchFunctionSubclass
norm_of_each = torch._foreach_norm


def in_custom_forward() -> bool:
    """The forward of an `autograd.Function` records no graph, but differs from `no_grad` in this flag."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_running_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def active_modes() -> list[object]:
    """Each `TorchFunctionMode` and `TorchDispatchMode` that is on in this thread."""
    return [*torch.overrides._get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack()]


def saved_tensor_hooks() -> tuple[object, ...] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def uncompiled(function: object) -> object | None:
    """What `torch.compile` or `torch.jit.script` was given, or None if this torch does not say."""
    return getattr(function, "_torchdynamo_orig_callable", None) or getattr(function, "_torchdynamo_inline", None)


class ProxyModule(nn.Module):
    """Has a model's own parameters, buffers and layers, and leaves moving and loading them to that model."""

    _model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tables = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"
        vars(self).update({name: vars(model)[name] for name in tables}, _model=model)

    def has_own_hooks(self) -> bool:
        return any((self._forward_hooks, self._forward_pre_hooks, self._backward_hooks, self._backward_pre_hooks))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._model._apply(*args, **kwargs)
        return self

    def _get_name(self) -> str:
        return type(self).__name__ + type(self._model).__name__
