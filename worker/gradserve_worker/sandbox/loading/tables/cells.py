"""A table as it was read, before its cells are taken for numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa


class TableFault(Exception):
    """`problem` follows the table's name and a colon."""

    def __init__(self, problem: str, hint: str, **details: object) -> None:
        super().__init__(problem)
        self.problem, self.hint, self.details = problem, hint, details


@dataclass(frozen=True)
class Cells:
    """It has no empty rows."""

    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: Sequence[int]  # each one's number: in text its line, and else its place from 0
    separator: str | None = None  # of text

    def fault(self, column: int, at: int, problem: str, hint: str) -> TableFault:
        row = self.rows[at]
        place = f"row {row} (counting from 0)" if self.separator is None else f"row {row} of the file (sample {at})"
        name = self.names[column]
        return TableFault(f"the cell in {place}, column {name!r}, {problem}", hint, row=row, column=name)


def folded(name: str) -> str:
    """So that names match whatever their letter case and spacing, and behind the # that NumPy puts before a header."""
    return " ".join((name.removeprefix("#") or name).split()).casefold()
