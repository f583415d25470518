"""Torch's fused weight norm treats the norm as a constant when differentiated twice, and is then silently wrong."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._graphs import nodes_behind
from gradserve_curvature._torch_internals import WeightNormParametrization, forward_pre_hooks


def unfuse_weight_norm(undo: ExitStack, module: nn.Module) -> None:
    """Until `undo` closes, compute both of torch's kinds of weight norm from plain operations."""
    if isinstance(module, WeightNormParametrization):
        _override(undo, module, "forward", partial(_weight, dim=module.dim))
    for hook in forward_pre_hooks(module).values():
        if isinstance(hook, WeightNorm):
            _override(undo, hook, "compute_weight", partial(_hooked_weight, hook))


def refuse_fused_weight_norm(loss: Tensor) -> None:
    if any(type(node).__name__.startswith("WeightNormInterfaceBackward") for node in nodes_behind([loss])):
        raise NotDifferentiableError(
            "The model calls torch._weight_norm, whose second derivative is wrong in torch.",
            "Use torch.nn.utils.parametrizations.weight_norm, or write g * v / norm(v) with plain operations.",
            operation="_weight_norm",
        )


def _weight(weight_g: Tensor, weight_v: Tensor, dim: int) -> Tensor:
    return weight_v * (weight_g / torch.norm_except_dim(weight_v, 2, dim))


def _hooked_weight(hook: WeightNorm, module: nn.Module) -> Tensor:
    return _weight(getattr(module, f"{hook.name}_g"), getattr(module, f"{hook.name}_v"), hook.dim)


def _override(undo: ExitStack, owner: object, method: str, replacement: Any) -> None:
    if method not in vars(owner):
        vars(owner)[method] = replacement
        undo.callback(vars(owner).pop, method)
