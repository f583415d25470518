"""Runs a test that names no device on one."""

import sys

import torch
from torch.overrides import TorchFunctionMode

FACTORIES = {
    *(torch.tensor, torch.as_tensor, torch.empty, torch.empty_permuted, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.arange, torch.linspace, torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
}
TO_NUMPY = {torch.Tensor.numpy, torch.Tensor.__array__}


class NewTensorsOn(TorchFunctionMode):
    """Moves each tensor that a test makes. Unlike `torch.device`, it leaves gradserve's own on the CPU, as faults."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in TO_NUMPY and is_called_by_a_test():
            return func(args[0].cpu(), *args[1:], **kwargs)
        result = func(*args, **kwargs)
        if func not in FACTORIES or kwargs.get("device") is not None or not result.is_cpu or not is_called_by_a_test():
            return result
        if result.requires_grad:
            return result.detach().to(self.device).requires_grad_()
        return result.to(self.device)


def is_called_by_a_test():
    """Directly, or through torch, as when it builds a layer."""
    frame = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(
        ("torch.", "gradserve_curvature._rules.mode")
    ):
        frame = frame.f_back
    return frame is not None and not frame.f_globals.get("__name__", "").startswith("gradserve")
