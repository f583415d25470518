"""The precision in which the cell runs."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def autocast_eps(device: torch.device) -> float:
    """The rounding that autocast brings in, or 0 where it is off."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.finfo(torch.get_autocast_dtype(device.type)).eps
    return 0.0


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_eps(device) else nullcontext()


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if is_half(tensor) else tensor
