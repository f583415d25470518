"""All that the layers use of torch's private names. A worker tries each as it starts."""

from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
DispatchMode = _python_dispatch.TorchDispatchMode
AnyBatchNorm = nn.modules.batchnorm._BatchNorm

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
backward_hook_tables: Callable[[nn.Module], tuple[Any, ...]] = attrgetter("_backward_hooks", "_backward_pre_hooks")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
in_func_transform = torch._C._are_functorch_transforms_active
outside_func_transforms = pyfunctorch.temporarily_clear_interpreter_stack

node_class_of: Callable[[Any], type] = attrgetter("_backward_cls")
incoming_gradients: Callable[[Any], tuple[Any, ...]] = attrgetter("_input_metadata")  # their shapes and dtypes
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")  # on the count of the thread that made the node
nodes_recorded = torch._C._autograd._get_sequence_nr  # by this thread
running_pass = torch._C._current_graph_task_id  # the number of the backward pass that is running, or -1


assert_in_graph = torch._assert_async  # a check of a tensor's value that torch.export keeps


def is_one_of_many(gradient: Tensor) -> bool:
    """Whether `vmap`, or `is_grads_batched`, has made it stand for several cotangents."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(gradient) or torch._C._functorch.is_batchedtensor(gradient))


def pass_accumulates() -> bool:
    """In a running node: whether its pass, and each around that, is a `backward()` with no `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def swap_parametrization_cache(new: tuple[int, dict[Any, Any]] | None = None) -> tuple[int, dict[Any, Any]]:
    """How many `parametrize.cached()` blocks are open, and what they hold. `new` then takes the place of both."""
    old = parametrize._cache_enabled, parametrize._cache
    if new is not None:
        parametrize._cache_enabled, parametrize._cache = new
    return old


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def group_named(name: Any) -> Any:
    """The process group that a functional collective means."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(name)


def after_running_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hook_present_value(tensor: Tensor, hook: Callable[[Tensor | None], Tensor | None]) -> None:
    """`register_hook` would join the hooks that the tensor got before its last in-place change."""
    node: Any = tensor.grad_fn
    theirs, tensor._backward_hooks = tensor._backward_hooks, OrderedDict({0: hook})
    node._register_hook_dict(tensor)
    tensor._backward_hooks = theirs
