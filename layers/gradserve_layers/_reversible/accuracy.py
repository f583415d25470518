"""How close a rebuilt tensor is to the original, and how close it has to be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)


def relative_error(rebuilt: Tensor, original: Tensor) -> float:
    """‖rebuilt − original‖ / ‖original‖; the root mean square where the original is zero; infinity for NaN."""
    if rebuilt.shape != original.shape:
        return math.inf
    if not original.numel():
        return 0.0
    wide = torch.promote_types(original.dtype, torch.float32)
    rebuilt, original = rebuilt.detach().to(wide), original.detach().to(wide)
    largest = float(original.abs().amax()) or 1.0  # dividing by it keeps the squares in range
    difference, size = (float(torch.linalg.vector_norm(tensor / largest)) for tensor in (rebuilt - original, original))
    error = difference / (size or math.sqrt(original.numel()))
    return math.inf if math.isnan(error) else error


def largest_error(rebuilt: Sequence[Tensor], originals: Sequence[Tensor]) -> float:
    """Each tensor is held to its own scale."""
    if len(rebuilt) != len(originals):
        return math.inf
    return max(map(relative_error, rebuilt, originals))


def is_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def default_tolerance(x: Tensor) -> float:
    """Above the rounding of a sound network of a hundred blocks, or in half precision of a few."""
    if x.dtype in (torch.float64, torch.complex128):
        return 1e-7
    return 5e-2 if is_autocast(x) or x.dtype in HALF else 3e-3
