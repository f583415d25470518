"""Runs a test that names no device on one."""

import sys
from traceback import walk_stack

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

FACTORIES = {
    *(torch.tensor, torch.as_tensor, torch.empty, torch.empty_permuted, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.arange, torch.linspace, torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
}
TO_NUMPY = {torch.Tensor.numpy, torch.Tensor.__array__}
MOVES = {torch.Tensor.to, torch.Tensor.copy_, torch.Tensor.data.__set__, torch._has_compatible_shallow_copy_type}
# These only pass a call on.
GO_BETWEENS = "torch.", "gradserve_curvature._rules.mode", __name__


class NewTensorsOn(TorchFunctionMode):
    """Moves each tensor that a test makes. Unlike `torch.device`, it leaves gradserve's own on the CPU, as faults.

    An oracle may also mix in tensors from the CPU, where gradserve returns some results. Nothing that gradserve
    calls may do so.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in TO_NUMPY and is_called_by_a_test():
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func not in MOVES and mixes_devices(args, kwargs) and is_outside_gradserve():
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), (args, kwargs))
        result = func(*args, **kwargs)
        if func not in FACTORIES or kwargs.get("device") is not None or not result.is_cpu or not is_called_by_a_test():
            return result
        if result.requires_grad:
            return result.detach().to(self.device).requires_grad_()
        return result.to(self.device)


def mixes_devices(args, kwargs):
    with torch._C.DisableTorchFunction():
        return len({leaf.is_cpu for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}) == 2


def callers():
    return (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))


def is_called_by_a_test():
    """Directly, or through torch, as when it builds a layer."""
    caller = next((name for name in callers() if not name.startswith(GO_BETWEENS)), None)
    return caller is not None and not caller.startswith("gradserve")


def is_outside_gradserve():
    return not any(name.startswith("gradserve") for name in callers())
