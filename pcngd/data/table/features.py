"""From a table's columns to a network's inputs, by a plan that is fitted on the training rows and kept as JSON.

The inputs are the standardised numbers, then a flag for each number column with gaps, then the one-hot categories,
then the words of free text.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pcngd.data.limits import MOST_CATEGORIES, check_columns
from pcngd.data.source import Encoded
from pcngd.data.table import words
from pcngd.data.table.amounts import value_of
from pcngd.data.table.cells import category_of, each
from pcngd.data.table.columns import Column, Parts, repeated
from pcngd.data.table.kinds import TEXT
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

FARTHEST = 1e6  # standard deviations; beyond that a value could overflow a network

Entry = dict[str, Any]  # how one column is encoded. Empty if it gives no input
Plan = list[Entry]


def fit_plan(columns: Sequence[Column], training: Parts, fit_numbers: Callable[[str], Entry]) -> Plan:
    """`training` has the text columns of the training rows, and `fit_numbers` takes the name of any other column."""
    plan = []
    empty = []
    for column in columns:
        if column.kind != TEXT:
            entry = fit_numbers(column.name)
        elif column.has_words:
            entry = words.fit(column.name, training)
        else:
            entry = _fit_categories(column.name, training)
        if entry:
            plan.append(
                {"name": column.name, "kind": column.kind, **({"unit": column.unit} if column.unit else {}), **entry}
            )
        else:
            empty.append(column.name)
    if empty:
        notice(f"left out, as the training rows hold no number and no repeated text there: {some_of(empty)}.")
    if not plan:
        raise BadInput(
            "no column is left to learn from; the table needs numbers, categories or text besides its label."
        )
    return plan


def with_median(numbers: np.ndarray) -> Entry:
    """The entry that fills gaps with the median."""
    gaps = np.isnan(numbers)
    if gaps.all():
        return {}
    median = float(np.median(numbers[~gaps]))
    centred = np.where(gaps, 0, numbers - median)  # a constant column gets exactly no deviation
    mean = median + float(centred.mean())
    deviation = float(centred.std())
    return {"fill": median, "mean": mean, "std": deviation if deviation > 1e-100 else 1.0, "flag": bool(gaps.any())}


def _fit_categories(name: str, training: Parts) -> Entry:
    counts = repeated(training, lambda rows: Counter(each(rows[name], category_of, object)))
    if len(counts) > MOST_CATEGORIES:
        notice(f"the column {name!r} has {len(counts):,} categories; the {MOST_CATEGORIES} commonest are told apart.")
    return {"categories": sorted(list(counts)[:MOST_CATEGORIES])} if counts else {}


def places_among(categories: list[str], cells: pd.Series, first_file: int = 0) -> np.ndarray:
    """-1 for none. A new file may write 11 as 11.0, but in the rows of the `first_file` those are two values."""
    places: dict[str | float, int] = {key: at for at, text in enumerate(categories) for key in (text, value_of(text))}
    in_first_file = set(map(category_of, cells.iloc[:first_file].unique()))

    def place(cell: str) -> int:
        text = category_of(cell)
        if text in places or text in in_first_file:
            return places.get(text, -1)
        return places.get(value_of(text), -1)

    return each(cells, place, int)


def encoded(table: pd.DataFrame, plan: Plan, first_file: int = 0) -> Encoded:
    """The `first_file` rows are those that the plan was fitted among."""
    numeric = [entry for entry in plan if entry["kind"] != TEXT]
    columns = [table[entry["name"]].to_numpy() for entry in numeric]
    fill, mean, deviation = (np.array([entry[key] for entry in numeric], float) for key in ("fill", "mean", "std"))
    flagged = np.flatnonzero([entry["flag"] for entry in numeric])
    width = first_category = len(numeric) + len(flagged)
    one_hots = []
    for entry in (entry for entry in plan if "categories" in entry):
        places = places_among(entry["categories"], table[entry["name"]], first_file)
        one_hots.append(np.where(places < 0, -1, width + places).astype(np.int32))
        width += len(entry["categories"])
    texts = {}  # by their first input
    for entry in (entry for entry in plan if "words" in entry):
        texts[width] = words.weights(entry, table[entry["name"]])
        width += len(entry["words"])
    check_columns(width, "with its text encoded, the table", "leave some out with --drop-columns")

    def encode(rows: np.ndarray) -> np.ndarray:
        result = np.zeros((len(rows), width + 1), np.float32)  # unknown categories go to a last, spare place
        numbers = np.array([column[rows] for column in columns]).reshape(len(columns), len(rows)).T
        gaps = np.isnan(numbers)
        result[:, : len(numeric)] = ((np.where(gaps, fill, numbers) - mean) / deviation).clip(-FARTHEST, FARTHEST)
        result[:, len(numeric) : first_category] = gaps[:, flagged]
        for inputs in one_hots:
            result[np.arange(len(rows)), inputs[rows]] = 1
        for start, weights in texts.items():
            result[:, start : start + weights.shape[1]] = weights[rows].toarray()
        return result[:, :-1]

    return Encoded((len(table), width), encode)
