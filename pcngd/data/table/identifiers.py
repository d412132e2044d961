"""Telling identifiers and row numbers, which a network can only learn by heart, from measurements and free text."""

import re

import numpy as np

from pcngd.data.file_names import words_in

MANY_IDENTITIES = 30  # fewer may be the kinds of something, as in `type_id`
NEARLY_ALL = 0.9
ID_WORDS = {"id", "ids", "idx", "uid", "uuid", "guid", "identifier", "unnamed"}
# These also end the names of measurements, such as an air quality index.
NUMBERING_WORDS = {"index", "key", "no", "nr", "nbr", "num", "number", "row", "serial"}
FEWEST_WORDS = 2.5  # in an average cell of free text
IDEOGRAPHS = "\u3040-\u9fff"  # Chinese and Japanese have no spaces, so each character counts as a word


def is_named_as_identifier(name: str, values: np.ndarray) -> bool:
    """Even if it repeats, as a patient's number does."""
    words = words_in(name)
    if name.lower() not in ("index", "level_0") and not ID_WORDS & {*words[:1], *words[-1:]}:
        return False
    return len(np.unique(values)) >= min(MANY_IDENTITIES, NEARLY_ALL * len(values))


def is_mostly_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) > NEARLY_ALL * len(values)


def numbers_rows(name: str, numbers: np.ndarray, rows: float) -> bool:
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
        if leaves_out_none or np.mean(steps == 1) >= NEARLY_ALL:
            return True
    return bool(NUMBERING_WORDS & set(words_in(name)[-1:])) and is_mostly_distinct(numbers)


def is_free_text(cells: np.ndarray, most_categories: int) -> bool:
    """Several words in a cell, and too many different cells for categories."""
    distinct = [cell for cell in dict.fromkeys(cells) if cell.strip()]
    if len(distinct) <= min(most_categories, np.count_nonzero(cells) / 2):
        return False
    some = distinct[:: 1 + len(distinct) // 1000]
    return len(re.findall(rf"[{IDEOGRAPHS}]|[^\s{IDEOGRAPHS}]+", " ".join(some))) >= FEWEST_WORDS * len(some)
