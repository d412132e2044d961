"""From a file's cells to a frame of numbers and text."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.table import amounts, times
from pcngd.data.table.cells import LARGEST_NUMBER, each, fold, written
from pcngd.data.table.kinds import DATE, NUMBER, TEXT, TIME, kind_of, unit_of
from pcngd.data.table.layout import Layout
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, say

TOTALS = {"total", "totals", "grand total", "sum"}
# The first rows decide what a column holds. Stored runs depend on how many they are.
CELLS_TO_JUDGE = 2**15
FEWEST_ROWS_TO_JUDGE = 64

Spelling = dict[str, str | None]  # a file's `decimal` mark and the order of its `dates`; None: not known
# For each of those, the kind of column that shows it, and the ways in which a cell can be read.
READINGS = {"decimal": (NUMBER, amounts.decimal_marks), "dates": (DATE, times.date_orders)}
DOUBTS = {
    "decimal": "could be a fraction or thousands; give --decimal point or --decimal comma",
    "dates": "could begin with its day or its month; give --dates day-first or --dates month-first",
}


@dataclass
class Column:
    name: str
    kind: str | None = None  # None: only gaps so far
    unit: str = ""
    has_words: bool = False  # it is free text


# Puts a question to each part of some rows, and lists the answers. A table is one part, and so is each client.
Parts = Callable[[Callable[[pd.DataFrame], Any]], list[Any]]


def whole(rows: pd.DataFrame) -> Parts:
    return lambda question: [question(rows)]


def repeated(parts: Parts, count: Callable[[pd.DataFrame], Counter[str]]) -> dict[str, int]:
    """The sum of the parts' counts, the commonest first. What a part has only once, such as a name, is not told."""
    total = Counter[str]()
    for counts in parts(lambda rows: {value: number for value, number in count(rows).items() if number > 1}):
        total.update(counts)
    return dict(sorted(total.items(), key=lambda entry: (-entry[1], entry[0])))


def describe(columns: Sequence[Column], parts: Parts) -> None:
    """Prints what the columns hold."""
    for kind, title in ((NUMBER, "numbers"), (DATE, "dates"), (TIME, "times"), (TEXT, "text")):
        found = [
            f"{column.name} (in {column.unit})".removesuffix(" (in )") for column in columns if column.kind == kind
        ]
        if found:
            say(f"  {title}: {some_of(found, 12)}")
    names = [column.name for column in columns if column.kind != TEXT]
    gaps = np.sum(parts(lambda rows: [np.isnan(rows[name].to_numpy(float)).sum() for name in names]), 0)
    if gaps.any():
        say(f"  gaps: {gaps.sum():,}, in {some_of([names[place] for place in np.flatnonzero(gaps)], 12)}")


