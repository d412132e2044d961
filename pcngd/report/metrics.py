"""Turns `metrics.jsonl` into checked arrays."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.report.statistics import Array
from pcngd.runs.files import METRICS, Row

SPLITS = ("train", "valid", "test")
FIRST_COSINES, CONFUSION = "grad/cosine[0]", "test/confusion"
SHARE, ANY = (-1e-6, 1 + 1e-6), (-1e308, 1e308)


@dataclass(frozen=True)
class Column:
    by_class: bool = False
    limits: tuple[float, float] = ANY
    required: bool = False


COLUMNS = {
    **{f"{split}/loss": Column(by_class=True, required=True) for split in SPLITS},
    **{f"{split}/recall": Column(by_class=True, limits=SHARE, required=True) for split in SPLITS},
    **{
        f"{split}/{key}": Column(limits=SHARE, required=True)
        for split in SPLITS
        for key in ("accuracy", "macro_recall")
    },
    **{f"test/{key}": Column(limits=SHARE) for key in ("macro_average_precision", "macro_roc_auc")},
    **{key: Column() for key in ("epoch", "seconds", "examples")},
    **{key: Column(by_class=True) for key in ("grad/norm", "grad/projection", FIRST_COSINES)},
}
MATRIX_START = re.compile(rb'/(?:cosine|confusion)": (?=\[\[)')
NUMBERS = b"0123456789.e+- nul"


class Unusable(ValueError):
    """The message says what is wrong with a run's files."""


@dataclass(frozen=True)
class Metrics:
    steps: tuple[int, ...]
    curves: dict[str, Array]  # by step, then by class where the measure has classes
    confusion: Array  # on the test split, at the last step


def read_metrics(folder: Path, classes: int) -> Metrics:
    try:
        rows, last_line = _rows(folder / METRICS, classes)
    except OSError as error:
        raise Unusable(f"{METRICS} cannot be read ({error.strerror})") from None
    if not rows:
        raise Unusable(f"{METRICS} holds no measurement")
    for row in rows:
        cosines = row.get("grad/cosine")
        row[FIRST_COSINES] = cosines[0] if isinstance(cosines, list) and cosines else cosines
    curves = {}
    for key, column in COLUMNS.items():
        if column.required and not all(key in row for row in rows):
            raise Unusable(f"{METRICS} lacks {key}")
        curves[key] = _array(key, [row.get(key) for row in rows], classes if column.by_class else None, column.limits)
    confusion = _parse(last_line, len(rows)).get(CONFUSION) or [None] * classes
    if not isinstance(confusion, list) or len(confusion) != classes:
        raise Unusable(f"{METRICS}: {CONFUSION} does not have {classes} rows")
    return Metrics(tuple(row["step"] for row in rows), curves, _array(CONFUSION, confusion, classes, (0, ANY[1])))


def _rows(path: Path, classes: int) -> tuple[list[Row], bytes]:
    rows: list[Row] = []
    last_line = b""
    skeleton = b"[" + b",".join([b"[" + b"," * (classes - 1) + b"]"] * min(classes, 1024)) + b"]"
    with path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                break  # cut short by a crash
            row = _parse(b"".join(_with_first_rows_only(line, skeleton)), number)
            if type(row.get("step")) is not int or not (rows[-1]["step"] if rows else -1) < row["step"] < 2**63:
                raise Unusable(f"{METRICS}: line {number} is not the next measurement")
            rows.append(row)
            last_line = line
    return rows, last_line


def _with_first_rows_only(line: bytes, skeleton: bytes) -> Iterator[bytes]:
    """With 100 classes the matrices are 95% of a line, and parsing them would be most of a report's time."""
    done = 0
    while found := MATRIX_START.search(line, done):
        start = found.end()
        next_key = line.find(b'"', start)
        end = line.rfind(b"]]", start, len(line) if next_key < 0 else next_key) + 2
        if end < start or line[start:end].translate(None, NUMBERS) != skeleton:
            break  # not a square of numbers: the JSON parser shall judge it
        yield line[done : line.index(b"]", start) + 1] + b"]"
        done = end
    yield line[done:]


def _parse(line: bytes, number: int) -> Row:
    try:
        row = json.loads(line, parse_constant=lambda _: math.inf)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise Unusable(f"{METRICS}: line {number} is not a JSON object")
    return row


def _array(key: str, values: list[Any], width: int | None, limits: tuple[float, float]) -> Array:
    if width is not None:
        values = [[None] * width if value is None else value for value in values]
        if not all(isinstance(value, list) and len(value) == width for value in values):
            raise Unusable(f"{METRICS}: {key} does not have one value for each of the {width} classes")
    if not set(map(type, values if width is None else chain.from_iterable(values))) <= {int, float, type(None)}:
        raise Unusable(f"{METRICS}: {key} holds something other than numbers")
    try:
        array = np.array(values, dtype=float)
    except OverflowError:
        array = np.array([math.inf])
    if ((array < limits[0]) | (array > limits[1])).any():
        raise Unusable(f"{METRICS}: {key} holds an impossible value")
    return array
