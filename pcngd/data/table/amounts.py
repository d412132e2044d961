"""Cells that hold numbers: with a decimal point or comma, marks between thousands, and a unit."""

import math
import re
from typing import Any

from pcngd.data.table.cells import GAPS, UNREADABLE, fold

CURRENCIES = {*"$€£¥₹"}
INFINITIES = {sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")}


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?")


# By the name of the decimal mark.
GRAMMARS = {"point": _grammar(".", ","), "comma": _grammar(",", ".")}
_AS_PYTHON_WRITES = {"point": str.maketrans("", "", ", '’"), "comma": str.maketrans(",", ".", ". '’")}
_WITH_UNIT = re.compile(
    r"(?P<sign>[-+(]?) ?"
    r"(?P<currency>[$€£¥₹]|[a-z]{3} )? ?"
    r"(?P<inner_sign>[-(]?)"
    r"(?P<digits>[\d.,' ]*\d) ?"
    r"(?P<unit>[^\d .,()+-][^\d)]*)?\)?"
)


def is_number(folded: str) -> bool:
    return any(grammar.fullmatch(folded) for grammar in GRAMMARS.values())


def digits_and_unit(folded: str) -> tuple[str, str]:
    """($12) gives -12 and $. What has no unit stays whole."""
    parts = _WITH_UNIT.fullmatch(folded)
    if parts is None or is_number(folded):
        return folded, ""
    unit = f"{parts['currency'] or ''}{parts['unit'] or ''}".strip()
    if not unit:
        return folded, ""
    if {"-", "("} & {parts["sign"], parts["inner_sign"]}:
        return f"-{parts['digits']}", unit
    return parts["digits"], unit


def decimal_marks(cell: str) -> list[str]:
    """Those that it can be read with: one for 12,5 and 0.125, both for 1,234, and none if it shows no mark."""
    if "." not in cell and "," not in cell:
        return []
    digits, _ = digits_and_unit(fold(cell))
    return [mark for mark, grammar in GRAMMARS.items() if grammar.fullmatch(digits)]


def number(cell: Any, mark: str, unit: str = "") -> float:
    """NaN for a gap. `mark` is the file's decimal mark, and `unit` that of the column."""
    if isinstance(cell, float) and not unit:
        return cell
    if not isinstance(cell, str):
        mark = "point"  # a stored number is written out by Python
    folded = fold(cell)
    if folded in GAPS:
        return math.nan
    if folded in INFINITIES:
        return math.inf
    digits, cells_unit = digits_and_unit(folded)
    if not GRAMMARS[mark].fullmatch(digits):
        return UNREADABLE
    value = float(digits.translate(_AS_PYTHON_WRITES[mark]))
    may_go_without = unit in CURRENCIES or value == 0
    if cells_unit == unit or (not cells_unit and may_go_without):
        return value
    return UNREADABLE


def value_of(category: str) -> str | float:
    """What equal values share: 11 and 11.0, or 0 and false. 011 is a code, and 1,100 could be either of two."""
    marks = decimal_marks(category) or ["point"]
    is_code = re.match(r"0\d|\d{16}", category)
    if is_number(category) and len(marks) == 1 and not is_code:
        return number(category, marks[0])
    return {"false": 0.0, "true": 1.0}.get(category, category)
