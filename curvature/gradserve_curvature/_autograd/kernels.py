"""Torch's settings for exact derivatives, which hold for one pass over the data."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradserve_curvature._exact import use_exact_derivatives
from gradserve_curvature._tensors.tf32 import use_full_precision

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


def use_exact_kernels(undo: ExitStack, modules: Iterable[nn.Module], device: torch.device | None, order: int) -> None:
    """Change the settings now, and leave it to `undo` to change them back."""
    backends: Any = torch.backends
    on_cpu = device is None or device.type == "cpu"
    use_full_precision(undo, on_cpu=on_cpu)
    if modules := list(modules):  # with none, only graphs that are already mended run
        use_exact_derivatives(undo, modules)
    for module in modules:
        if isinstance(module, nn.RNNBase) and not on_cpu:
            _bypass_cudnn(undo, module)
        if isinstance(module, _EMBEDDINGS) and module.sparse:
            _set(undo, module, "sparse", False)  # the same gradient, dense, and differentiable again
    if backends.mha.get_fastpath_enabled():  # it zeroes padded positions, and only where no gradient is wanted
        backends.mha.set_fastpath_enabled(False)
        undo.callback(backends.mha.set_fastpath_enabled, True)
    if order > 1:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused kernels have no second derivative


def _bypass_cudnn(undo: ExitStack, rnn: nn.Module) -> None:
    """cuDNN's RNNs have no second derivative, and in eval mode no first. Other layers go on using cuDNN."""
    enabled = torch.backends.cudnn.enabled
    undo.enter_context(rnn.register_forward_pre_hook(lambda *_: _enable_cudnn(False)))
    undo.enter_context(rnn.register_forward_hook(lambda *_: _enable_cudnn(enabled), always_call=True))
    undo.callback(_enable_cudnn, enabled)  # no hook runs after a KeyboardInterrupt


def _enable_cudnn(enabled: bool) -> None:
    torch.backends.cudnn.enabled = enabled


def _set(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
