"""Large tensors in the job's scratch space, so that a result can outgrow the job's memory."""

import errno
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.tensors import bytes_of
from gradserve_curvature import Shelf
from gradserve_worker.sandbox.loading.files.mapped import map_file, release, released_in_steps

FILE_FROM_BYTES = 64 * 1024  # a smaller tensor is not worth a file and a mapping


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        hint = "Give the workers more room in their TMPDIR, or ask for a smaller result."
        raise JobFailure("storage_full", "The disk of the job's scratch space is full.", hint) from None


class ScratchShelf(Shelf):
    """Its tensors are read-only: writing to one kills the process. A file has no name, and goes with its tensor.

    The files count as the job's memory unless its kind has `uses_shelf`, or the job gives `limits.scratch_mib`.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def rows(self) -> "_RowsInFile":
        return _RowsInFile(self._scratch)

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor.cpu() if tensor.nbytes < FILE_FROM_BYTES else super().keep(tensor)

    def release(self, tensor: Tensor) -> None:
        """Also for a tensor from `read_result`."""
        release(tensor)


class _RowsInFile:
    def __init__(self, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        self._row: tuple[torch.Size, torch.dtype] | None = None

    def append(self, rows: Tensor, /) -> None:
        row = rows.shape[1:], rows.dtype
        if self._row not in (None, row):
            raise ValueError(f"rows of {row} cannot follow rows of {self._row}")
        with disk_errors():
            for piece in bytes_of("a shelf's tensor", released_in_steps(rows)):
                self._file.write(piece)
            self._file.flush()
        self._row, self._count = row, self._count + len(rows)

    def joined(self) -> Tensor:
        if self._row is None:
            raise ValueError("no rows were appended")
        shape, dtype = self._row
        if not self._file.tell():  # nothing can be mapped
            return torch.empty(self._count, *shape, dtype=dtype)
        return torch.frombuffer(map_file(self._file, read_only=True), dtype=dtype).view(self._count, *shape).detach()