class ColumnReader:
    """Reads the `columns` that it finds by name in one file. It completes them, and the `spelling`."""

    def __init__(self, layout: Layout, columns: Sequence[Column], spelling: Spelling, likely: Spelling) -> None:
        """`likely` serves where the file leaves its spelling open."""
        self.layout = layout
        self.spelling = spelling
        self.likely = likely
        self.remarks: list[str] = []
        self.rows_to_judge = max(FEWEST_ROWS_TO_JUDGE, CELLS_TO_JUDGE // len(layout.names))
        self.places = [(column, layout.place(column.name)) for column in columns]
        if missing := [column.name for column, place in self.places if place is None]:
            raise BadInput(
                f"{layout.sheet.path} lacks the column {some_of(missing)} of the training table "
                f"(it has {some_of(layout.names, 12)}); give it the same columns."
            )
        for column, place in self.places:
            if (line := layout.sheet.uncomputed.get(place, 0)) >= layout.first_line:
                raise BadInput(
                    f"{layout.sheet.path}, line {line}, column {column.name!r}: the workbook holds a formula, but no "
                    "stored value for it; open it in Excel or LibreOffice, let it calculate, and save it again."
                )

    def read(self, way_out: Callable[[list[str]], str] = lambda names: "") -> pd.DataFrame:
        """By line and name, with NaN for gaps outside text. `way_out` gives the options that spare some columns."""
        self._judge(self.layout.cells(self.rows_to_judge), "decimal")
        plain = [place for column, place in self.places if column.kind == NUMBER and not column.unit]
        cells = self.layout.cells(None, plain, self.spelling["decimal"])
        self._judge(cells, "decimal", "dates")
        last = cells[0].iloc[-1]
        if fold(last).rstrip(":") in TOTALS and len(cells) > 1 and (cells[0] == last).sum() == 1:
            why = "begins what looks like a row of totals; delete the row, or move it up if it is an example"
            raise self._refusal(self.layout.names[0], cells.index[-1], last, why)
        values = {column.name: self._values(column, cells[place]) for column, place in self.places}
        numeric = [(column, place) for column, place in self.places if column.kind != TEXT]
        infinite = {column.name: np.count_nonzero(np.isinf(values[column.name])) for column, _ in numeric}
        if names := [name for name, count in infinite.items() if count]:
            values |= {name: np.where(np.isinf(values[name]), np.nan, values[name]) for name in names}
            counts = some_of([f"{infinite[name]:,} in {name!r}" for name in names], 12, str)
            self.remarks.append(f"infinite cells of {self.layout.sheet.path} are read as gaps: {counts}.")
        faulty = [(column, place) for column, place in numeric if (np.abs(values[column.name]) > LARGEST_NUMBER).any()]
        if faulty:
            column, place = faulty[0]
            row = np.argmax(np.abs(values[column.name]) > LARGEST_NUMBER)
            cell = written(cells[place].iloc[row])
            why = self._why_unreadable(column, cells.index[row], fold(cell))
            raise self._refusal(
                column.name, cells.index[row], cell, why + way_out([column.name for column, _ in faulty])
            )
        series = {name: pd.Series(found, cells.index, found.dtype, copy=False) for name, found in values.items()}
        return pd.DataFrame(series, copy=False)

    def _judge(self, cells: pd.DataFrame, *spelled: str) -> None:
        for (column, place), start in product(self.places, range(0, len(cells), self.rows_to_judge)):
            if column.kind is None:
                some = cells[place].iloc[start : start + self.rows_to_judge].tolist()
                column.kind = kind_of(some)
                column.unit = unit_of(column.kind, some)
        self.spelling |= {what: self.spelling[what] or self._shown(cells, what) for what in spelled}

    def _shown(self, cells: pd.DataFrame, what: str) -> str | None:
        """The first cell that can be read in one way only settles it."""
        kind, readings = READINGS[what]
        doubts = []
        for column, place in self.places:
            if column.kind != kind or cells[place].dtype.kind != "O":
                continue
            for line, cell in cells[place].drop_duplicates().items():
                possible = readings(cell) if isinstance(cell, str) else []
                if len(possible) == 1:
                    return possible[0]
                if possible:
                    doubts.append((column, line, cell))
        if not doubts:
            return None
        if self.likely[what]:
            return self.likely[what]
        for column, line, cell in doubts:
            # 1.234 is a fraction unless something hints at decimal commas, and $1,234 is thousands.
            hints_at_comma = "," in cell or column.unit == "€" or self.layout.sheet.separator == ";"
            if kind == DATE or (hints_at_comma and column.unit not in amounts.CURRENCIES - {"€"}):
                raise self._refusal(column.name, line, cell, DOUBTS[what])
        return "point"

    def _values(self, column: Column, cells: pd.Series) -> np.ndarray:
        if column.kind == TEXT:
            return each(cells, written, object)
        if column.kind == DATE:
            return each(cells, partial(times.days, order=self.spelling["dates"] or "day-first"))
        if column.kind == TIME:
            return each(cells, partial(times.seconds, unit=column.unit))
        if not column.unit and cells.dtype.kind in "iuf":
            return np.asarray(cells.astype(float))
        return each(cells, partial(amounts.number, mark=self.spelling["decimal"] or "point", unit=column.unit))

    def _why_unreadable(self, column: Column, line: int, cell: str) -> str:
        digits, unit = amounts.digits_and_unit(cell)
        if column.kind == DATE:
            why = f"is no date such as 2024-01-31, nor a {self.spelling['dates'] or 'day-first or month-first'} one"
        elif column.kind == TIME:
            why = "is no time such as 14:30:00, nor a duration such as 1h 30m"
        elif not amounts.is_number(digits):
            why = "is no number, and the column holds numbers"
        elif unit != column.unit:
            why = f"should have {f'the unit {column.unit!r}' if column.unit else 'no unit'}, as the column has"
        elif amounts.GRAMMARS[self.spelling["decimal"] or "point"].fullmatch(digits):
            why = f"is beyond ±{LARGEST_NUMBER:g}"
        else:
            why = f"does not have the decimal {self.spelling['decimal']} of the other numbers"
        above = "delete the line if it holds units or names, or " if line == self.layout.first_line else ""
        return f"{why}; {above}correct or empty the cell"

    def _refusal(self, name: str, line: int, cell: str, why: str) -> BadInput:
        return BadInput(f"{self.layout.sheet.path}, line {line}, column {name!r}: {cell.strip()[:60]!r} {why}.")
