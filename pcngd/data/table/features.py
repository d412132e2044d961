"""From a table's columns to a network's inputs, by a plan that is fitted on the training rows and kept as JSON.

The inputs are the standardised numbers, then a flag for each number column with gaps, then the one-hot categories.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pcngd.data.limits import check_columns
from pcngd.data.source import Encoded
from pcngd.data.table.cells import NUMBER, TEXT, TEXT_GAPS, fold
from pcngd.data.table.columns import Column
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

MOST_CATEGORIES = 100
FEWEST_ROWS_TO_JUDGE = 20
FARTHEST = 1e6  # standard deviations; beyond that a value could overflow a network
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|row)\W*$|^unnamed)|[a-z]I[dD]$")

Plan = list[dict[str, Any]]  # one entry for each column in use


class Values:
    """All rows of some columns: the numbers in one matrix, and each text column's categories and codes."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self.kinds = {column.name: column.kind for column in columns}
        self.places = {name: place for place, name in enumerate(n for n, kind in self.kinds.items() if kind != TEXT)}
        self.numbers = np.empty((rows, len(self.places)))
        self.texts: dict[str, tuple[list[str], np.ndarray]] = {}
        for column in columns:
            if column.kind == TEXT:
                folded = [
                    "" if text in TEXT_GAPS else text.removesuffix(".") or text for text in map(fold, column.codes)
                ]
                numbering = {text: code for code, text in enumerate(sorted(set(folded)))}
                codes = np.array([numbering[text] for text in folded], np.int32)[column.take_values()]
                self.texts[column.name] = list(numbering), codes
            else:
                self.numbers[:, self.places[column.name]] = column.take_values()


def fit_plan(values: Values, train: np.ndarray) -> Plan:
    plan, empty, identifiers = [], [], []
    for name, kind in values.kinds.items():
        if kind == TEXT:
            categories, codes = values.texts[name]
            counts = np.bincount(codes[train], minlength=len(categories))
            entry = _fit_text(name, categories, counts)
            is_identifier = bool(np.count_nonzero(counts) > 0.9 * len(train))
        else:
            numbers = values.numbers[:, values.places[name]][train]
            entry = _fit_numbers(numbers)
            is_identifier = kind == NUMBER and _numbers_rows(name, numbers)
        if is_identifier and len(train) >= FEWEST_ROWS_TO_JUDGE:
            identifiers.append(name)
        elif entry is None:
            empty.append(name)
        if entry is not None:
            plan.append({"name": name, "kind": kind, **entry})
    if identifiers:
        notice(
            f"the column {some_of(identifiers)} looks like an identifier, which a network can only learn by heart; "
            "leave it out with --drop-columns."
        )
    if empty:
        notice(f"left out, as the training rows hold no number and no repeated text there: {some_of(empty)}.")
    if not plan:
        raise BadInput("no column is left to learn from; the table needs numbers or categories besides its label.")
    return sorted(plan, key=lambda entry: _natural(entry["name"]))  # so that the file's order changes nothing


def _natural(name: str) -> str:
    """Sorts x2 before x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), fold(name))


def _fit_numbers(numbers: np.ndarray) -> dict[str, Any] | None:
    gaps = np.isnan(numbers)
    if gaps.all():
        return None
    median = float(np.median(numbers[~gaps]))
    centred = np.where(gaps, 0, numbers - median)  # a constant column gets exactly no deviation
    mean, deviation = median + float(centred.mean()), float(centred.std())
    return {"fill": median, "mean": mean, "std": deviation if deviation > 1e-100 else 1.0, "flag": bool(gaps.any())}


def _fit_text(name: str, categories: list[str], counts: np.ndarray) -> dict[str, Any] | None:
    repeated = int((counts > 1).sum())
    if repeated > MOST_CATEGORIES:
        notice(f"the column {name!r} has {repeated:,} categories; only the {MOST_CATEGORIES} commonest are told apart.")
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(repeated, MOST_CATEGORIES)])
    return {"categories": [categories[code] for code in kept]} if repeated else None


def _numbers_rows(name: str, numbers: np.ndarray) -> bool:
    """Whole numbers that never repeat, and either run in order, lie close together or are named like an ID."""
    if (numbers != np.round(numbers)).any() or len(np.unique(numbers)) < len(numbers):
        return False
    return bool(_ID_NAME.search(name) or (np.diff(numbers) > 0).all() or np.ptp(numbers) < 2 * len(numbers))


def encoded(values: Values, plan: Plan) -> Encoded:
    numeric = [entry for entry in plan if entry["kind"] != TEXT]
    places = np.array([values.places[entry["name"]] for entry in numeric], int)
    fill, mean, deviation = (np.array([entry[key] for entry in numeric], float) for key in ("fill", "mean", "std"))
    flagged = np.flatnonzero([entry["flag"] for entry in numeric])
    width = first_category = len(numeric) + len(flagged)
    one_hots = []
    for entry in plan:
        if entry["kind"] == TEXT:
            categories, codes = values.texts[entry["name"]]
            inputs = {category: width + index for index, category in enumerate(entry["categories"])}
            one_hots.append((codes, np.array([inputs.get(category, -1) for category in categories])))
            width += len(inputs)
    check_columns(width, "with its text encoded, the table", "leave some out with --drop-columns")

    def encode(rows: np.ndarray) -> np.ndarray:
        result = np.zeros((len(rows), width + 1), np.float32)  # unknown categories go to a last, spare place
        numbers = values.numbers.take(rows, axis=0).take(places, axis=1)
        gaps = np.isnan(numbers)
        result[:, : len(numeric)] = ((np.where(gaps, fill, numbers) - mean) / deviation).clip(-FARTHEST, FARTHEST)
        result[:, len(numeric) : first_category] = gaps[:, flagged]
        for codes, input_of_code in one_hots:
            result[np.arange(len(rows)), input_of_code[codes[rows]]] = 1
        return result[:, :-1]

    return Encoded((len(values.numbers), width), encode)
