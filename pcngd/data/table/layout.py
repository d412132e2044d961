"""Where a CSV file's table begins, what separates its cells, and what its columns are called."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pcngd.data.limits import check_columns
from pcngd.data.table.cells import GAPS, NUMBER, fold, is_number, kind_of, tidy
from pcngd.data.table.text_file import TextFile
from pcngd.errors import BadInput

# In a tie the earlier wins: commas and spaces also occur inside cells.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
CELLS_AT_ONCE, FEWEST_ROWS_AT_ONCE = 2**15, 64

Record = tuple[int, list[str]]  # the line that a row begins on, and its cells


@dataclass(frozen=True)
class Layout:
    file: TextFile
    separator: str
    names: list[str]  # a column without a name is called by its position, from 1
    header_line: int  # 0: none
    first_line: int  # of the data

    def chunks(self) -> Iterator[tuple[list[int], list[list[str]]]]:
        """Some rows at a time: their line numbers, and their cells column by column."""
        width = len(self.names)
        records = _records(self.file, self.file.lines(), self.separator, self.first_line, strict=True)
        while True:
            # One flat list: keeping a list for each row would keep the garbage collector busy.
            lines, cells = [], []
            for line, row in islice(records, max(FEWEST_ROWS_AT_ONCE, CELLS_AT_ONCE // width)):
                lines.append(line)
                cells += row if len(row) == width else self._trimmed(line, row)
            if not lines:
                return
            yield lines, [cells[place::width] for place in range(width)]

    def _trimmed(self, line: int, row: list[str]) -> list[str]:
        width = len(self.names)
        if len(row) < width or "".join(row[width:]).strip():
            raise BadInput(
                f"{self.file.path}, line {line}: the row that begins {row[0][:40]!r} has {len(row)} cells, and the "
                f"table {width} columns; complete or delete the row, or put quotes around cells that hold "
                f"{SEPARATORS[self.separator]}."
            )
        return row[:width]


def find_layout(file: TextFile, header_line: int | None, expected: Collection[str] = ()) -> Layout:
    """A row that holds all the `expected` names is the header, whatever it looks like."""
    lines = file.first_lines(after=header_line or 0)
    declared = re.fullmatch(r'"?sep=([\t;|, ])"?\n?', lines[0], re.IGNORECASE)  # Excel's own convention
    start = header_line or (2 if declared else 1)
    samples = {mark: list(_records(file, lines, mark, start)) for mark in ([declared[1]] if declared else SEPARATORS)}
    separator = max(samples, key=lambda mark: _regularity(samples[mark], mark))
    if expected and header_line != 0:
        wanted = set(map(fold, expected))
        for mark in sorted(samples, key=lambda mark: mark != separator):
            for index, (_, row) in enumerate(samples[mark]):
                if wanted <= set(map(fold, _names(row, len(row)))):
                    return _below_header(file, mark, samples[mark][index:])
    records = samples[separator]
    if not records or (header_line and records[0][0] != header_line):
        raise BadInput(f"{file.path} has no table at line {start}; check the file, and --header-line if you gave it.")
    check_columns(_usual_width(records), str(file.path))
    if header_line == 0:
        # Empty cells at the end of every row: a trailing separator, or else expected columns that are all gaps.
        width = max(max(_used_columns(records)) + 1, min(_usual_width(records), len(expected)))
        return Layout(file, separator, _names([], width), 0, start)
    return _below_header(file, separator, records if header_line else records[_header_index(file, records) :])


def _records(file: TextFile, lines: Iterable[str], mark: str, start: int, strict: bool = False) -> Iterator[Record]:
    """The rows from line `start` on, without the empty ones."""
    spaces_after_quote = re.compile(rf'" +(?=[{mark}\n]|$)')
    tidied = (spaces_after_quote.sub('"', line) if '" ' in line else line for line in islice(lines, start - 1, None))
    reader = csv.reader(tidied, delimiter=mark, skipinitialspace=True, strict=strict)
    line = start
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = start + reader.line_num
    except csv.Error as error:
        if strict:
            raise BadInput(
                f"{file.path}, line {line}: a quotation mark is not closed or is out of place ({error}); "
                'close it, and write one inside a quoted cell as "".'
            ) from None


def _usual_width(records: list[Record]) -> int:
    widths = Counter(len(row) for _, row in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(records: list[Record], separator: str) -> float:
    width = _usual_width(records)
    rows = sum(len(row) == width > 1 for _, row in records)
    return rows / 2 if separator == " " else rows


def _filled(row: list[str]) -> set[int]:
    return {place for place, cell in enumerate(row) if cell.strip()}


def _used_columns(records: list[Record]) -> set[int]:
    width = _usual_width(records)
    return set().union(*(_filled(row) for _, row in records if len(row) == width))


def _header_index(file: TextFile, records: list[Record]) -> int:
    """The first row that names every column in use. pandas and R leave the first one unnamed."""
    used = _used_columns(records)
    fits = (_filled(row) | {0} == used | {0} for _, row in records)
    index = next((index for index, fit in enumerate(fits) if fit), 0)
    line, row = records[index]
    if _looks_like_data(row, [below for _, below in records[index + 1 :] if len(below) >= len(row)]):
        above = f", and no line above it names all its {len(used)} columns" if index else ""
        raise BadInput(
            f"{file.path}, line {line}: the row that begins {row[0][:40]!r} looks like data, not like a header{above}; "
            "give --header-line 0 if the file has no header, or else the header's line number."
        )
    return index


def _looks_like_data(row: list[str], below: list[list[str]]) -> bool:
    columns = list(zip(map(fold, row), zip(*below, strict=False), strict=False))
    over_numbers = [name for name, cells in columns if kind_of(cells) == NUMBER]
    if over_numbers:
        return all(is_number(name) or name in GAPS for name in over_numbers)
    return 2 * sum(name in map(fold, cells) for name, cells in columns) > len(columns)


def _below_header(file: TextFile, separator: str, records: list[Record]) -> Layout:
    line, row = records[0]
    if len(records) == 1:
        raise BadInput(f"{file.path} has a header, in line {line}, and no rows; export the table again.")
    check_columns(len(row), str(file.path))
    names = _names(row, max(_filled(row) | {place for place in _used_columns(records) if place < len(row)}) + 1)
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise BadInput(f"{file.path}, line {line}: {times} columns are called {name!r}; give each its own name.")
    return Layout(file, separator, names, line, records[1][0])


def _names(header: list[str], width: int) -> list[str]:
    return [(tidy(header[place]) if header else "") or str(place + 1) for place in range(width)]
