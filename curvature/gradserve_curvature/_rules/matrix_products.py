"""Torch multiplies float32 matrices by MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch has
for convolutions, is twice as fast there."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradserve_curvature._torch_internals import onednn_linear

LEAST_MULTIPLICATIONS = 2**22  # below this, setting up oneDNN's kernel takes longer than it saves


def times(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where b is one matrix, or a and b are like stacks of them."""
    if not _goes_to_onednn(a, b):
        return a @ b
    if b.dim() == 2:
        return onednn_linear(a, b.T)
    return torch.stack([onednn_linear(left, right.T) for left, right in zip(a, b, strict=True)])


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`"""
    if not _goes_to_onednn(x, weight.T):
        return F.linear(x, weight, bias)
    y = onednn_linear(x, weight)
    return y if bias is None else y.add_(bias)


def add_product(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """y += a @ b, for matrices or stacks of them."""
    if _goes_to_onednn(a, b):
        return y.add_(times(a, b))
    return y.addmm_(a, b) if b.dim() == 2 else y.baddbmm_(a, b)


def _goes_to_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()  # it has no derivative
        and all(map(_is_plain_float32, (a, b)))
        and (a.numel() if b.dim() == 2 else a.shape[1:].numel()) * b.shape[-1] >= LEAST_MULTIPLICATIONS
        and (b.is_contiguous() or b.mT.is_contiguous())  # it is a thousand times slower on other strides
        and onednn_is_faster()
    )


def _is_plain_float32(matrix: Tensor) -> bool:
    return type(matrix) in (Tensor, nn.Parameter) and matrix.is_cpu and matrix.dtype == torch.float32


@cache
def onednn_is_faster() -> bool:
    """Told from the processor and not by a race, so that the rounding is the same in every run."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        with Path("/proc/cpuinfo").open() as facts:
            is_amd = "AuthenticAMD" in facts.read(200)
        square = torch.tensor([[1, 2], [3, 4]], dtype=torch.float32, device="cpu")
        return is_amd and onednn_linear(square, square).tolist() == [[5, 11], [11, 25]]
    except (OSError, AttributeError, RuntimeError):  # not Linux, or a torch without that kernel
        return False
