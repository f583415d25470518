"""A `Table` as a file, and what the worker is to read of it."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gradserve._request.inputs import Table
from gradserve._request.plain import as_json
from gradserve.errors import RequestError
from gradserve_common.protocol.files import TABLE_BATCH_SIZE


def table_fields(table: Table, field: str) -> dict[str, Any]:
    target = table.target if table.target is None else _names(table.target)
    columns = (
        None if table.columns is None else _names([table.columns] if isinstance(table.columns, str) else table.columns)
    )
    given: dict[str, Any] = {"target": target, "columns": columns, "decimal": table.decimal}
    given["batch_size"] = TABLE_BATCH_SIZE if table.batch_size is None else table.batch_size
    fields: dict[str, Any] = as_json({name: value for name, value in given.items() if value is not None}, field)
    return fields


def _names(names: Any) -> str | list[str]:
    """A DataFrame's columns may be numbered."""
    return [str(name) for name in names] if isinstance(names, Iterable) and not isinstance(names, str) else str(names)


def is_file(table: Table) -> bool:
    return isinstance(table.path_or_frame, str | os.PathLike)


def frame_columns(frame: Any, field: str) -> dict[str, Any]:
    """Numbers travel as they are. Anything else goes as text, for the worker to read or to name."""
    import numpy as np

    names = getattr(frame, "column_names", getattr(frame, "columns", None))
    if names is None:
        raise RequestError(f"{field}: a Table takes a file's path or a DataFrame, not a {type(frame).__name__}.")
    if repeated := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise RequestError(f"{field}: the DataFrame has several columns named {repeated[0]!r}. Rename all but one.")
    columns: dict[str, Any] = {}
    for name in names:
        values = np.asarray(frame[name])
        is_numbers = values.dtype.kind in "biuf"
        columns[str(name)] = values.astype(np.float64) if is_numbers else [_text(cell) for cell in values]
    return columns


def _text(cell: object) -> str | None:
    return None if str(cell) in ("None", "nan", "<NA>", "NaT") else str(cell)
