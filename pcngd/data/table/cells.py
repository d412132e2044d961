"""What a cell means: a gap, a number, a date or a word."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

NUMBER, DATE, TEXT = "number", "date", "text"
LARGEST_NUMBER = 1e30  # its square still has room in a float
UNREADABLE = math.inf

TEXT_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"}
GAPS = TEXT_GAPS | {"none", "-", ".", "-nan"}  # among numbers and dates
FEW_CATEGORIES, FEW_UNITS = 10, 3
CURRENCIES = {*"$€£¥₹"}


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?")


GRAMMARS = {"point": _grammar(".", ","), "comma": _grammar(",", ".")}
_WITHOUT_MARKS = {"point": str.maketrans("", "", ", '’"), "comma": str.maketrans(",", ".", ". '’")}
# Such as $12, (12), 12-, 12% and 12 kg.
_DECORATED = re.compile(r"[-+(<>~$€£¥₹ ]{0,3}(?:[a-z]{3} )?\d[\d.,' ]{0,30}[^\d]{0,8}")
_WITH_UNIT = re.compile(r"([-+(]?) ?([$€£¥₹]|[a-z]{3} )? ?([-(]?)([\d.,' ]*\d) ?([^\d .,()+-][^\d)]*)?\)?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(?:\d\d)?|{_MONTH} \d\d?, \d{{4}})(?:,?[ t](\d.*))?"
)
ORDERS = {"day-first": "%d %m", "month-first": "%m %d"}


def written(cell: Any) -> str:
    """A typed cell, as a CSV file would have it."""
    if isinstance(cell, str):
        return cell
    if pd.isna(cell):
        return ""
    return cell.isoformat().removesuffix("T00:00:00") if isinstance(cell, datetime) else str(cell).removesuffix(".0")


def each(cells: pd.Series, function: Callable[[Any], Any], dtype: type = float) -> pd.Series:
    """Like `Series.map`, with one call for all equal cells."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    return pd.Series(np.array(list(map(function, distinct)), dtype)[codes], cells.index, dtype)


def tidy(cell: str) -> str:
    """Without the differences that nobody sees: stray spaces, padding, and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", cell.replace("\0", "")).split())


def fold(cell: Any) -> str:
    """Also without letter case and typographic variants."""
    return unicodedata.normalize("NFKC", tidy(written(cell))).casefold().replace("−", "-")


def is_number(folded: str) -> bool:
    return any(grammar.fullmatch(folded) for grammar in GRAMMARS.values())


def kind_of(cells: Sequence[Any]) -> str | None:
    """What most of these cells hold; None if all are gaps. A column of numbers with a few words is one of numbers."""
    folded = {cell: fold(cell) for cell in set(cells)}
    counts = Counter(value for value in map(folded.__getitem__, cells) if value not in GAPS)

    def are_most(values: list[str]) -> bool:
        return 2 * len(values) > len(counts) or 2 * sum(map(counts.__getitem__, values)) >= counts.total()

    if not counts:
        return None
    if are_most(list(filter(is_number, counts))):
        return NUMBER
    if are_most(list(filter(_DATE.fullmatch, counts))):
        return DATE
    decorated = list(filter(_DECORATED.fullmatch, counts))
    if len(counts) <= FEW_CATEGORIES or not are_most(decorated):
        return TEXT
    # Amounts have one unit, or a few by mistake. Codes such as 1000-ZQ and 12F have many endings.
    endings = Counter(re.sub(r"[\d.,' ()+]|-(?![a-z])", "", value) for value in decorated).most_common(FEW_UNITS)
    return NUMBER if sum(count for ending, count in endings if ending[:1] != "-") >= 0.9 * len(decorated) else TEXT


def digits_and_unit(folded: str) -> tuple[str, str]:
    """($12) gives -12 and $. What has no unit stays whole."""
    parts = None if is_number(folded) else _WITH_UNIT.fullmatch(folded)
    if not parts or not (parts[2] or parts[5]):
        return folded, ""
    return "-" * bool({"-", "("} & {parts[1], parts[3]}) + parts[4], f"{parts[2] or ''}{parts[5] or ''}".strip()


def unit_of(cells: Iterable[Any]) -> str:
    """That of most numbers other than zero."""
    split = (digits_and_unit(folded) for folded in set(map(fold, cells)) - GAPS)
    units = Counter(unit for digits, unit in split if digits.strip("0.,"))
    return max(sorted(units), key=units.__getitem__, default="")


def decimal_marks(cell: str) -> list[str]:
    """Those that it can be read with: one for 12,5 and 0.125, both for 1,234, and none if it shows no mark."""
    digits = digits_and_unit(fold(cell))[0] if "." in cell or "," in cell else ""
    return [mark for mark, grammar in GRAMMARS.items() if grammar.fullmatch(digits)]


def number(cell: Any, mark: str, unit: str = "") -> float:
    """NaN for a gap. A currency sign may be left out, and so may the unit of zero."""
    if isinstance(cell, float) and not unit:
        return cell
    folded, mark = fold(cell), mark if isinstance(cell, str) else "point"
    if folded in GAPS:
        return math.nan
    digits, own_unit = digits_and_unit(folded) if unit else (folded, "")
    value = float(digits.translate(_WITHOUT_MARKS[mark])) if GRAMMARS[mark].fullmatch(digits) else UNREADABLE
    return value if own_unit == unit or (not own_unit and (unit in CURRENCIES or value == 0)) else UNREADABLE


def date_orders(cell: str) -> list[str]:
    """Those that it can be read in: one for 13/01/2021, both for 02/01/2021, and none if the order does not matter."""
    parts = re.match(r"(\d\d?)[-/.](\d\d?)[-/.]", fold(cell))
    if not parts or int(parts[1]) == int(parts[2]):
        return []
    return [order for order, month in zip(ORDERS, (parts[2], parts[1]), strict=True) if int(month) <= 12]


def days(cell: Any, order: str) -> float:
    """Since 1970, and in UTC unless it names a zone. NaN for a gap."""
    folded = fold(cell)
    if folded in GAPS:
        return math.nan
    with suppress(ValueError, OverflowError):
        return _since_1970(datetime.fromisoformat(tidy(written(cell)).replace("/", "-")))
    if parts := _DATE.fullmatch(folded):
        day = " ".join(word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[a-z]+", parts[1]))
        for form in ("%Y %m %d", f"{ORDERS[order]} %Y", f"{ORDERS[order]} %y", "%d %b %Y", "%d %b %y", "%b %d %Y"):
            with suppress(ValueError, OverflowError):
                return _since_1970(pd.Timestamp(f"{datetime.strptime(day, form).date()} {parts[2] or ''}".upper()))
    return UNREADABLE


def _since_1970(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400


def category_of(cell: Any) -> str:
    folded = fold(cell)
    return "" if folded in TEXT_GAPS else folded.removesuffix(".") or folded


def value_of(category: str) -> str | float:
    """What equal values share: 11 and 11.0, or 0 and false. 011 is a code, and 1,100 could be either of two."""
    marks = decimal_marks(category) or ["point"]
    is_sure = is_number(category) and len(marks) == 1 and not re.match(r"0\d|\d{16}", category)
    return number(category, marks[0]) if is_sure else {"false": 0.0, "true": 1.0}.get(category, category)
