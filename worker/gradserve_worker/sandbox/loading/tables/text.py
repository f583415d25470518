"""A table as text: its header, its separator and its cells."""

import csv
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TextIO

import pyarrow as pa

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.loading.tables.cells import Cells, TableFault, folded

MOST_LINES_ABOVE_HEADER = 1000
_CELLS_AT_ONCE = 2**18
# A title is full of spaces, so they separate only where nothing else does. Commas may be decimal, so they lose ties.
_SEPARATORS = (";\t|,", " ")
_LIKE_A_NUMBER = re.compile(r"[-+−]?[\d.,][\d.,\s'’]*(e[-+]?\d+)?|true|false", re.IGNORECASE)


class _Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]


def read_text(text: TextIO, name: str | None, least_columns: int) -> Cells:
    """The header is the first row that holds `name`, or without one the row above the first numbers."""
    start = list(islice(text, MOST_LINES_ABOVE_HEADER + 1))
    numbers = array("q")
    try:
        header = _above_numbers(start) if name is None else _holding(start, name, least_columns)
        header = _without_comment_mark(start, header)
        chunks = [list[pa.Array]() for _ in header.names]
        rows = _rows(chain(start[header.line + 1 :], text), header, numbers)
        while some := list(islice(rows, max(1, _CELLS_AT_ONCE // len(chunks)))):
            for column, cells in zip(chunks, zip(*some, strict=True), strict=True):
                column.append(pa.array(cells, pa.string()))
    except csv.Error as error:
        place = f"after row {numbers[-1]}" if numbers else "in its first rows"
        hint = "Look for a quotation mark that is not closed."
        raise TableFault(f"it cannot be read as CSV {place}: {error}", hint) from None
    return Cells(header.names, [pa.chunked_array(column, pa.string()) for column in chunks], numbers, header.separator)


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _holding(lines: Sequence[str], name: str, least_columns: int) -> _Header:
    wanted = folded(name)
    likely = [(number, line) for number, line in enumerate(lines) if wanted in folded(line.replace('""', '"'))]
    for separators in _SEPARATORS:
        for number, line in likely:
            readings = [_Header(number, separator, _split(line, separator)) for separator in separators]
            fitting = [
                reading
                for reading in readings
                if wanted in map(folded, reading.names) and sum(map(bool, reading.names)) >= least_columns
            ]
            may_be_prose = separators == " " or line.startswith("#")
            if fitting and (not may_be_prose or _is_above_numbers(lines, fitting[0])):
                return max(fitting, key=lambda reading: len(reading.names))
    try:
        found = f"Its columns seem to be {listed(_above_numbers(lines).names)}"
    except TableFault:
        found = f"It begins with {next((line.strip() for line in lines if line.strip()), '')[:100]!r}"
    beside = " beside other columns" if likely and least_columns > 1 else ""
    hint = "Name a column as the header does. A table needs a header."
    raise TableFault(f"no row holds the column {name!r}{beside}. {found}", hint, column=name)


def _above_numbers(lines: Sequence[str]) -> _Header:
    for separators in _SEPARATORS:
        for number, line in enumerate(lines):
            readings = [_Header(number, separator, _split(line, separator)) for separator in separators]
            named = [reading for reading in readings if any(reading.names) and not _has_number(reading.names)]
            if fitting := [reading for reading in named if _is_above_numbers(lines, reading)]:
                return max(fitting, key=lambda reading: len(reading.names))
    hint = "Put the columns' names in the row above the numbers, and give target or columns."
    raise TableFault("no row of names stands above a row of numbers", hint)


def _without_comment_mark(lines: Sequence[str], header: _Header) -> _Header:
    """Between spaces, the # before a header reads as a name. It is one only if the rows have a cell for it."""
    if header.separator == " " and header.names[0] == "#":
        has_cell = sum(map(bool, _first_row(lines, header))) >= sum(map(bool, header.names))
        return header if has_cell else header._replace(names=header.names[1:])
    return header


def _first_row(lines: Sequence[str], header: _Header) -> list[str]:
    below = (_split(line, header.separator) for line in islice(lines, header.line + 1, None))
    return next(filter(any, below), [])


def _is_above_numbers(lines: Sequence[str], header: _Header) -> bool:
    row = _first_row(lines, header)
    return _has_number(row) and not any(row[len(header.names) :])


def _has_number(cells: list[str]) -> bool:
    return any(map(_LIKE_A_NUMBER.fullmatch, cells))


def _rows(lines: Iterator[str], header: _Header, numbers: "array[int]") -> Iterator[list[str]]:
    """Each as long as the header. Their lines' numbers are added to `numbers`."""
    width, reader = len(header.names), csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    named = max(place for place, name in enumerate(header.names, 1) if name)
    for cells in reader:
        if not "".join(cells).strip(" \t\xa0\x1a"):
            continue
        number = header.line + 1 + reader.line_num
        if len(cells) > named and "".join(cells[named:]).strip():
            hint = "Give every column a name."
            if header.separator == ",":
                hint += " If commas also mark decimals, the file is ambiguous: save it with semicolons, or with quotes."
            problem = f"row {number} of the file has {len(cells)} cells, and the header has {named}"
            raise TableFault(problem, hint, row=number)
        if header.separator == " " and not cells[-1].strip():
            cells.pop()  # spaces at the end of a line are no cell
        if len(cells) < named:  # the missing cell may be any, and those after it would be taken for other columns
            last = header.names[named - 1]
            problem = f"row {number} of the file has {len(cells)} cells, and the header has {named}"
            hint = "Give the row a cell for every column, or remove it."
            raise TableFault(f"{problem}: column {last!r}, or one before it, is empty", hint, row=number, column=last)
        numbers.append(number)
        yield cells if len(cells) == width else (cells + [""] * width)[:width]
