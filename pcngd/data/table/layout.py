"""Where a sheet's table begins, and what its columns are called."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any

import pandas as pd

from pcngd.data.limits import check_columns
from pcngd.data.table.amounts import is_number
from pcngd.data.table.cells import GAPS, fold, tidy
from pcngd.data.table.kinds import NUMBER, kind_of
from pcngd.data.table.sheet import Record, Sheet
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, choose, notice


@dataclass(frozen=True)
class Layout:
    sheet: Sheet
    names: list[str]  # a column without a name is called by its position, from 1
    first_line: int  # of the data
    header_line: int | None = None  # 0: the columns go by position. None: the format declares them

    def cells(self, rows: int | None, *more: object) -> pd.DataFrame:
        return self.sheet.frame(self.first_line, len(self.names), rows, *more)

    def first_cells(self, name: str) -> list[str]:
        place = self.names.index(name)
        return [row[place] for line, row in self.sheet.head if line >= self.first_line and place < len(row)]

    def form(self, label: str) -> dict[str, Any]:
        """What a run stores of the file, to read others like it."""
        width = len(self.names) if self.header_line == 0 else None
        return {"format": "csv", "separator": self.sheet.separator, "label": label, "width_without_header": width}

    def place(self, name: str) -> int | None:
        """Of the column with this name, or else with this name in another letter case."""
        return self._places.get(name, self._places.get(fold(name)))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for form in (map(fold, self.names), self.names) for place, name in enumerate(form)}

    def named(self, word: str) -> str:
        """The column that an option means. A name wins over a position."""
        word = tidy(word)
        names = self.names
        if word not in names and word.isdecimal() and len(word) < 9 and 1 <= int(word) <= len(names):
            return names[int(word) - 1]
        place = self.place(word)
        return choose(word, names, "column") if place is None else names[place]

    def listed(self, words: str | None) -> list[str]:
        if words is None:
            return []
        return [self.named(words)] if tidy(words) in self.names else list(map(self.named, words.split(",")))


def first_layout(sheet: Sheet, header_line: int | None) -> Layout:
    head = sheet.head
    if header_line and sheet.names is None and not (head and head[0][0] == header_line):
        raise BadInput(f"{sheet.path} has nothing in line {header_line}; correct --header-line, or leave it out.")
    if not head:
        raise BadInput(f"{sheet.path} is empty; export the table again.")
    check_columns(sheet.usual_width, str(sheet.path))
    if sheet.names is not None:
        return Layout(sheet, _distinct(sheet.names), head[0][0])
    if header_line == 0:
        return _by_position(sheet)
    return _below_header(sheet, 0 if header_line else _header_index(sheet))


def layout_like(sheets: Sequence[Sheet], wanted: Collection[str], form: Mapping[str, Any]) -> Layout:
    """Of a further file, which may lack the label. `form` is that of the training file."""
    sheet = sheets[0]
    width = form["width_without_header"]
    if width is not None:
        found = _by_position(sheet, width) if sheet.head else first_layout(sheet, 0)
        positions = [str(place + 1) for place in range(width)]
        for names in (positions, [name for name in positions if name != form["label"]]):
            if len(names) == len(found.names):
                return Layout(sheet, names, found.first_line, 0)
        raise BadInput(
            f"{sheet.path} has {len(found.names)} columns, and the training table {width}; give it the same."
        )
    if sheet.names is not None or not any(sheet.head for sheet in sheets):
        return first_layout(sheet, None)
    # The header is the first row with the most of the wanted names, whatever it looks like.
    folded = set(map(fold, wanted))
    # Any separator fits a single column. Then spaces would cut its sentences, so the training file's is taken.
    sheets = sorted(sheets, key=lambda sheet: sheet.separator != (form["separator"] or ","))
    rows = ((sheet, index, row) for sheet in sheets for index, (_, row) in enumerate(sheet.head))
    sheet, index, _ = max(rows, key=lambda found: len(folded & set(map(fold, _distinct(found[2])))))
    return _below_header(sheet, index)


def _by_position(sheet: Sheet, expected: int = 0) -> Layout:
    # Empty cells at the end of every row: a trailing separator, or else expected columns that are all gaps.
    width = max(max(_used_columns(sheet)) + 1, min(sheet.usual_width, expected))
    line, _ = next(dropwhile(lambda record: len(record[1]) == 1 < width, sheet.head))  # a title is one cell
    return Layout(sheet, _distinct([""] * width), line, 0)


def _filled(row: list[str]) -> set[int]:
    return {place for place, cell in enumerate(row) if cell.strip()}


def _used_columns(sheet: Sheet) -> set[int]:
    return set().union(*(_filled(row) for _, row in sheet.head if len(row) == sheet.usual_width))


def _header_index(sheet: Sheet) -> int:
    """The first row that names every column in use. pandas and R leave the first one unnamed."""
    used = _used_columns(sheet)
    head = sheet.head
    index = next((index for index, (_, row) in enumerate(head) if _filled(row) | {0} == used | {0}), 0)
    if not _looks_like_data(head[index:]):
        return index
    if index and _has_row_names(sheet, index - 1):
        return index - 1
    line, row = head[index]
    # A header that leaves a column unnamed lies above, and one of numbers is this row itself.
    above = (at for at in reversed(range(index)) if len(_filled(head[at][1])) > 1)
    likeliest = next((at for at in above if not _looks_like_data(head[at:])), index)
    unnamed = f", and no line above it names all its {len(used)} columns" if index else ""
    raise BadInput(
        f"{sheet.path}, line {line}: the row that begins {row[0][:40]!r} looks like data, not like a header{unnamed}; "
        f"give --header-line 0 if the file has no header, or --header-line {head[likeliest][0]} if that line is it."
    )


def _looks_like_data(records: list[Record]) -> bool:
    """Whether the first is like those below it."""
    row = records[0][1]
    below = [cells for _, cells in records[1:] if len(cells) >= len(row)]
    columns = list(zip(map(fold, row), zip(*below, strict=False), strict=False))
    over_numbers = [name for name, cells in columns if kind_of(cells) == NUMBER]
    if over_numbers:
        return all(is_number(name) or name in GAPS for name in over_numbers)
    repeats = [list(map(fold, cells)).count(name) for name, cells in columns if name]
    return max(repeats, default=0) > 1 or 2 * sum(map(bool, repeats)) > len(columns)


def _has_row_names(sheet: Sheet, index: int) -> bool:
    """R's write.table gives their column no cell in the header."""
    header, *rows = (row for _, row in sheet.head[index:])
    is_short = sheet.separator in (" ", "\t") and 1 < len(header) == max(_used_columns(sheet))
    return is_short and len({row[0] for row in rows}) == len(rows)


def _below_header(sheet: Sheet, index: int) -> Layout:
    (line, row), *below = sheet.head[index:]
    if not below:
        raise BadInput(f"{sheet.path} has a header, in line {line}, and no rows; export the table again.")
    check_columns(len(row), str(sheet.path))
    row = ["", *row] if _has_row_names(sheet, index) else row
    if not any(max(_filled(row)) < place < len(row) for place in _used_columns(sheet)):
        row = row[: max(_filled(row)) + 1]  # trailing separators
    names = _distinct(row)
    if renamed := [name for name, cell in zip(names, row, strict=True) if tidy(cell) not in ("", name)]:
        notice(f"{sheet.path} repeats names of columns; the later ones are called {some_of(renamed)}.")
    return Layout(sheet, names, below[0][0], line)


def _distinct(header: Sequence[str]) -> list[str]:
    """A repeated name gets .1, .2 and so on, as in pandas."""
    names: dict[str, int] = {}
    for place, cell in enumerate(header):
        first = name = tidy(cell) or str(place + 1)
        while name in names:
            names[first] += 1
            name = f"{first}.{names[first]}"
        names[name] = 0
    return list(names)
