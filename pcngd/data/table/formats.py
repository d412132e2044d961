"""Tells a file's format from its first bytes, and reads those that are no plain text: Excel, Parquet, ARFF, KEEL."""

import io
import re
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pcngd.data.limits import check_unpacked
from pcngd.data.options import DataOptions
from pcngd.data.table.cells import tidy, written
from pcngd.data.table.packed import ZIP, unpacked
from pcngd.data.table.sheet import Sheet, at_each_separator, decoded, delimited, head_of, lines_of
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, choose, is_out_of_memory, notice

UNREAD = (b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\x93NUMPY", b"\x80\x04", b"\x80\x05")  # xls, zstd, npy, pickle
BYTES_IN_CELL = 8
_ARFF = re.compile(rb"(?:\s|%[^\r\n]*[\r\n])*+@relation\b", re.IGNORECASE)
_DECLARATION = re.compile(r"""\s*@(\w+)\s*('(?:\\.|[^'])*'|"[^"]*"|[^\s{]*)\s*(\{?)""")


def sheets_in(path: Path, options: DataOptions, header_line: int | None) -> list[Sheet]:
    """The ways to see a table in this file, the likeliest first."""
    try:
        content = unpacked(path)
        if content.startswith(ZIP):
            return _excel(path, content, options.sheet, header_line)
        if content.startswith(b"PAR1\x15"):
            return [_parquet(path, content)]
    except Exception as error:  # a broken file can make a library raise nearly anything
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or repr(str(error)[:200])
        raise BadInput(f"cannot read {path} ({cause}); check the file, or export the table again.") from None
    if content.startswith(UNREAD):
        raise BadInput(f"{path} is in a binary format that is not read; save the table as .xlsx, Parquet or CSV.")
    content, encoding = decoded(content, path)
    if _ARFF.match(content) and not header_line:
        return [_arff(path, content)]
    return at_each_separator(path, content, encoding, header_line)


def _typed(path: Path, form: str, cells: pd.DataFrame, start: int = 1) -> Sheet:
    """`cells`, by line and place, may be numbers and dates already."""
    records = ((line, list(map(written, row))) for line, *row in cells.loc[start:].itertuples(name=None))
    return Sheet(path, form, head_of(records), lambda start, width, rows, *_: cells.loc[start:].iloc[:rows, :width])


def _excel(path: Path, content: bytes, wanted: str | None, header_line: int | None) -> list[Sheet]:
    size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
    check_unpacked(size, path, "save the table as CSV")
    found = {}
    # openpyxl warns of styles and extensions that it skips.
    with warnings.catch_warnings(action="ignore"), pd.ExcelFile(io.BytesIO(content), engine="openpyxl") as file:
        titles = list(map(str, file.sheet_names))
        for title in [choose(wanted, titles, "sheet")] if wanted else titles:
            extent = (file.book[title].max_row or 0) * (file.book[title].max_column or 0)
            check_unpacked(BYTES_IN_CELL * extent, path, "copy the table alone into a new workbook")
            cells = pd.read_excel(file, title, header=None, dtype=object, keep_default_na=False, na_values=["", " "])
            found[title] = cells.set_axis(cells.index + 1).dropna(how="all")
    if sum(min(cells.shape) > 1 for cells in found.values()) > 1:
        notice(f"{path} has the sheets {some_of(titles)}; one is read, and --sheet chooses another.")
    fullest_first = sorted(found, key=lambda title: -found[title].count().sum())
    return [_typed(path, f"sheet {title!r}", found[title], header_line or 1) for title in fullest_first]


def _parquet(path: Path, content: bytes) -> Sheet:
    from pyarrow import parquet, types

    file = parquet.ParquetFile(io.BytesIO(content))
    about, schema = file.metadata, file.schema_arrow
    stored = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    check_unpacked(max(stored, BYTES_IN_CELL * about.num_rows * about.num_columns), path, "save the table as CSV")
    flat = [field.name for field in schema if not types.is_nested(field.type)]
    if len(flat) < len(schema):
        notice(f"left out, as they hold lists or records: {some_of([n for n in schema.names if n not in flat])}.")
    cells = pd.read_parquet(io.BytesIO(content), columns=flat, read_dictionary=flat)
    cells = cells.reset_index(drop=None in cells.index.names, allow_duplicates=True)
    numbered = cells.set_axis(cells.index + 1).set_axis(range(cells.shape[1]), axis=1)
    return replace(_typed(path, "Parquet", numbered), names=list(map(str, cells.columns)))


def _arff(path: Path, utf8: bytes) -> Sheet:
    """KEEL's format is this one, with `@outputs`."""
    lines = ["\n" if line.lstrip().startswith("%") else line for line in lines_of(utf8)]
    names, nominal, label, start = [], set(), None, len(lines) + 1
    for number, declared in enumerate(map(_DECLARATION.match, lines), start=1):
        if not declared:
            continue
        keyword, name = declared[1].lower(), tidy(declared[2].strip("'\",").replace("\\'", "'"))
        if keyword == "data":
            start = number + 1
            break
        names += [name] * (keyword == "attribute")
        nominal |= {name} if declared[3] else set()
        label = name if keyword.startswith("output") else label
    data = "".join(lines[start - 1 :]).replace("<null>", "?")
    if re.search(r"^ *\{", data, re.MULTILINE):
        raise BadInput(f"{path} is a sparse ARFF file, which is not read; save it as dense ARFF, CSV or LIBSVM.")
    sign, quote = next((sign for sign in ",\t" if sign in data), " "), (re.search("['\"]", data) or "'")[0]
    sheet = delimited(path, ("\n" * (start - 1) + data).encode(), "ARFF", start, sign, quote, "\\")
    return replace(sheet, names=names, label=label if label in names else None, nominal=nominal)
