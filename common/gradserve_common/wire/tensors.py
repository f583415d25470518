"""Trees of tensors as safetensors files. The tree's order and nesting are kept in the file's metadata."""

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import torch
from torch import Tensor

from gradserve_common.protocol.plots import PLOT_KEY
from gradserve_common.protocol.saved import RECORD_KEY
from gradserve_common.protocol.tensorfile import ITEM_SIZES, PACKED, Entry, TensorFileError, read_header, write_header
from gradserve_common.wire.trees import Tree, Unsendable, flatten, nest, rebuild

VERSION_KEY, LAYOUT_KEY = "gradserve.version", "gradserve.layout"
GRADIENTS_KEY = "gradserve.requires_grad"  # of a batch: whether each tensor that requires one is a leaf
# The second is for a file with complex128, which a reader of the first would take for pairs of real numbers.
VERSION, COMPLEX_VERSION = "1", "2"
MAP_FROM_BYTES = 256 * 1024  # below this, reading is faster than mapping
Cut = Callable[[Tensor], Iterable[Tensor]]  # into parts whose elements, one after another, are the tensor's


def _whole(tensor: Tensor) -> Iterable[Tensor]:
    return [tensor]


def encode(
    tree: Tree, plot: str | None = None, *, record: str | None = None, as_batch: bool = False, cut: Cut = _whole
) -> Iterator[bytes | memoryview]:
    """The file, piece by piece. A piece may share a tensor's memory, and lasts until the next is asked for."""
    tensors, layout = flatten(tree)
    described = {name: (_dtype_name(name, tensor), tensor.shape) for name, tensor in tensors.items()}
    # Widest first, so that every tensor is aligned to its own item size.
    described = dict(sorted(described.items(), key=lambda item: -ITEM_SIZES[item[1][0]]))
    version = COMPLEX_VERSION if any(dtype == "complex128" for dtype, _ in described.values()) else VERSION
    metadata = {VERSION_KEY: version, LAYOUT_KEY: json.dumps(layout, separators=(",", ":"))}
    if as_batch and (tracked := {name: tensor.is_leaf for name, tensor in tensors.items() if tensor.requires_grad}):
        metadata[GRADIENTS_KEY] = json.dumps(tracked)
    metadata |= {key: text for key, text in ((PLOT_KEY, plot), (RECORD_KEY, record)) if text is not None}
    yield write_header(described, metadata)
    for name in described:
        yield from bytes_of(name, cut(tensors[name]))


def bytes_of(name: str, parts: Iterable[Tensor]) -> Iterator[memoryview]:
    """Each lasts until the next is asked for. Only a part that is not dense and on the CPU is copied."""
    for part in parts:
        dense = _dense_on_cpu(name, part)
        if dense.nbytes:
            # Not `.numpy()`, which would forbid the caller ever to resize this tensor.
            yield memoryview((ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())).cast("B")


def write(tree: Tree, file: BinaryIO, plot: str | None = None, *, record: str | None = None, cut: Cut = _whole) -> None:
    for piece in encode(tree, plot, record=record, cut=cut):
        file.write(piece)


def decode(data: bytearray | mmap.mmap) -> Tree:
    """The tree in a file's bytes, which its tensors share."""
    return decode_with_plot(data)[0]


def decode_with_plot(data: bytearray | mmap.mmap) -> tuple[Tree, str | None]:
    """A result's tree, and its plot as the job wrote it."""
    header = read_header(memoryview(data))
    tensors = {name: _view(data, entry) for name, entry in header.entries.items()}
    version = header.metadata.get(VERSION_KEY, VERSION)
    if version not in (VERSION, COMPLEX_VERSION):
        raise TensorFileError(f"its layout has version {version}, from a newer gradserve")
    try:
        for name, is_leaf in json.loads(header.metadata.get(GRADIENTS_KEY, "{}")).items():
            tensors[name] = (
                tensors[name].requires_grad_() if is_leaf else tensors[name].requires_grad_().view_as(tensors[name])
            )
        layout = header.metadata.get(LAYOUT_KEY)
        tree = nest(tensors) if layout is None else rebuild(tensors, json.loads(layout))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise TensorFileError(f"its names do not form a tree ({error})") from None
    return tree, header.metadata.get(PLOT_KEY)


def read(file: BinaryIO) -> Tree:
    """The tree in an open file. Its tensors may be changed: the file stays as it is."""
    size = os.fstat(file.fileno()).st_size
    if size < MAP_FROM_BYTES:
        return decode(bytearray(os.pread(file.fileno(), size, 0)))
    return decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _dtype_name(name: str, tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES or tensor.is_meta or tensor.is_nested:
        kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else dtype
        raise Unsendable(f"{name} is a {kind} tensor, which cannot be sent. Make it an ordinary dense tensor.")
    if dtype == PACKED and not tensor.ndim:
        raise Unsendable(f"{name} is a {dtype} scalar, which cannot be sent. Give it an axis.")
    return dtype


def _dense_on_cpu(name: str, tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if (
        tensor.nbytes
        and (tensor.is_cpu or tensor.is_cuda)
        and _bytes_reached(tensor) > tensor.untyped_storage().nbytes()
    ):
        raise Unsendable(f"{name} has had its storage freed. Send it while it holds its values.")
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if tensor.nbytes and not tensor.data_ptr():
        raise Unsendable(f"{name} only wraps other tensors. Make it an ordinary dense tensor.")
    return tensor


def _bytes_reached(tensor: Tensor) -> int:
    """How far into its storage a tensor reads. Reading past the end would crash the caller's program."""
    if tensor.is_contiguous():
        return int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


def _view(data: bytearray | mmap.mmap, entry: Entry) -> Tensor:
    dtype: torch.dtype = getattr(torch, entry.dtype)
    if entry.start == entry.end:
        return torch.empty(entry.shape, dtype=dtype)
    if entry.start % dtype.itemsize:
        return torch.frombuffer(bytearray(data[entry.start : entry.end]), dtype=dtype).view(entry.shape).detach()
    count = (entry.end - entry.start) // dtype.itemsize
    return torch.frombuffer(data, dtype=dtype, count=count, offset=entry.start).view(entry.shape).detach()
