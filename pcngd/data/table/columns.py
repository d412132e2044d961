"""Reads CSV files, a chunk at a time, into columns of numbers and columns of codes for text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import numpy as np

from pcngd.data.table import cells as meaning
from pcngd.data.table.cells import DATE, LARGEST_NUMBER, NUMBER, TEXT, fold
from pcngd.data.table.layout import Layout
from pcngd.data.wording import some_of
from pcngd.errors import BadInput

TOTALS = {"total", "totals", "grand total", "sum"}


@dataclass
class Column:
    name: str
    kind: str | None = None  # None: only gaps so far
    codes: dict[str, int] = field(default_factory=lambda: {"": 0})  # of each text, as it was written
    parts: list[np.ndarray] = field(default_factory=list)

    def take_values(self) -> np.ndarray:
        """Numbers, with NaN for gaps, or codes. The column then lets go of them."""
        values, self.parts = np.concatenate(self.parts), []
        return np.nan_to_num(values).astype(np.int32) if self.kind == TEXT else values


class ColumnReader:
    """Appends one file's rows to `columns`, which it finds by name."""

    def __init__(self, layout: Layout, columns: Sequence[Column], mark: str | None, likely_mark: str | None) -> None:
        """`mark` is the decimal mark, if the user gave it. `likely_mark` serves where this file leaves it open."""
        self.layout, self.columns = layout, columns
        self.mark, self.likely_mark = mark, likely_mark
        self.path: Path = layout.file.path

    def read(self) -> np.ndarray:
        """The rows' line numbers."""
        places = self._places()
        all_lines = []
        for lines, chunk in self.layout.chunks():
            found = [(column, chunk[place]) for column, place in zip(self.columns, places, strict=True)]
            for column, cells in found:
                column.kind = column.kind or meaning.kind_of(cells)
            self.mark = self.mark or self._find_mark([pair for pair in found if pair[0].kind == NUMBER], lines)
            for column, cells in found:
                column.parts.append(self._values(column, cells, lines))
            all_lines.append(np.array(lines))
        self._refuse_totals(chunk[0], lines)
        return np.concatenate(all_lines)

    def _refuse_totals(self, first_cells: Sequence[str], lines: list[int]) -> None:
        last = first_cells[-1]
        if fold(last).rstrip(":") in TOTALS and first_cells.count(last) == 1 and len(lines) > 1:
            why = "begins what looks like a row of totals; delete the row, or move it up if it is an example"
            self._refuse(Column(self.layout.names[0]), lines[-1], last, why)

    def _places(self) -> list[int]:
        names = self.layout.names
        places = {name: place for form in (map(fold, names), names) for place, name in enumerate(form)}
        missing = [column.name for column in self.columns if not {column.name, fold(column.name)} & places.keys()]
        if missing:
            raise BadInput(
                f"{self.path} lacks the column {some_of(missing)} of the training table (it has {some_of(names, 12)}); "
                "give it the same columns."
            )
        return [places[column.name if column.name in places else fold(column.name)] for column in self.columns]

    def _find_mark(self, numeric: list[tuple[Column, list[str]]], lines: list[int]) -> str | None:
        marked = [(column, cells) for column, cells in numeric if "." in (text := "".join(cells)) or "," in text]
        mark = meaning.decimal_mark(cell for _, cells in marked for cell in cells)
        if mark or not marked or self.likely_mark:
            return mark or (self.likely_mark if marked else None)
        # Only numbers like 1.234 and 1,234. The first is a fraction, except where semicolons hint at decimal commas.
        doubtful = ".," if self.layout.separator == ";" else ","
        for column, cells in marked:
            for line, cell in zip(lines, cells, strict=True):
                if any(sign in cell for sign in doubtful) and meaning.is_number(fold(cell)):
                    self._refuse(column, line, cell, "could be a fraction or thousands; give --decimal point or comma")
        return "point" if self.layout.separator != ";" else None

    def _values(self, column: Column, cells: Sequence[str], lines: list[int]) -> np.ndarray:
        if column.kind is None:
            return np.full(len(cells), np.nan)
        if column.kind == TEXT:
            codes = column.codes
            for cell in dict.fromkeys(cells):
                codes.setdefault(cell, len(codes))
            return np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells))
        mark = self.mark or "point"
        values = meaning.plain_numbers(cells, mark) if column.kind == NUMBER else None
        if values is None:
            read = {
                cell: meaning.days(cell) if column.kind == DATE else meaning.number(cell, mark) for cell in {*cells}
            }
            if None in read.values():
                row = next(row for row, cell in enumerate(cells) if read[cell] is None)
                self._refuse(column, lines[row], cells[row], self._why_unreadable(column, cells[row], lines[row]))
            values = np.array([read[cell] for cell in cells], np.float64)
        for row in np.flatnonzero(np.abs(values) > LARGEST_NUMBER)[:1].tolist():
            why = f"is beyond ±{LARGEST_NUMBER:g}; empty the cell, or leave the column out with --drop-columns"
            self._refuse(column, lines[row], cells[row], why)
        return values

    def _why_unreadable(self, column: Column, cell: str, line: int) -> str:
        others = "name the column in --text-columns or --drop-columns"
        if column.kind == DATE:
            return f"is no date of the form 2024-01-31, the only one that is never ambiguous; rewrite it, or {others}"
        if meaning.is_number(fold(cell)):
            return f"does not have the decimal {self.mark} of the other numbers; write all alike, or give --decimal"
        header = " If that line is the header, give --header-line; if it holds units, delete it"
        why = f"is no plain number, and the column holds numbers; correct or empty the cell, or {others}"
        return f"{why}.{header}" if line == self.layout.first_line else why

    def _refuse(self, column: Column, line: int, cell: str, why: str) -> NoReturn:
        raise BadInput(f"{self.path}, line {line}, column {column.name!r}: {cell.strip()[:60]!r} {why}.")
