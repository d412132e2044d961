"""From a file's cells to a frame of numbers and text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd

from pcngd.data.table import cells as meaning
from pcngd.data.table.cells import DATE, LARGEST_NUMBER, NUMBER, TEXT, fold, written
from pcngd.data.table.layout import Layout
from pcngd.data.wording import some_of
from pcngd.errors import BadInput

TOTALS = {"total", "totals", "grand total", "sum"}
# The first rows decide what a column holds. Stored runs depend on how many they are.
CELLS_TO_JUDGE, FEWEST_ROWS_TO_JUDGE = 2**15, 64

Spelling = dict[str, str | None]  # a file's `decimal` mark and the order of its `dates`; None: not known
# For each of those, the kind of column that shows it, and the ways in which a cell can be read.
READINGS = {"decimal": (NUMBER, meaning.decimal_marks), "dates": (DATE, meaning.date_orders)}
DOUBTS = {
    "decimal": "could be a fraction or thousands; give --decimal point or --decimal comma",
    "dates": "could begin with its day or its month; give --dates day-first or --dates month-first",
}


@dataclass
class Column:
    name: str
    kind: str | None = None  # None: only gaps so far
    unit: str = ""


class ColumnReader:
    """Reads the `columns` that it finds by name in one file. It completes them, and the `spelling`."""

    def __init__(self, layout: Layout, columns: Sequence[Column], spelling: Spelling, likely: Spelling) -> None:
        """`likely` serves where the file leaves its spelling open."""
        self.layout, self.spelling, self.likely = layout, spelling, likely
        self.rows_to_judge = max(FEWEST_ROWS_TO_JUDGE, CELLS_TO_JUDGE // len(layout.names))
        self.places = [(column, layout.place(column.name)) for column in columns]
        if missing := [column.name for column, place in self.places if place is None]:
            raise BadInput(
                f"{layout.sheet.path} lacks the column {some_of(missing)} of the training table "
                f"(it has {some_of(layout.names, 12)}); give it the same columns."
            )

    def read(self, way_out: Callable[[list[str]], str] = lambda names: "") -> pd.DataFrame:
        """By line and name. Dates are days, and their gaps NaN. `way_out` gives the options that spare some columns."""
        self._judge(self.layout.cells(self.rows_to_judge), "decimal")
        plain = [place for column, place in self.places if column.kind == NUMBER and not column.unit]
        cells = self.layout.cells(None, plain, self.spelling["decimal"])
        self._judge(cells, "decimal", "dates")
        last = cells[0].iloc[-1]
        if fold(last).rstrip(":") in TOTALS and len(cells) > 1 and (cells[0] == last).sum() == 1:
            why = "begins what looks like a row of totals; delete the row, or move it up if it is an example"
            raise self._refusal(self.layout.names[0], cells.index[-1], last, why)
        values, faults = {}, []
        for column, place in self.places:
            values[column.name] = self._values(column, cells[place])
            if column.kind != TEXT and (is_bad := values[column.name].abs() > LARGEST_NUMBER).any():
                faults.append((column, is_bad.idxmax(), written(cells.at[is_bad.idxmax(), place])))
        for column, line, cell in faults[:1]:
            why = self._why_unreadable(column, line, fold(cell)) + way_out([fault[0].name for fault in faults])
            raise self._refusal(column.name, line, cell, why)
        return pd.DataFrame(values, copy=False)

    def _judge(self, cells: pd.DataFrame, *spelled: str) -> None:
        for (column, place), start in product(self.places, range(0, len(cells), self.rows_to_judge)):
            if column.kind is None:
                some = cells[place].iloc[start : start + self.rows_to_judge].tolist()
                column.kind = meaning.kind_of(some)
                column.unit = meaning.unit_of(some) if column.kind == NUMBER else ""
        self.spelling |= {what: self.spelling[what] or self._shown(cells, what) for what in spelled}

    def _shown(self, cells: pd.DataFrame, what: str) -> str | None:
        """The first cell that can be read in one way only settles it."""
        (kind, readings), doubts = READINGS[what], []
        for column, place in self.places:
            is_text = column.kind == kind and cells[place].dtype.kind == "O"
            for line, cell in cells[place].drop_duplicates().items() if is_text else ():
                possible = readings(cell) if isinstance(cell, str) else []
                if len(possible) == 1:
                    return possible[0]
                doubts += [(column, line, cell)] if possible else []
        if not doubts or self.likely[what]:
            return self.likely[what] if doubts else None
        for column, line, cell in doubts:
            # 1.234 is a fraction unless something hints at decimal commas, and $1,234 is thousands.
            hints_at_comma = "," in cell or column.unit == "€" or self.layout.sheet.separator == ";"
            if kind == DATE or (hints_at_comma and column.unit not in meaning.CURRENCIES - {"€"}):
                raise self._refusal(column.name, line, cell, DOUBTS[what])
        return "point"

    def _values(self, column: Column, cells: pd.Series) -> pd.Series:
        if column.kind == TEXT:
            return meaning.each(cells, written, object)
        if column.kind == DATE:
            return meaning.each(cells, lambda cell: meaning.days(cell, self.spelling["dates"] or "day-first"))
        if not column.unit and cells.dtype.kind in "iuf":
            return cells.astype(float)
        return meaning.each(cells, lambda cell: meaning.number(cell, self.spelling["decimal"] or "point", column.unit))

    def _why_unreadable(self, column: Column, line: int, cell: str) -> str:
        digits, unit = meaning.digits_and_unit(cell)
        if column.kind == DATE:
            why = f"is no date such as 2024-01-31, nor a {self.spelling['dates'] or 'day-first or month-first'} one"
        elif not meaning.is_number(digits):
            why = "is no number, and the column holds numbers"
        elif unit != column.unit:
            why = f"should have {f'the unit {column.unit!r}' if column.unit else 'no unit'}, as the column has"
        elif meaning.GRAMMARS[self.spelling["decimal"] or "point"].fullmatch(digits):
            why = f"is beyond ±{LARGEST_NUMBER:g}"
        else:
            why = f"does not have the decimal {self.spelling['decimal']} of the other numbers"
        above = "delete the line if it holds units or names, or " if line == self.layout.first_line else ""
        return f"{why}; {above}correct or empty the cell"

    def _refusal(self, name: str, line: int, cell: str, why: str) -> BadInput:
        return BadInput(f"{self.layout.sheet.path}, line {line}, column {name!r}: {cell.strip()[:60]!r} {why}.")
