"""From a table's columns to a network's inputs, by a plan that is fitted on the training rows and kept as JSON.

The inputs are the standardised numbers, then a flag for each number column with gaps, then the one-hot categories.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.limits import check_columns
from pcngd.data.source import Encoded
from pcngd.data.table.cells import NUMBER, TEXT, category_of, each, fold, value_of
from pcngd.data.table.columns import Column
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

MOST_CATEGORIES = 100
FEWEST_ROWS_TO_JUDGE = 20
FARTHEST = 1e6  # standard deviations; beyond that a value could overflow a network
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|row)\W*$|^unnamed)|[a-z]I[dD]$")

Plan = list[dict[str, Any]]  # one entry for each column in use


def fit_plan(table: pd.DataFrame, columns: Sequence[Column], train: np.ndarray, drop: Callable[..., str]) -> Plan:
    """`drop` gives the option that leaves some columns out."""
    plan, empty, identifiers = [], [], []
    for column in columns:
        name, values = column.name, table[column.name].to_numpy()[train]
        if column.kind == TEXT:
            counts = each(pd.Series(values, dtype=object), category_of, object).value_counts()
            entry, is_identifier = _fit_text(name, counts), len(counts) > 0.9 * len(train)
        else:
            entry, is_identifier = _fit_numbers(values), column.kind == NUMBER and _numbers_rows(name, values)
        if is_identifier and len(train) >= FEWEST_ROWS_TO_JUDGE:
            identifiers.append(name)
        elif entry is None:
            empty.append(name)
        if entry is not None:
            plan.append({"name": name, "kind": column.kind, **({"unit": column.unit} if column.unit else {}), **entry})
    if identifiers:
        notice(
            f"the column {some_of(identifiers)} looks like an identifier, which a network can only learn by heart; "
            f"leave it out with {drop(identifiers)}."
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


def _fit_text(name: str, counts: pd.Series) -> dict[str, Any] | None:
    repeated = counts[counts > 1].sort_index().sort_values(ascending=False, kind="stable").index
    if len(repeated) > MOST_CATEGORIES:
        notice(f"the column {name!r} has {len(repeated):,} categories; the {MOST_CATEGORIES} commonest are told apart.")
    return {"categories": sorted(repeated[:MOST_CATEGORIES])} if len(repeated) else None


def _numbers_rows(name: str, numbers: np.ndarray) -> bool:
    """Whole numbers that never repeat, and either run in order, lie close together or are named like an ID."""
    if (numbers != np.round(numbers)).any() or len(np.unique(numbers)) < len(numbers):
        return False
    return bool(_ID_NAME.search(name) or (np.diff(numbers) > 0).all() or np.ptp(numbers) < 2 * len(numbers))


def places_among(categories: list[str], cells: pd.Series, own_rows: int = 0) -> np.ndarray:
    """-1 for none. A new file may write 11 as 11.0, but in the training file's `own_rows` those are two values."""
    places: dict[str | float, int] = {key: at for at, text in enumerate(categories) for key in (text, value_of(text))}
    own = set(map(category_of, cells.iloc[:own_rows].unique()))

    def place(cell: str) -> int:
        text = category_of(cell)
        return places.get(text, -1 if text in own else places.get(value_of(text), -1))

    return np.asarray(each(cells, place, int))


def encoded(table: pd.DataFrame, plan: Plan, own_rows: int = 0) -> Encoded:
    numeric = [entry for entry in plan if entry["kind"] != TEXT]
    columns = [table[entry["name"]].to_numpy() for entry in numeric]
    fill, mean, deviation = (np.array([entry[key] for entry in numeric], float) for key in ("fill", "mean", "std"))
    flagged = np.flatnonzero([entry["flag"] for entry in numeric])
    width = first_category = len(numeric) + len(flagged)
    one_hots = []
    for entry in (entry for entry in plan if entry["kind"] == TEXT):
        places = places_among(entry["categories"], table[entry["name"]], own_rows)
        one_hots.append(np.where(places < 0, -1, width + places).astype(np.int32))
        width += len(entry["categories"])
    check_columns(width, "with its text encoded, the table", "leave some out with --drop-columns")

    def encode(rows: np.ndarray) -> np.ndarray:
        result = np.zeros((len(rows), width + 1), np.float32)  # unknown categories go to a last, spare place
        numbers = np.array([column[rows] for column in columns]).reshape(len(columns), len(rows)).T
        gaps = np.isnan(numbers)
        result[:, : len(numeric)] = ((np.where(gaps, fill, numbers) - mean) / deviation).clip(-FARTHEST, FARTHEST)
        result[:, len(numeric) : first_category] = gaps[:, flagged]
        for inputs in one_hots:
            result[np.arange(len(rows)), inputs[rows]] = 1
        return result[:, :-1]

    return Encoded((len(table), width), encode)
