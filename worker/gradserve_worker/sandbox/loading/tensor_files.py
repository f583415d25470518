"""Files of tensors, told apart by their content and never by their name."""

import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import File, Tensors
from gradserve_common.protocol.tensorfile import looks_like_safetensors
from gradserve_common.wire import tensors
from gradserve_common.wire.trees import Tree, nest
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.inline_tensors import read_inline
from gradserve_worker.sandbox.loading.torch_files import from_array, is_old_torch_file, read_torch_file
from gradserve_worker.sandbox.starvation import is_starved

SAVE_IT_AGAIN = "Save the tensors with safetensors, numpy.savez or torch.save, and send that file."
FETCH_IT_AGAIN = "Download or save the file again, and check its size."

# How files begin that people send by mistake, in lower case: what each is, and what to do.
MISTAKES = {
    (b"version https://git-lfs",): ("a Git LFS pointer, not the file itself", "Run `git lfs pull` and send it again."),
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "an HTML or XML page, probably saved in place of a download",
        "Download the file itself; the link may need a login or a confirmation.",
    ),
    (b"\x1f\x8b", b"bzh", b"\xfd7zxz"): ("a compressed archive", "Unpack it, and send the file inside."),
    (b"\x89hdf",): ("an HDF5 file", SAVE_IT_AGAIN),
    (b"gguf",): ("a GGUF file", SAVE_IT_AGAIN),
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): ("a plain pickle, not written by torch.save", SAVE_IT_AGAIN),
    (b"{", b"["): ("JSON text", f'Put JSON arrays in the request, as {{"inline": ...}}. Or: {SAVE_IT_AGAIN}'),
}


class _WrongFormat(Exception):
    """The file is something else. The arguments say what it is, and what to do."""


def read_tensors(job: Job[Any], file: File | Tensors, *, what: str, code: str) -> Tree:
    """The tree in a file, on the CPU. A failure has this `code`, and calls the file `what`, such as "batch 3"."""
    subject = what[:1].upper() + what[1:] + (f" ({file.name})" if file.name else "")
    if isinstance(file, Tensors) and file.inline is not None:
        try:
            return read_inline(file.inline)
        except ValueError as error:
            hint = "Write each tensor as nested arrays of numbers, with rows of equal length."
            raise JobFailure(code, f"{subject} cannot be read: {error}.", hint, file=what) from None
    with job.host.open(file) as stream:
        try:
            return _read(stream)
        except _WrongFormat as wrong:
            found, hint = wrong.args
            raise JobFailure(code, f"{subject} is {found}.", hint, file=what) from None
        except Exception as error:  # the parsers of damaged files raise nearly every kind
            if is_starved(error):
                raise
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            message = f"{subject} is damaged or cut off, and cannot be read: {reason}."
            raise JobFailure(code, message, FETCH_IT_AGAIN, file=what) from error


def _read(stream: BinaryIO) -> Tree:
    start = stream.read(256)
    stream.seek(0)
    if not start:
        raise _WrongFormat("empty (0 bytes)", FETCH_IT_AGAIN)
    if looks_like_safetensors(start):
        return tensors.read(stream)
    if start.startswith(b"PK"):
        return _read_zip(stream)
    if start.startswith(b"\x93NUMPY"):
        return _tensor("the array", np.load(stream, allow_pickle=False))
    if is_old_torch_file(start):
        return read_torch_file(stream)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for beginnings, mistake in MISTAKES.items():
        if text.startswith(beginnings):
            raise _WrongFormat(*mistake)
    raise _WrongFormat(f"not a safetensors, .npz or torch.save file: it begins with {start[:16]!r}", SAVE_IT_AGAIN)


def _read_zip(stream: BinaryIO) -> Tree:
    try:
        with zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise _WrongFormat("cut off: it begins as a torch.save or .npz file, but has no end", FETCH_IT_AGAIN) from None
    stream.seek(0)
    inside = {name.partition("/")[2] for name in names}
    send_the_source = "Send the model's source with its state_dict, or give the nn.Module itself to the SDK."
    if "constants.pkl" in inside:
        raise _WrongFormat("a TorchScript archive, which gradserve does not run", send_the_source)
    if {"archive_format", "serialized_exported_program.json"} & {*inside, *names}:
        raise _WrongFormat("a torch.export (.pt2) archive, which gradserve does not run", send_the_source)
    if "data.pkl" in inside:
        return read_torch_file(stream)
    if all(name.endswith(".npy") for name in names):
        with np.load(stream, allow_pickle=False) as arrays:
            return nest({name: _array_in(arrays, name) for name in arrays})
    raise _WrongFormat(f"a zip archive of other files ({', '.join(names[:3])})", "Unpack it, and send the file inside.")


def _array_in(arrays: Mapping[str, np.ndarray], name: str) -> Tree:
    try:
        return _tensor(repr(name), arrays[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        hint = "Save arrays of numbers. Pad rows of different lengths, or put them in different batches."
        raise _WrongFormat(f"an .npz file whose {name!r} is an array of pickled Python objects", hint) from None


def _tensor(name: str, array: np.ndarray) -> Tree:
    converted = from_array(array)
    if isinstance(converted, np.ndarray):
        raise _WrongFormat(f"a NumPy file in which {name} has dtype {array.dtype}", "Save arrays of plain numbers.")
    return converted
