"""Files mapped into memory, so that their tensors are never read into a copy.

Python's `mmap` keeps a descriptor for each mapping before 3.13, and a job may hold many hundreds of shards.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

COPY_STEP_BYTES = 8 * 2**20
_MAPPED_AT_ONCE_BYTES = 2 * 2**20  # the kernel may map this much around a page that is touched

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_LIBC.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_read_only: dict[int, int] = {}  # where each such mapping starts, and where it ends


def map_file(stream: BinaryIO, *, read_only: bool) -> memoryview:
    """The file's bytes, which outlive the stream. A change to them does not reach the file.

    A read-only mapping does not count against RLIMIT_DATA, but writing to it kills the process.
    """
    size = os.fstat(stream.fileno()).st_size
    protection = mmap.PROT_READ if read_only else mmap.PROT_READ | mmap.PROT_WRITE
    address = _LIBC.mmap(None, size, protection, mmap.MAP_PRIVATE, stream.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if read_only:
        _read_only[address] = address + size
    # ctypes builds a class for each length, so lengths are rounded up to a few. Only `size` bytes are shown.
    memory = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(address)
    weakref.finalize(memory, _unmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size]


def holds_read_only_files() -> bool:
    return bool(_read_only)


def release(tensor: Tensor) -> None:
    """Drop the resident pages of a tensor in a read-only mapping. They come back from the file if it is read again."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided:
        return
    first = tensor.data_ptr()
    for start, end in list(_read_only.items()):
        if start <= first < end:
            span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            low = max(start, first - first % mmap.PAGESIZE - _MAPPED_AT_ONCE_BYTES)
            high = min(end, first + (span + 1) * tensor.itemsize + _MAPPED_AT_ONCE_BYTES)
            _LIBC.madvise(low, high - low, mmap.MADV_DONTNEED)


def in_steps(tensor: Tensor, like: Tensor) -> Sequence[Tensor]:
    """Slices of `tensor` that each match a few MiB of `like`, which has its shape."""
    if like.layout is not torch.strided or like.nbytes <= COPY_STEP_BYTES:
        return [tensor]
    return torch.split(tensor, max(1, len(like) * COPY_STEP_BYTES // like.nbytes))


def released_in_steps(tensor: Tensor) -> Iterator[Tensor]:
    """Its elements in order, a few MiB at a time. Each step is released when the next is asked for."""
    if tensor.layout is not torch.strided or tensor.nbytes <= COPY_STEP_BYTES:
        yield tensor
        release(tensor)
        return
    for step in in_steps(tensor.detach(), tensor) if len(tensor) > 1 else [tensor.detach()[0]]:
        yield from released_in_steps(step)


def are_equal(first: Tensor, second: object) -> bool:
    """Compared in steps, each of which is then released."""
    if not isinstance(second, Tensor) or first.shape != second.shape:
        return False
    for one, other in zip(in_steps(first, first), in_steps(second, first), strict=True):
        if not torch.equal(one, other):
            return False
        release(one)
        release(other)
    return True


class ReleasingCopies(TorchFunctionMode):
    """Within it, `copy_` releases its source as it goes, so that the values are resident once."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_copy = func is Tensor.copy_ and not kwargs and len(args) == 2 and set(map(type, args)) <= {Tensor, Parameter}
        if not is_copy or args[0].shape != args[1].shape:
            return func(*args, **kwargs or {})
        target, source = args
        for into, step in zip(in_steps(target.detach(), source), in_steps(source, source), strict=True):
            into.copy_(step)
            release(step)
        return target


def _unmap(address: int, size: int) -> None:
    _read_only.pop(address, None)
    _LIBC.munmap(address, size)
