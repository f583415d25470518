"""Whether a tensor's values can be read: not while a graph is recorded for later, and not under `vmap`."""

import sys

import torch
from torch import Tensor

from gradserve_layers._torch_internals import in_func_transform


def running_tracer(*arguments: object) -> str | None:
    """The name of what is recording a graph. torch.compile is none, since it leaves to Python what it cannot record."""
    if torch.compiler.is_exporting():
        return "torch.export"
    if torch.compiler.is_compiling():
        return None
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "torch.jit.trace"
    if any(isinstance(argument, torch.fx.Proxy) for argument in arguments):
        return "torch.fx"
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return "make_fx" if make_fx is not None and make_fx.get_proxy_mode() is not None else None


def is_mapped(tensor: Tensor) -> bool:
    """Whether it stands for each of a batch, under `vmap`."""
    return in_func_transform() and torch.func.debug_unwrap(tensor).ndim != tensor.ndim
