"""Turns `metrics.jsonl` into checked arrays."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.report.statistics import Array, mean_of_known
from pcngd.store.files import METRICS
from pcngd.store.measures import Row

SPLITS = ("train", "valid", "test")
FIRST_COSINES, CONFUSION = "grad/cosine[0]", "test/confusion"
MEAN_DOMAIN, WORST_DOMAIN, BYTES = "test/mean_domain_accuracy", "test/worst_domain_accuracy", "comm/bytes"
SHARE, NOT_NEGATIVE, ANY = (-1e-6, 1 + 1e-6), (0, 1e308), (-1e308, 1e308)
CLASSES, CLIENTS, TRAIN_DOMAINS, TEST_DOMAINS = "classes", "clients", "training domains", "test domains"
Sizes = Mapping[str, int]  # how many classes a run has, and how many clients or domains if it has any


@dataclass(frozen=True)
class Column:
    by: str | None = None  # what it has one value for
    limits: tuple[float, float] = ANY
    required: bool = False


COLUMNS = {
    **{f"{split}/loss": Column(CLASSES, required=True) for split in SPLITS},
    **{f"{split}/recall": Column(CLASSES, limits=SHARE, required=True) for split in SPLITS},
    **{
        f"{split}/{key}": Column(limits=SHARE, required=True)
        for split in SPLITS
        for key in ("accuracy", "macro_recall")
    },
    **{f"test/{key}": Column(limits=SHARE) for key in ("macro_average_precision", "macro_roc_auc")},
    **{key: Column() for key in ("epoch", "seconds", "examples")},
    **{key: Column(CLASSES) for key in ("grad/norm", "grad/projection", FIRST_COSINES)},
}
TOTALS = ("round", "comm/bytes_up", "comm/bytes_down", "comm/seconds")
CLIENT_COLUMNS = {
    **{key: Column(limits=NOT_NEGATIVE, required=True) for key in TOTALS},
    **{f"clients/{key}": Column(limits=NOT_NEGATIVE) for key in ("drift", "selected", "answered")},
    "clients/worst_accuracy": Column(limits=SHARE),
    "privacy/epsilon": Column(limits=NOT_NEGATIVE),
}
DOMAIN_COLUMNS = {
    "test/domain_accuracy": Column(TEST_DOMAINS, SHARE, required=True),
    **{f"{split}/domain_accuracy": Column(TRAIN_DOMAINS, SHARE) for split in ("train", "valid")},
}
# Only the last measurement's are shown, and with many clients they are nearly all of a line.
CLIENT_LISTS = re.compile(rb'"clients/(?:accuracy|test_accuracy|recall)": \[[][0-9.e+\- nul,]*\]')
MATRIX_START = re.compile(rb'/(?:cosine|confusion)": (?=\[\[)')
NUMBERS = b"0123456789.e+- nul"


class Unusable(ValueError):
    """The message says what is wrong with a run's files."""


@dataclass(frozen=True)
class Metrics:
    steps: tuple[int, ...]
    curves: dict[str, Array]  # by step, then by class or domain where the measure has them
    confusion: Array  # on the test split, at the last step
    by_client: dict[str, Array]  # `accuracy`, `test_accuracy`, and `recall` by class, at the last step


def read_metrics(folder: Path, sizes: Sizes) -> Metrics:
    try:
        rows, last_line = _rows(folder / METRICS, sizes)
    except OSError as error:
        raise Unusable(f"{METRICS} cannot be read ({error.strerror})") from None
    if not rows:
        raise Unusable(f"{METRICS} holds no measurement")
    for row in rows:
        cosines = row.get("grad/cosine")
        row[FIRST_COSINES] = cosines[0] if isinstance(cosines, list) and cosines else cosines
    curves, last = _curves(rows, sizes), _parse(last_line, len(rows))
    confusion = _matrix(last, CONFUSION, sizes[CLASSES], sizes, NOT_NEGATIVE)
    by_client = {}
    if CLIENTS in sizes:
        by_client["recall"] = _matrix(last, "clients/recall", sizes[CLIENTS], sizes, SHARE)
        for name in ("accuracy", "test_accuracy"):
            (by_client[name],) = _array(f"clients/{name}", [last.get(f"clients/{name}")], Column(CLIENTS, SHARE), sizes)
    return Metrics(tuple(row["step"] for row in rows), curves, confusion, by_client)


def _curves(rows: list[Row], sizes: Sizes) -> dict[str, Array]:
    columns = COLUMNS | (CLIENT_COLUMNS if CLIENTS in sizes else {}) | (DOMAIN_COLUMNS if TEST_DOMAINS in sizes else {})
    curves = {}
    for key, column in columns.items():
        if column.required and not all(key in row for row in rows):
            raise Unusable(f"{METRICS} lacks {key}")
        curves[key] = _array(key, [row.get(key) for row in rows], column, sizes)
    if CLIENTS in sizes:
        if unknown := [key for key in TOTALS if np.isnan(curves[key]).any()]:
            raise Unusable(f"{METRICS}: {unknown[0]} is null")
        curves[BYTES] = curves["comm/bytes_up"] + curves["comm/bytes_down"]
    if TEST_DOMAINS in sizes:
        curves[MEAN_DOMAIN] = mean_of_known(curves["test/domain_accuracy"], 1)
        curves[WORST_DOMAIN] = np.fmin.reduce(curves["test/domain_accuracy"], axis=1)
    return curves


def _matrix(row: Row, key: str, height: int, sizes: Sizes, limits: tuple[float, float]) -> Array:
    matrix = row.get(key)
    if not matrix:
        return np.broadcast_to(math.nan, (height, sizes[CLASSES]))
    if not isinstance(matrix, list) or len(matrix) != height:
        raise Unusable(f"{METRICS}: {key} does not have {height} rows")
    return _array(key, matrix, Column(CLASSES, limits), sizes)


def _rows(path: Path, sizes: Sizes) -> tuple[list[Row], bytes]:
    rows: list[Row] = []
    last_line, classes = b"", sizes[CLASSES]
    skeleton = b"[" + b",".join([b"[" + b"," * (classes - 1) + b"]"] * min(classes, 1024)) + b"]"
    with path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                break  # cut short by a crash
            needed = CLIENT_LISTS.sub(b'"": null', line) if CLIENTS in sizes else line
            row = _parse(b"".join(_with_first_rows_only(needed, skeleton)), number)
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


def _array(key: str, values: list[Any], column: Column, sizes: Sizes) -> Array:
    width, limits = sizes[column.by] if column.by else None, column.limits
    if width is not None:
        values = [[None] * width if value is None else value for value in values]
        if not all(isinstance(value, list) and len(value) == width for value in values):
            raise Unusable(f"{METRICS}: {key} does not have one value for each of the {width} {column.by}")
    if not set(map(type, values if width is None else chain.from_iterable(values))) <= {int, float, type(None)}:
        raise Unusable(f"{METRICS}: {key} holds something other than numbers")
    try:
        array = np.array(values, dtype=float)
    except OverflowError:
        array = np.array([math.inf])
    if ((array < limits[0]) | (array > limits[1])).any():
        raise Unusable(f"{METRICS}: {key} holds an impossible value")
    return array
