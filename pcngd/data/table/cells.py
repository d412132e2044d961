"""A cell as text: how it is written, which differences do not count, and what stands for a gap."""

import unicodedata
from collections.abc import Callable
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

TEXT_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"}
SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
# Among numbers, dates and times. In text, `none` may well be a category.
GAPS = TEXT_GAPS | SPREADSHEET_ERRORS | {"none", "-", ".", "-nan"}

LARGEST_NUMBER = 1e30  # its square still has room in a float
UNREADABLE = 1e300  # the value of a cell that does not fit its column


def written(cell: Any) -> str:
    """A typed cell, as a CSV file would have it."""
    if isinstance(cell, str):
        return cell
    if pd.isna(cell):
        return ""
    if isinstance(cell, datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    return str(cell).removesuffix(".0")


def tidy(cell: str) -> str:
    """Without the differences that nobody sees: stray spaces, padding, and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", cell.replace("\0", "")).split())


def fold(cell: Any) -> str:
    """Also without letter case and typographic variants."""
    return unicodedata.normalize("NFKC", tidy(written(cell))).casefold().replace("−", "-")


def category_of(cell: Any) -> str:
    """Also without a closing period. A gap is the empty category."""
    folded = fold(cell)
    if folded in TEXT_GAPS:
        return ""
    return folded.removesuffix(".") or folded


def each(cells: Any, function: Callable[[Any], Any], dtype: type = float) -> np.ndarray:
    """The function's value for every cell, with one call for all that are equal."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    values: np.ndarray = np.array([function(cell) for cell in distinct], dtype)[codes]
    return values
