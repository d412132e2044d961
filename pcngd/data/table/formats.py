"""Tells a file's format from its first bytes, and reads those that are no plain text: Excel, Parquet, JSON, ARFF."""

import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd

from pcngd.data.file_names import unpacked_name
from pcngd.data.limits import check_unpacked
from pcngd.data.options import DataOptions
from pcngd.data.signatures import format_of
from pcngd.data.table.cells import tidy, written
from pcngd.data.table.packed import ZIP, unpacked
from pcngd.data.table.sheet import Sheet, at_each_separator, decoded, delimited, head_of, lines_of
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, choose, is_out_of_memory, notice

_JSON = re.compile(rb'\s*(?:\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:')
BYTES_IN_CELL = 8
JSON_HOW = "write one object on each line, as pandas does with to_json(orient='records', lines=True)"
_ARFF = re.compile(rb"(?:\s|%[^\r\n]*[\r\n])*+@relation\b", re.IGNORECASE)
_DECLARATION = re.compile(r"""\s*@(\w+)\s*('(?:\\.|[^'])*'|"[^"]*"|[^\s{]*)\s*(\{?)""")


def sheets_of_splits(paths: Mapping[str, Path], options: DataOptions) -> dict[str, list[Sheet]]:
    """--header-line is for the training file. In the others, its column names show the header."""
    header_lines = {"train": options.header_line}
    return {split: sheets_in(path, options, header_lines.get(split)) for split, path in paths.items()}


def sheets_in(path: Path, options: DataOptions, header_line: int | None) -> list[Sheet]:
    """The ways to see a table in this file, the likeliest first."""
    try:
        content = unpacked(path)
        if form := format_of(content):
            raise BadInput(f"{path} is {form}, and is not read as a table; save it as .xlsx, Parquet or CSV.")
        if content.startswith(ZIP):
            return _excel(path, content, options.sheet, header_line)
        if content.startswith(b"PAR1\x15"):
            return [_parquet(path, content)]
    except Exception as error:  # a broken file can make a library raise nearly anything
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or repr(str(error)[:200])
        raise BadInput(f"cannot read {path} ({cause}); check the file, or export the table again.") from None
    if not content.strip():
        raise BadInput(f"{path} is empty; export the table again.")
    content, encoding = decoded(content, path)
    if _JSON.match(content) or unpacked_name(path).suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return [_json(path, content)]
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
    uncomputed = _uncomputed(content, found)
    sheets = {title: _typed(path, f"sheet {title!r}", found[title], header_line or 1) for title in fullest_first}
    return [replace(sheet, uncomputed=uncomputed.get(title, {})) for title, sheet in sheets.items()]


def _uncomputed(content: bytes, titles: Iterable[str]) -> dict[str, dict[int | None, int]]:
    """By sheet and place, the last line whose formula has no stored value. A script that writes one computes none."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not any(b"</f>" in archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            return {}
        asks_for_calculation = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    found = {}
    with warnings.catch_warnings(action="ignore"):
        books = [load_workbook(io.BytesIO(content), read_only=True, data_only=values) for values in (False, True)]
        for title in titles:
            cells = zip(*(chain.from_iterable(book[title].rows) for book in books), strict=True)
            results = [result for formula, result in cells if formula.data_type == "f"]
            # XlsxWriter stores 0 for every formula. An empty text is a result, and has another type.
            if not asks_for_calculation or any(result.value for result in results):
                results = [result for result in results if result.value is None and result.data_type == "n"]
            found[title] = {result.column - 1: result.row for result in results}
    return found


def _json(path: Path, utf8: bytes) -> Sheet:
    """An object on each line, or one list of objects. Those within an object give columns such as `user.age`."""
    is_list = bool(re.match(rb"\s*\[\s*\{", utf8))
    records = {}
    for number, line in enumerate([utf8.decode()] if is_list else lines_of(utf8), start=1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", 1) if is_list else number
            raise BadInput(f"{path}, line {where}: this is no whole JSON value; {JSON_HOW}.") from None
    if is_list:
        records = dict(enumerate(records[1], start=1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise BadInput(f"{path}, line {number}: this is no JSON object; {JSON_HOW}.")
    if len(records) <= 1 and all(isinstance(value, list | dict) for row in records.values() for value in row.values()):
        raise BadInput(f"{path} is one JSON object, not a table's rows; {JSON_HOW}.")
    cells = pd.json_normalize(list(records.values())).set_axis(list(records))
    # The last column may be taken for the label, so a key that only some objects have does not come last.
    ((usual_keys, _),) = Counter(map(tuple, records.values())).most_common(1)
    places = {key: place for place, key in enumerate(usual_keys)}
    cells = cells[sorted(cells, key=lambda name: places.get(name, places.get(name.partition(".")[0], -1)))]
    nested = [name for name in cells if cells[name].dtype == object and list in set(map(type, cells[name]))]
    if nested:
        notice(f"left out, as they hold lists: {some_of(nested)}.")
    return with_names(path, "JSON", cells.drop(columns=nested))


def with_names(path: Path, form: str, cells: pd.DataFrame) -> Sheet:
    return replace(_typed(path, form, cells.set_axis(range(cells.shape[1]), axis=1)), names=list(map(str, cells)))


def _parquet(path: Path, content: bytes) -> Sheet:
    from pyarrow import parquet, types

    file = parquet.ParquetFile(io.BytesIO(content))
    about = file.metadata
    schema = file.schema_arrow
    stored = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    check_unpacked(max(stored, BYTES_IN_CELL * about.num_rows * about.num_columns), path, "save the table as CSV")
    flat = [field.name for field in schema if not types.is_nested(field.type)]
    if len(flat) < len(schema):
        notice(f"left out, as they hold lists or records: {some_of([n for n in schema.names if n not in flat])}.")
    cells = pd.read_parquet(io.BytesIO(content), columns=flat, read_dictionary=flat)
    cells = cells.reset_index(drop=None in cells.index.names, allow_duplicates=True)
    return with_names(path, "Parquet", cells.set_axis(cells.index + 1))


def _arff(path: Path, utf8: bytes) -> Sheet:
    """KEEL's format is this one, with `@outputs`."""
    lines = ["\n" if line.lstrip().startswith("%") else line for line in lines_of(utf8)]
    names = []
    nominal = set()
    label = None
    start = len(lines) + 1
    for number, declared in enumerate(map(_DECLARATION.match, lines), start=1):
        if not declared:
            continue
        keyword = declared[1].lower()
        name = tidy(declared[2].strip("'\",").replace("\\'", "'"))
        if keyword == "data":
            start = number + 1
            break
        if keyword == "attribute":
            names.append(name)
        if declared[3]:
            nominal.add(name)
        if keyword.startswith("output"):
            label = name
    data = "".join(lines[start - 1 :]).replace("<null>", "?")
    if re.search(r"^ *\{", data, re.MULTILINE):
        raise BadInput(f"{path} is a sparse ARFF file, which is not read; save it as dense ARFF, CSV or LIBSVM.")
    sign = next((sign for sign in ",\t" if sign in data), " ")
    quote = (re.search("['\"]", data) or "'")[0]
    sheet = delimited(path, ("\n" * (start - 1) + data).encode(), "ARFF", start, sign, quote, "\\")
    return replace(sheet, names=names, label=label if label in names else None, nominal=nominal)
