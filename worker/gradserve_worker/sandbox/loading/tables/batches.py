"""A job's tables, cut into batches. They all have the inputs of the first, in its order.

If the job is given factors or an index that were made from a table, that table counts as the first.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING

from torch import Tensor

from gradserve_common.batches.reading import Use
from gradserve_common.protocol.attribution import WithFactorsRequest
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import TABLE_BATCH_SIZE, BatchFile
from gradserve_common.protocol.text import listed
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.reading import opened
from gradserve_worker.sandbox.loading.results import read_result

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
        self._are_stored = False
        self._last: tuple[BatchFile, bool, Table] | None = None

    def columns(self, job: Job[Request], about_to_read: BatchFile | None = None) -> list[str] | None:
        """The names of the inputs, unless only the table `about_to_read` can tell them."""
        if self.names is None:
            self.names = _stored_columns(job)
            self._are_stored = self.names is not None
        if self.names is None and (first := _first_table(job)) is not None and first != about_to_read:
            self._read(job, first, reads_target=False, is_first=True)
        return self.names

    def batches(self, job: Job[Request], file: BatchFile, use: Use, form: TargetForm) -> list[Tree]:
        names = self.columns(job, file)
        is_first = not self._are_stored and (_first_table(job) or file) == file
        table = self._read(job, file, reads_target=use is not Use.INPUT, is_first=is_first)
        if self._are_stored and names and file.columns:
            _refuse_other_order(table.names, names)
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


def _first_table(job: Job[Request]) -> BatchFile | None:
    return next((file for file in job.request.data if file.is_table), None)


def _stored_columns(job: Job[Request]) -> list[str] | None:
    request = job.request
    if not isinstance(request, WithFactorsRequest) or (stored := request.result_as_data or request.factors) is None:
        return None
    result = read_result(job, stored, "factors", ["factors", "index"])
    columns: list[str] | None = result.tensors[result.kind].get("columns")
    return columns


def _refuse_other_order(given: list[str], stored: list[str]) -> None:
    from gradserve_worker.sandbox.loading.tables.cells import folded

    own, other = ([*map(folded, names)] for names in (given, stored))
    if own != other and sorted(own) == sorted(other):
        raise JobFailure(
            "invalid_data",
            f"A table's columns are given as {listed(given)}, but the index or the factors were made from "
            f"{listed(stored)}, in that order.",
            "Leave columns out, and they are matched by name.",
        )


def _in_form(column: Tensor, form: TargetForm) -> Tensor:
    if form is TargetForm.COLUMN:
        return column
    are_labels = form is TargetForm.LABELS and bool((column == column.round()).all() and column.abs().max() < 2**53)
    return column[:, 0].long() if are_labels else column[:, 0]
