"""Telling identifiers and row numbers, which a network can only learn by heart, from measurements and free text."""

import re

import numpy as np

from pcngd.data.file_names import words_in
from pcngd.data.limits import MOST_CATEGORIES
from pcngd.data.table.columns import Column
from pcngd.data.table.kinds import NUMBER, TEXT

IDENTIFIER = "identifier"
SHARED = "shared by several rows"
WORDS = "free text"
FEWEST_VALUES = 8
MANY_IDENTITIES = 30  # fewer may be the kinds of something, as in `type_id`
NEARLY_ALL = 0.9
ID_WORDS = {"id", "ids", "idx", "uid", "uuid", "guid", "identifier", "unnamed"}
# These also end the names of measurements, such as an air quality index.
NUMBERING_WORDS = {"index", "key", "no", "nr", "nbr", "num", "number", "row", "serial"}
FEWEST_WORDS = 2.5  # in an average cell of free text
IDEOGRAPHS = "\u3040-\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word


def verdicts(column: Column, cells: np.ndarray, values: np.ndarray, rows: float) -> list[str]:
    """From the first of a part's `rows`. `values` are its `cells` as numbers, with NaN for gaps."""
    values = values[~np.isnan(values)]
    is_whole = column.kind == NUMBER and (values == np.round(values)).all()
    if len(values) < FEWEST_VALUES or not (is_whole or column.kind == TEXT):
        return []
    if column.kind == TEXT and _is_free_text(cells):
        return [WORDS]
    if _is_named_as_identifier(column.name, values):
        return [IDENTIFIER] if _is_mostly_distinct(values) else [IDENTIFIER, SHARED]
    if column.kind == TEXT:
        is_identifier = _is_mostly_distinct(values) and 2 * len(values) > len(cells)
        return [IDENTIFIER, WORDS] if is_identifier else []  # words, should it be kept
    return [IDENTIFIER] if _numbers_rows(column.name, values, rows) else []


def _is_named_as_identifier(name: str, values: np.ndarray) -> bool:
    """Even if it repeats, as a patient's number does."""
    words = words_in(name)
    if name.lower() not in ("index", "level_0") and not ID_WORDS & {*words[:1], *words[-1:]}:
        return False
    return len(np.unique(values)) >= min(MANY_IDENTITIES, NEARLY_ALL * len(values))


def _is_mostly_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) > NEARLY_ALL * len(values)


def _numbers_rows(name: str, numbers: np.ndarray, rows: float) -> bool:
    """Whether these whole numbers count things. They are the first of `rows`, in the file's order."""
    distinct = len(np.unique(numbers))
    steps = np.diff(numbers)
    if distinct == len(numbers):
        runs_in_order = max(np.mean(steps > 0), np.mean(steps < 0)) >= NEARLY_ALL
        if runs_in_order or np.ptp(numbers) < 2 * rows:
            return True
    # A count that starts again, where several files were joined.
    if distinct > max(MANY_IDENTITIES + 1, len(numbers) / 10):
        leaves_out_none = distinct == np.ptp(numbers) + 1 and distinct > len(numbers) / 2
        only_counts = ((steps == 1) | (numbers[1:] <= 1)).all() and numbers.min() >= 0
        if leaves_out_none or only_counts:
            return True
    return bool(NUMBERING_WORDS & set(words_in(name)[-1:])) and _is_mostly_distinct(numbers)


def _is_free_text(cells: np.ndarray) -> bool:
    """Several words in a cell, and too many different cells for categories."""
    distinct = [cell for cell in dict.fromkeys(cells) if cell.strip()]
    if len(distinct) <= min(MOST_CATEGORIES, np.count_nonzero(cells) / 2):
        return False
    some = distinct[:: 1 + len(distinct) // 1000]
    return len(re.findall(rf"[{IDEOGRAPHS}]|[^\s{IDEOGRAPHS}]+", " ".join(some))) >= FEWEST_WORDS * len(some)
