"""A job's tables, cut into batches. They all have the inputs of the first, in its order."""

from enum import Enum, auto
from typing import TYPE_CHECKING

from torch import Tensor

from gradserve_common.batches.reading import Use
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import TABLE_BATCH_SIZE, BatchFile
from gradserve_common.protocol.text import listed
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.reading import opened

if TYPE_CHECKING:
    from gradserve_worker.sandbox.loading.tables.reading import Table

_NEED_A_TARGET = ("cross_entropy", "nll", "mse", "l1", "bce_with_logits", "vjp")


class TargetForm(Enum):
    """Of a target that is one column."""

    LABELS = auto()  # (samples,), of integers if all are whole
    FLAT = auto()  # (samples,), of floats
    COLUMN = auto()  # (samples, 1)


class Tables:
    """It keeps the last that it read, since an iterative job passes over it many times."""

    def __init__(self) -> None:
        self.names: list[str] | None = None
        self._last: tuple[BatchFile, bool, Table] | None = None

    def batches(self, job: Job[Request], file: BatchFile, use: Use, form: TargetForm) -> list[Tree]:
        first = next((entry for entry in job.request.data if entry.is_table), file)
        if self.names is None and first != file:
            self._read(job, first, reads_target=False, is_first=True)
        table = self._read(job, file, reads_target=use is not Use.INPUT, is_first=first == file)
        size = file.batch_size or TABLE_BATCH_SIZE
        if table.target is None:
            if use is Use.TARGET and getattr(job.request, "loss", None) in _NEED_A_TARGET:
                hint = f"Give as its target the column to predict, one of {listed(table.names)}."
                raise JobFailure("invalid_data", "The loss needs a target, and the table was given none.", hint)
            return list(table.input.split(size))
        target = _in_form(table.target, form) if isinstance(file.target, str) else table.target
        return list(zip(table.input.split(size), target.split(size), strict=True))

    def _read(self, job: Job[Request], file: BatchFile, *, reads_target: bool, is_first: bool) -> "Table":
        # pyarrow takes a while to import, and most jobs have no table.
        from gradserve_worker.sandbox.loading.tables.cells import TableFault
        from gradserve_worker.sandbox.loading.tables.reading import read_table

        if self._last is not None and self._last[:2] == (file, reads_target):
            return self._last[2]
        self._last, like = None, None if is_first else self.names
        with opened(job, file, what="the table", code="invalid_data") as stream:
            try:
                table = read_table(stream, file, job.host.scratch, reads_target=reads_target, like=like)
            except TableFault as fault:
                subject = f"The table {file.name}" if file.name else "The table"
                raise JobFailure("invalid_data", f"{subject}: {fault.problem}.", fault.hint, **fault.details) from None
        self.names, self._last = table.names if is_first else self.names, (file, reads_target, table)
        return table


def _in_form(column: Tensor, form: TargetForm) -> Tensor:
    if form is TargetForm.COLUMN:
        return column
    are_labels = form is TargetForm.LABELS and bool((column == column.round()).all() and column.abs().max() < 2**53)
    return column[:, 0].long() if are_labels else column[:, 0]
