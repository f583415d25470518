"""Running out of memory, in all of its disguises. Torch and its libraries often say so in words only."""

import errno
import re
from contextlib import suppress
from typing import Literal

import torch

_CUDA_MEMORY_ALLOCATION = 2
_ON_HOST = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|could not create a primitive$|can't start new thread"
    r"|std::bad_alloc|Cannot allocate memory|failed to map segment from shared object|cannot map zero-fill pages"
    r"|Unable to allocate [\d.]+ \w+ for an array|DFTI ERROR: Not enough memory|HOST_ALLOCATION_FAILED",
    re.MULTILINE,
)
_ON_DEVICE = re.compile(
    r"\bCU[A-Z_]+_ALLOC(ATION)?_FAILED|CUDA (driver error: |error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|MPS backend out of memory"
    # On MIG, torch fails as it asks who holds the memory, for its own message.
    r"|NVML_SUCCESS == .* INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)


def is_out_of_memory(error: BaseException, on: Literal["host", "device"] | None = None) -> bool:
    """Whether an error says that memory ran out.

    Args:
        error: As Python, torch, NumPy or one of CUDA's libraries raised it.
        on: Count only the memory of the "host", or only that of the "device".

    Examples:
        >>> is_out_of_memory(MemoryError()), is_out_of_memory(MemoryError(), on="device")
        (True, False)
    """
    text = ""
    with suppress(BaseException):  # the __str__ of a user's error may raise anything
        text = str(error)
    is_refused = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    if is_refused or _ON_HOST.search(text):
        return on != "device"
    number = getattr(error, "error_code", None) if isinstance(error, torch.AcceleratorError) else None
    if isinstance(error, torch.OutOfMemoryError) or number == _CUDA_MEMORY_ALLOCATION or _ON_DEVICE.search(text):
        return on != "host"
    return False


def is_machines_fault(error: BaseException) -> bool:
    """Such an error says nothing of the model or the data, and so is passed on as it is."""
    return isinstance(error, torch.AcceleratorError) or is_out_of_memory(error)
