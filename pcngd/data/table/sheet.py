"""A file's cells, before any has a meaning, and how pandas gets them from delimited text."""

import csv
import io
import json
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bs4.dammit import UnicodeDammit

from pcngd.data.table.amounts import is_number
from pcngd.data.table.cells import GAPS
from pcngd.errors import BadInput

# In a tie the earlier wins: commas and spaces also occur inside cells.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
ROWS_IN_HEAD = 200
_STRAY_QUOTE = rb'(?m)(?:^|[\t\r]) *"(?!(?:[^"\t\r\n]|"")*+" *(?:[\t\r]|$))'  # begins a cell that it does not enclose

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document

Record = tuple[int, list[str]]  # the line that a row begins on, and its cells


@dataclass
class Sheet:
    path: Path
    form: str  # in words
    head: list[Record]  # the first rows that are not empty
    frame: Callable[..., pd.DataFrame]  # see `delimited`
    separator: str | None = None
    utf8: bytes = b""
    # What some formats declare.
    names: list[str] | None = None
    label: str | None = None
    nominal: Collection[str] = ()
    uncomputed: dict[int | None, int] = field(default_factory=dict)  # by place, a line whose formula has no value

    @cached_property
    def usual_width(self) -> int:
        widths = Counter(len(row) for _, row in self.head)
        return max(widths, key=lambda width: (widths[width], width), default=0)


def decoded(content: bytes, path: Path) -> tuple[bytes, str]:
    """As UTF-8 without the NULs that pad some exports, and the encoding that it had."""
    # An encoding must fit every byte. Guessing from letter frequencies garbles tables, which are mostly digits.
    fit = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "windows-1252"])
    text = fit.unicode_markup
    encoding = str(fit.original_encoding)
    if text is None or fit.contains_replacement_characters or not encoding.startswith(("utf", "windows-1252")):
        raise BadInput(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8.")
    utf8 = fit.markup if encoding == "utf-8" else text.encode()  # spares a copy
    return utf8.replace(b"\0", b""), encoding.upper().replace("WINDOWS", "Windows")


def lines_of(utf8: bytes, start: int = 1) -> io.TextIOWrapper:
    file = io.TextIOWrapper(io.BytesIO(utf8), "utf-8")
    list(islice(file, start - 1))
    return file


def head_of(records: Iterable[Record]) -> list[Record]:
    return list(islice((record for record in records if any(map(str.strip, record[1]))), ROWS_IN_HEAD))


def at_each_separator(path: Path, utf8: bytes, encoding: str, header_line: int | None) -> list[Sheet]:
    """The likeliest first: that which cuts the most rows into equally many cells."""
    declared = re.fullmatch(r'"?sep=([\t;|, ])"?\n?', lines_of(utf8).readline(), re.IGNORECASE)  # Excel's convention
    signs = [declared[1]] if declared else SEPARATORS
    start = header_line or (2 if declared else 1)

    def regularity(sheet: Sheet) -> float:
        return sum(len(row) == sheet.usual_width > 1 for _, row in sheet.head) / (2 if sheet.separator == " " else 1)

    sheets = [delimited(path, utf8, encoding, start, sign, _quote_in(utf8, sign, start)) for sign in signs]
    return sorted(sheets, key=regularity, reverse=True)


def _quote_in(utf8: bytes, sign: str, start: int) -> str:
    """Programs that write tabs seldom quote, and there `"rush" job` is plain text. Empty in that case."""
    if sign != "\t" or b"\t" not in utf8 or not re.search(_STRAY_QUOTE, utf8):
        return '"'
    has_quoted_header = next((line for line in lines_of(utf8, start) if sign in line), "").startswith('"')
    return "" if _each_line_is_a_row(utf8, sign, start) and not has_quoted_header else '"'


def _each_line_is_a_row(utf8: bytes, sign: str, start: int) -> bool:
    """Whether the table is regular when quotation marks mean nothing."""
    lines = dropwhile(lambda line: sign not in line, lines_of(utf8, start))  # titles
    return len({line.count(sign) for line in lines if line.strip()}) == 1


def _has_swallowed_rows(row: list[str], sign: str) -> bool:
    """Whether the lines of a row look like rows themselves, by having numbers in the same places."""
    shape = list(map(is_number, row))
    lines = sign.join(row).splitlines()
    alike = sum(list(map(is_number, line.split(sign))) == shape for line in lines)
    return any(shape) and 2 * alike > len(lines)


def delimited(path: Path, utf8: bytes, form: str, start: int, sign: str, quote: str = '"', escape: Any = None) -> Sheet:
    dialect: dict[str, Any] = {"delimiter": sign, "escapechar": escape, "skipinitialspace": True}
    dialect |= {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}
    spaces_after_quote = re.compile(rf"(?<={quote}) +(?=[{sign}\n]|$)")
    closing = f"{quote} "
    each_line_is_a_row = cache(partial(_each_line_is_a_row, utf8, sign))

    def records(start: int, strict: bool) -> Iterator[Record]:
        """pandas counts no lines, pads a short row and forgives a stray quote. The csv module notices all three."""
        lines = (spaces_after_quote.sub("", line) if closing in line else line for line in lines_of(utf8, start))
        reader = csv.reader(lines, strict=strict, **dialect)
        line = start
        try:
            for row in reader:
                last = start + reader.line_num - 1
                if strict and last > line and (each_line_is_a_row(start) or _has_swallowed_rows(row, sign)):
                    raise BadInput(
                        f"{path}, line {line}: a quotation mark opens a cell that runs on to line {last}, and those "
                        "lines look like rows; close or remove it, or save the table as .xlsx if the cell is right."
                    )
                yield line, row
                line = last + 1
        except csv.Error as error:
            if strict:
                raise BadInput(
                    f"{path}, line {line}: a quotation mark is not closed or is out of place ({error}); "
                    'close it, and write one inside a quoted cell as "".'
                ) from None

    def frame(start: int, width: int, rows: int | None, numeric: Sequence[int] = (), mark: str = "") -> pd.DataFrame:
        """The filled rows from line `start` on, by line and place. Text stays text outside the `numeric` places."""
        lines = array("q")
        empty = set()
        for number, (line, row) in enumerate(records(start, strict=True)):
            if not any(map(str.strip, row)):
                empty.add(number)
            elif len(row) < width or "".join(row[width:]).strip():
                raise BadInput(
                    f"{path}, line {line}: the row that begins {row[0][:40]!r} has {len(row)} cells, and the table "
                    f"{width} columns; complete or delete the row, or quote the cells that hold {SEPARATORS[sign]}."
                )
            else:
                lines.append(line)
            if len(lines) == rows:
                break
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):  # of a word among numbers
            return pd.read_csv(
                lines_of(utf8, start),
                **dialect,
                names=range(width),
                usecols=range(width),
                index_col=False,
                nrows=rows,
                skiprows=empty,
                dtype=dict.fromkeys(set(range(width)) - set(numeric), object),
                decimal={"point": ".", "comma": ","}.get(mark, "\x01"),  # until it is known, a fraction stays text
                na_values=dict.fromkeys(numeric, (*GAPS, *map(str.upper, GAPS), "NaN", "None")),
                keep_default_na=False,
            ).set_axis(np.asarray(lines))

    return Sheet(path, f"{form}, separated by {SEPARATORS[sign]}", head_of(records(start, False)), frame, sign, utf8)
