"""Files of tensors, told apart by their content and never by their name."""

import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import File, Tensors
from gradserve_common.protocol.tensorfile import looks_like_safetensors
from gradserve_common.wire import tensors
from gradserve_common.wire.trees import Tree, nest
from gradserve_curvature import is_out_of_memory
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.inline import read_inline
from gradserve_worker.sandbox.loading.files.mapped import map_file
from gradserve_worker.sandbox.loading.files.pickles import (
    from_array,
    is_old_torch_file,
    is_pickle,
    is_torch_zip,
    read_pickle,
    read_torch_file,
)
from gradserve_worker.sandbox.loading.files.sniffing import (
    FETCH_IT_AGAIN,
    WrongFormat,
    exported_model,
    other_file,
    start_of,
    zip_members,
)
from gradserve_worker.sandbox.loading.files.stored import tensors_in_result
from gradserve_worker.sandbox.loading.files.unaligned import realigned
from gradserve_worker.sandbox.loading.files.wrapped import is_wrapped, unwrap

MAX_WRAPPINGS = 3


def read_tensors(job: Job[Any], file: File | Tensors, *, what: str, code: str) -> Tree:
    """The tree in a file, on the CPU. A failure has this `code`, and calls the file `what`, such as "batch 3"."""
    if isinstance(file, Tensors) and file.inline is not None:
        try:
            return read_inline(file.inline)
        except ValueError as error:
            hint = "Write each tensor as nested arrays of numbers, with rows of equal length."
            raise JobFailure(code, f"{_subject(file, what)} cannot be read: {error}.", hint, file=what) from None
    if isinstance(file, Tensors) and file.job is not None:
        return tensors_in_result(job, file, what)
    with opened(job, file, what=what, code=code) as stream:
        return parse(stream, job.host.scratch)


@contextmanager
def opened(job: Job[Any], file: File, *, what: str, code: str) -> Iterator[BinaryIO]:
    """The open file. Whatever goes wrong while it is parsed becomes a failure that names it."""
    with job.host.open(file) as stream:
        try:
            yield stream
        except WrongFormat as wrong:
            raise JobFailure(code, f"{_subject(file, what)} is {wrong.found}.", wrong.hint, file=what) from None
        except Exception as error:  # the parsers of damaged files raise nearly every kind
            if isinstance(error, JobFailure) or is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            message = f"{_subject(file, what)} is damaged or cut off, and cannot be read: {reason}."
            raise JobFailure(code, message, FETCH_IT_AGAIN, file=what) from error


def parse(stream: BinaryIO, scratch: Path, *, read_only: bool = False, as_batch: bool = False) -> Tree:
    """The tree in an open file. With `read_only`, the caller promises never to write to its tensors.

    Only in a batch does a tensor keep its `requires_grad`.
    """
    tree = _parse(stream, scratch, read_only, wrappings=0)
    return tree if as_batch else _detached(tree)


def _detached(node: Tree) -> Tree:
    if isinstance(node, dict):  # in place, to keep a state_dict's `_metadata`
        node.update({key: _detached(item) for key, item in node.items()})
    elif type(node) in (list, tuple):
        return type(node)(map(_detached, node))
    return node.detach() if isinstance(node, Tensor) and node.requires_grad else node


def _parse(stream: BinaryIO, scratch: Path, read_only: bool, wrappings: int) -> Tree:
    start = start_of(stream)
    is_large = os.fstat(stream.fileno()).st_size >= tensors.MAP_FROM_BYTES
    mapped = partial(map_file, stream, read_only=read_only) if is_large else None
    if looks_like_safetensors(start):
        if not read_only and (aligned := realigned(stream)):
            return tensors.decode(aligned)
        return tensors.decode(cast(bytearray, mapped())) if mapped else tensors.read(stream)
    if refusal := exported_model(stream):
        raise refusal
    if start.startswith(b"\x93NUMPY"):
        return _array("an .npy file whose content", lambda: np.load(stream, allow_pickle=False))
    if is_pickle(start):
        return read_torch_file(stream) if is_old_torch_file(start) else read_pickle(stream)
    if start.startswith(b"PK"):
        if (members := zip_members(stream)) is None:
            raise WrongFormat("cut off: it begins as a torch.save or .npz file, but has no end", FETCH_IT_AGAIN)
        if is_torch_zip(members):
            is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            return read_torch_file(stream, mapped if is_stored else None)
        if members and all(member.filename.endswith(".npy") for member in members):
            with np.load(stream, allow_pickle=False) as arrays:
                return nest(
                    {name: _array(f"an .npz file whose {name!r}", partial(arrays.get, name)) for name in arrays}
                )
    if is_wrapped(start) and wrappings < MAX_WRAPPINGS:
        with tempfile.TemporaryFile(dir=scratch) as inner:
            unwrap(stream, inner)
            return _parse(inner, scratch, read_only, wrappings + 1)
    raise other_file(start)


def _subject(file: File, what: str) -> str:
    return what[:1].upper() + what[1:] + (f" ({file.name})" if file.name else "")


def _array(subject: str, load: Callable[[], Any]) -> Tree:
    try:
        array = load()
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        hint = (
            "Save arrays of numbers, and a dict of them as numpy.savez(file, **arrays). "
            "Pad rows of different lengths, or put them in different batches."
        )
        raise WrongFormat(f"{subject} is an array of pickled Python objects", hint) from None
    converted = from_array(array)
    if isinstance(converted, np.ndarray):
        raise WrongFormat(f"{subject} has dtype {array.dtype}", "Save arrays of plain numbers.")
    return converted
