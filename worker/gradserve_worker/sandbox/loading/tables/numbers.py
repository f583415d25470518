"""From a table's cells to numbers, with either decimal mark."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gradserve_worker.sandbox.loading.tables.cells import Cells

_GROUPING = {".": ",", ",": "."}  # by the decimal mark
_NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, group in _GROUPING.items()
}
_SPACE = "[ \xa0\u202f'’]"
_SPACED_THOUSANDS = rf"^[+-]?[1-9]\d{{0,2}}({_SPACE}\d{{3}})+([.,]\d*)?$"
_FILL_IT = "Fill it in, or remove its row."
_USE_NUMBERS = "Every cell must be a number: give classes as 0, 1, 2, …, and leave other columns out with `columns`."


def numbers_in(cells: Cells, chosen: Sequence[int], decimal: str | None) -> list[NDArray[np.float64]]:
    """Of the chosen columns. One that could have either decimal mark has that of the others."""
    texts = {column: _tidied(cells.columns[column]) for column in chosen if _is_text(cells.columns[column])}
    marks = {column: _possible_marks(cells, column, text, decimal) for column, text in texts.items()}
    known = {possible[0] for possible in marks.values() if len(possible) == 1}
    found = []
    for column in chosen:
        values = cells.columns[column]
        if column in texts:
            values = _as_written(texts[column], _mark(cells, column, texts[column], marks[column], known))
        found.append(_finite(cells, column, values))
    return found


def _is_text(column: pa.ChunkedArray) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def _tidied(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")), "−", "-")
    if _all(pc.match_substring_regex(text, "^(true|false)$", ignore_case=True)):
        return pc.if_else(pc.equal(pc.utf8_lower(text), "true"), "1", "0")
    if not pc.any(is_spaced := pc.match_substring_regex(text, _SPACED_THOUSANDS)).as_py():
        return text
    return pc.if_else(is_spaced, pc.replace_substring_regex(text, _SPACE, ""), text)


def _possible_marks(cells: Cells, column: int, text: pa.ChunkedArray, decimal: str | None) -> list[str]:
    fits = {mark: pc.match_substring_regex(text, _NUMBER[mark]) for mark in decimal or ".,"}
    if possible := [mark for mark, fit in fits.items() if _all(fit)]:
        return possible
    at = pc.index(fits[decimal] if decimal else pc.or_(*fits.values()), False).as_py()
    if at >= 0:
        cell = text[at].as_py()
        problem, hint = (f"is {cell[:50]!r}, which is not a number", _USE_NUMBERS) if cell else ("is empty", _FILL_IT)
        raise cells.fault(column, at, problem, hint)
    first, at = sorted(pc.index(fit, False).as_py() for fit in fits.values())
    problem = f"is {text[at].as_py()[:50]!r}, with another decimal mark than {text[first].as_py()[:50]!r} above it"
    raise cells.fault(column, at, problem, "Use a point or a comma throughout.")


def _mark(cells: Cells, column: int, text: pa.ChunkedArray, possible: list[str], known: set[str]) -> str:
    if len(possible) == 1:
        return possible[0]
    if len(known) == 1:
        return min(known)
    # Only where commas may be decimal does a point group thousands.
    at = pc.index(pc.match_substring_regex(text, "[.,]" if cells.separator == ";" else ","), True).as_py()
    if at < 0:
        return "."
    problem = f"is {text[at].as_py()!r}, which is ambiguous: its mark may be decimal, or group the thousands"
    raise cells.fault(column, at, problem, 'Give the table\'s decimal mark, as decimal="." or decimal=",".')


def _as_written(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    plain = pc.replace_substring(pc.replace_substring(text, _GROUPING[mark], ""), ",", ".")
    return pc.utf8_ltrim(plain, "+").cast(pa.float64())


def _finite(cells: Cells, column: int, values: pa.ChunkedArray) -> NDArray[np.float64]:
    try:
        numbers: NDArray[np.float64] = values.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowNotImplementedError:
        raise cells.fault(column, 0, f"is a {values.type}, and not a number", _USE_NUMBERS) from None
    if len(faulty := np.flatnonzero(~np.isfinite(numbers))):
        at = int(faulty[0])
        raise cells.fault(column, at, "is empty or NaN" if np.isnan(numbers[at]) else "is infinite", _FILL_IT)
    return numbers


def _all(flags: pa.ChunkedArray) -> bool:
    return bool(pc.all(flags).as_py())
