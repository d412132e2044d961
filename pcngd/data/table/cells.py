"""What a cell's text means: a gap, a number, a date or a word."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import numpy as np

NUMBER, DATE, TEXT = "number", "date", "text"
LARGEST_NUMBER = 1e30  # its square still has room in a float

TEXT_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"}
GAPS = TEXT_GAPS | {"none", "-", "."}  # among numbers and dates
_AS_NAN = dict.fromkeys([*GAPS, *map(str.upper, GAPS), "None"], "nan")


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?", re.ASCII)


GRAMMARS = {"point": _grammar(".", ","), "comma": _grammar(",", ".")}
_WITHOUT_MARKS = {"point": str.maketrans("", "", ", '’"), "comma": str.maketrans(",", ".", ". '’")}
# Such as $12, (12), 12-, 12% and 12 kg.
_DECORATED = re.compile(r"[-+(<>~$€£¥₹ ]{0,3}(?:[a-z]{3} )?\d[\d.,' ]{0,30}[^\d]{0,8}")
_DATE = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][a-z]{3,9}\.?[- ]\d\d(?:\d\d)?|[a-z]{3,9}\.? \d\d?, \d{4})(?:,?[ t]\d.*)?"
)
FEW_CATEGORIES = 10


def tidy(cell: str) -> str:
    """Without the differences that nobody sees: stray spaces, padding, and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", cell.replace("\0", "")).split())


def fold(cell: str) -> str:
    """Also without letter case and typographic variants."""
    return unicodedata.normalize("NFKC", tidy(cell)).casefold().replace("−", "-")


def is_number(folded: str) -> bool:
    return any(grammar.fullmatch(folded) for grammar in GRAMMARS.values())


def kind_of(cells: Sequence[str]) -> str | None:
    """What most of these cells hold; None if all are gaps. A column of numbers with a few words is one of numbers."""
    quick = plain_numbers(cells, "point")
    if quick is not None:
        return None if np.isnan(quick).all() else NUMBER
    counts = Counter(folded for folded in map(fold, cells) if folded not in GAPS)

    def are_most(values: list[str]) -> bool:
        return 2 * len(values) > len(counts) or 2 * sum(map(counts.__getitem__, values)) >= counts.total()

    if not counts:
        return None
    if are_most(list(filter(is_number, counts))):
        return NUMBER
    if are_most(list(filter(_DATE.fullmatch, counts))):
        return DATE
    return NUMBER if len(counts) > FEW_CATEGORIES and are_most(list(filter(_DECORATED.fullmatch, counts))) else TEXT


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first number that can be read in one way only, such as 12,5 or 0.125 (but not 1,234)."""
    for cell in cells:
        folded = fold(cell)
        marks = [mark for mark, grammar in GRAMMARS.items() if grammar.fullmatch(folded)]
        if len(marks) == 1:
            return marks[0]
    return None


def plain_numbers(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """The quick way, for cells that need no tidying. Gaps are NaN."""
    joined = "".join(cells)
    if "_" in joined or (mark == "comma" and "." in joined):  # Python's float would misread these
        return None
    plain = [cell.replace(",", ".") for cell in cells] if mark == "comma" else cells
    try:
        return np.fromiter(map(float, map(_AS_NAN.get, plain, plain)), np.float64, len(cells))
    except ValueError:
        return None


def number(cell: str, mark: str) -> float | None:
    """NaN for a gap, None for what is no number."""
    folded = fold(cell)
    if folded in GAPS:
        return math.nan
    return float(folded.translate(_WITHOUT_MARKS[mark])) if GRAMMARS[mark].fullmatch(folded) else None


def days(cell: str) -> float | None:
    """Since 1970. Only a date with its year first is sure to mean one day."""
    if fold(cell) in GAPS:
        return math.nan
    try:
        moment = datetime.fromisoformat(tidy(cell).replace("/", "-"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    except (ValueError, OverflowError):
        return None
