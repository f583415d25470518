"""A table's file, told by its content, as an input and a target."""

import io
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gradserve_common.protocol.errors import warn
from gradserve_common.protocol.files import BatchFile
from gradserve_common.protocol.tensorfile import looks_like_safetensors
from gradserve_common.protocol.text import listed
from gradserve_common.wire import tensors
from gradserve_worker.sandbox.loading.files.sniffing import WrongFormat, other_file, start_of
from gradserve_worker.sandbox.loading.files.wrapped import is_wrapped, unwrap
from gradserve_worker.sandbox.loading.tables.cells import Cells, TableFault, folded
from gradserve_worker.sandbox.loading.tables.numbers import numbers_in
from gradserve_worker.sandbox.loading.tables.text import read_text

_SAVE_A_TABLE = "Save the table as CSV or Parquet. For a file of tensors, leave target and batch_size out."


@dataclass(frozen=True)
class Table:
    names: list[str]  # of the input's columns
    input: Tensor
    target: Tensor | None  # with a column for each name


def read_table(
    stream: BinaryIO, file: BatchFile, scratch: Path, *, reads_target: bool, like: Sequence[str] | None
) -> Table:
    """With `like`, the inputs are the columns of those names, whatever their order here."""
    targets = [file.target] if isinstance(file.target, str) else file.target or []
    wanted = file.columns or like
    if wanted and not reads_target:  # it may then lack its target
        targets = []
    cells = _cells(stream, scratch, [*targets, *(wanted or ())], 2 if targets else min(2, len(wanted or ())))
    if not cells.rows:
        raise TableFault("it has a header, and no rows", "Send a table with at least one row of numbers.")
    of_target, of_input = _places(cells, targets), _places(cells, wanted or ())
    others = sorted(set(range(len(cells.names))) - {*of_target, *of_input})
    if not wanted:
        of_input = [column for column in others if cells.names[column]]
    if both := [cells.names[column] for column in sorted(set(of_input) & set(of_target))]:
        raise TableFault(f"{listed(both)} is both its target and one of its input's columns", "Leave it out of one.")
    if not of_input:
        raise TableFault("it has no column of inputs beside its target", "Give each column of inputs a name.")
    if reads_target and not file.columns:
        _warn_of_ignored(cells, sorted(set(others) - set(of_input)))
    columns = numbers_in(cells, [*of_input, *(of_target if reads_target else ())], file.decimal)
    parts = columns[: len(of_input)], columns[len(of_input) :]
    input, target = (torch.from_numpy(np.stack(part, 1)) if part else None for part in parts)
    assert input is not None
    return Table([cells.names[column] for column in of_input], input, target)


def _cells(stream: BinaryIO, scratch: Path, names: list[str], least_columns: int, *, is_inner: bool = False) -> Cells:
    start = start_of(stream)
    if start.startswith(b"PAR1"):
        return _parquet(stream)
    if looks_like_safetensors(start):
        return _frame(tensors.read(stream))
    if is_wrapped(start) and not is_inner:
        with tempfile.TemporaryFile(dir=scratch) as inner:
            unwrap(stream, inner)
            return _cells(inner, scratch, names, least_columns, is_inner=True)
    encoding = json.detect_encoding(start)
    if not start or re.search(r"[\x00-\x08\x0e-\x19]", start.decode(encoding, errors="replace")):
        raise WrongFormat(other_file(start).found if not start else "neither CSV nor Parquet", _SAVE_A_TABLE)
    text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    try:
        return read_text(text, next(iter(names), None), least_columns)
    finally:
        text.detach()


def _parquet(stream: BinaryIO) -> Cells:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(stream, pre_buffer=False).read(use_threads=False)
    index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    kept = [place for place, name in enumerate(table.column_names) if name not in index]
    return _without_empty_rows(table.select(kept))


def _frame(columns: object) -> Cells:
    """As the SDK sends a DataFrame."""
    if not isinstance(columns, Mapping) or any(getattr(column, "ndim", 1) != 1 for column in columns.values()):
        raise WrongFormat("a file of tensors, and not a table", _SAVE_A_TABLE)
    arrays = [column.double().numpy() if isinstance(column, Tensor) else column for column in columns.values()]
    return _without_empty_rows(pa.table(arrays, names=list(map(str, columns))))


def _without_empty_rows(table: pa.Table) -> Cells:
    if not table.num_columns:
        raise TableFault("it has no columns", "Send a table with at least one row of numbers.")
    is_kept = pc.invert(reduce(pc.and_, (pc.is_null(column, nan_is_null=True) for column in table.columns)))
    rows = np.flatnonzero(is_kept.to_numpy()).tolist()
    kept = table if len(rows) == len(table) else table.filter(is_kept)
    return Cells([name.strip() for name in table.column_names], kept.columns, rows)


def _places(cells: Cells, names: Sequence[str]) -> list[int]:
    by_name: dict[str, list[int]] = {}
    for place, name in enumerate(cells.names):
        by_name.setdefault(folded(name), []).append(place)
    places = []
    for name in names:
        alike = by_name.get(folded(name), [])
        found = [place for place in alike if cells.names[place] == name.strip()] or alike
        if not found:
            problem = f"it has no column {name!r}. Its columns are {listed(cells.names)}"
            raise TableFault(problem, "Name a column as the header does.", column=name)
        if len(found) > 1:
            raise TableFault(f"{len(found)} of its columns are named {name!r}", "Rename all but one.", column=name)
        places += found
    return places


def _warn_of_ignored(cells: Cells, columns: Sequence[int]) -> None:
    for column in columns:
        if name := cells.names[column]:
            warn("ignored_data", f"Ignored a table's column {name!r}: the job's first table has none of that name.")
        elif any(cell.is_valid and str(cell).strip() for cell in cells.columns[column][:100]):
            warn("ignored_data", f"Ignored column {column + 1} of a table: it has no name, as an index has none.")
