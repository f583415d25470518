"""Where a model's tensors go, and in which precision."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype | None = None  # None keeps each tensor's own

    def place(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if self.dtype is not None and dtype.is_floating_point:
            dtype = self.dtype
        elif self.dtype is not None and dtype.is_complex:
            dtype = torch.complex128 if self.dtype is torch.float64 else torch.complex64
        return tensor if dtype is tensor.dtype and tensor.device == self.device else tensor.to(self.device, dtype)

    def device_name(self, attribute: str) -> str:
        """The value for a string attribute such as `device` or `device_type`."""
        return self.device.type if "type" in attribute.lower() else str(self.device)
