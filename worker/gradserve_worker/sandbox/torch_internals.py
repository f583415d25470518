"""All that the sandbox uses of torch's private names, beyond the wire's. `torch_trials` tries each."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.distributions import dirichlet
from torch.nn.utils import parametrizations
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
SpectralNormParametrization = parametrizations._SpectralNorm
# Their gradients are right on average over the draws, and not for one seed.
IMPLICIT_SAMPLERS = torch._standard_gamma, dirichlet._Dirichlet
REBUILDERS = {name for name in vars(torch._utils) if name.startswith("_rebuild_")}  # what a pickled tensor calls
ENGINE_ENTRY = "_engine_run_backward"  # the function through which every backward pass starts

child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
backward_hook_tables: Callable[[nn.Module], tuple[Any, ...]] = attrgetter("_backward_hooks", "_backward_pre_hooks")
accumulation_hook_table: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
schema_of: Callable[[Any], Any] = attrgetter("_schema")
can_take_data_of = torch._has_compatible_shallow_copy_type

number_of: Callable[[Any], int] = methodcaller("_sequence_nr")  # on the count of the thread that made the node
nodes_recorded = torch._C._autograd._get_sequence_nr  # by this thread
running_pass = torch._C._current_graph_task_id  # the number of the backward pass that is running, or -1
running_node = torch._C._current_autograd_node

_SWITCHES = (
    torch._C._is_any_autocast_enabled,
    torch._C._is_fwd_grad_enabled,
    torch._C._is_multithreading_enabled,
    torch._C._len_torch_function_stack,  # the default device is one of these modes
    torch._C._len_torch_dispatch_stack,
    torch._C._get_mkldnn_enabled,
    torch._C._get_mkldnn_deterministic,
    torch._C._get_cudnn_enabled,
    torch._C._get_cudnn_benchmark,
    torch._C._get_cudnn_deterministic,
    torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)
# Not `allow_tf32`, which can raise once `fp32_precision` is set.
_PRECISIONS = [("generic", "all")] + [
    (backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")
]
_GLOBAL_HOOKS = [
    hooks for name, hooks in vars(nn.modules.module).items() if name.startswith("_global_") and hooks is not None
]


def in_custom_forward() -> bool:
    """An `autograd.Function` turns both modes of differentiation off for its forward, and `no_grad` only one."""
    return not torch._C._is_fwd_grad_enabled()


def hidden_settings() -> list[object]:
    """The process's settings that have no public getter, or only a slow one."""
    return [
        *(read() for read in _SWITCHES),
        *(torch._C._get_fp32_precision_getter(*which) for which in _PRECISIONS),
        *(len(hooks) for hooks in _GLOBAL_HOOKS),
        nn.modules.module._global_is_full_backward_hook,
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    ]


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made it, or None."""
    return getattr(node, "_forward_cls", None)


def weight_loaders(module: nn.Module) -> list[object]:
    """The code that `load_state_dict` runs for this module."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    cls = type(module)
    return [cls.load_state_dict, cls._load_from_state_dict, cls.set_extra_state, *hooks]


def archive_reader(stream: BinaryIO) -> Any:
    return torch._C.PyTorchFileReader(stream)


def load_from_memory(reader: Any, whole: torch.UntypedStorage, pickle_module: object) -> Any:
    """As `torch.load(mmap=True)`, which takes only a path."""
    load: Callable[..., Any] = torch.serialization._load
    return load(reader, "cpu", pickle_module, overall_storage=whole, encoding="utf-8")


def wrap_engine(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    wrapped = wrap(getattr(torch.autograd.graph, ENGINE_ENTRY))
    for module in (torch.autograd, torch.autograd.graph):
        setattr(module, ENGINE_ENTRY, wrapped)


def make_apply_replaceable() -> None:
    """From torch 2.14 `Function.apply` is native, and looks no further down. Call this before anything binds it."""
    top: Any = torch.autograd.Function
    if isinstance(vars(top)["apply"], classmethod):
        return

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if "apply" not in vars(_SingleLevelFunction) or torch._C._are_functorch_transforms_active():
            return original_apply(function)(*args, **kwargs)
        if function.setup_context is not top.setup_context:
            bound = inspect.signature(function.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return super(top, function).apply(*args, **kwargs)

    top.apply = classmethod(apply)


@contextmanager
def replacing_apply(replacement: Callable[..., Any]) -> Iterator[None]:
    """Every `autograd.Function` goes through it, below `Function.apply`, which users often bind on import."""
    make_apply_replaceable()
    base: Any = _SingleLevelFunction
    base.apply = classmethod(replacement)
    try:
        yield
    finally:
        del base.apply


def original_apply(function: Any) -> Callable[..., Any]:
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def call_past_modes(function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of one of `torch.nn.functional`'s unary functions, so that a mode sees the calls within it."""
    if hasattr(torch.overrides, "redispatch_function"):  # from torch 2.13
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    scope = function.__globals__ | {"has_torch_function_unary": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)(*args, **kwargs)


def pass_local(key: str) -> Any:
    """Unlike a `threading.local`, this follows a backward pass to whichever thread runs it. None until it is set."""
    return torch._C._get_obj_in_tls(key) if torch._C._is_key_in_tls(key) else None


def set_pass_local(key: str, value: object) -> None:
    if _stashing_steals_a_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(key, value)


@cache
def _stashing_steals_a_reference() -> bool:
    """Older torches release a reference that they never took, which ends in a segfault."""
    witness = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(witness))
    before = sys.getrefcount(witness)
    torch._C._stash_obj_in_tls("gradserve_witness", witness)
    return sys.getrefcount(witness) == before
