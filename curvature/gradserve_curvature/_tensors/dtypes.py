"""Which of two dtypes rounds more."""

import torch

# Casts to float8 are left alone: they quantise, and so are part of what the model computes.
REAL_PARTS = {real: real for real in (torch.bfloat16, torch.float16, torch.float32, torch.float64)} | {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class TooCoarse(Exception):
    """Tells `in_enough_precision` to start again."""

    def __init__(self, needed: torch.dtype) -> None:
        super().__init__(needed)
        self.needed = needed


def is_narrower(dtype: torch.dtype, than: torch.dtype) -> bool:
    return dtype in REAL_PARTS and torch.finfo(REAL_PARTS[dtype]).eps > torch.finfo(than).eps


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
