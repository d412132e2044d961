"""What a column holds, judged from some of its cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pcngd.data.table.amounts import INFINITIES, digits_and_unit, is_number
from pcngd.data.table.cells import GAPS, fold, written
from pcngd.data.table.times import is_date, is_time, unit_of_times

NUMBER = "number"
DATE = "date"
TIME = "time"
TEXT = "text"
FEW_CATEGORIES = 10  # so few values such as 10% are categories
FEW_UNITS = 3

_PLAIN = re.compile(r"\0*+(?:-?\d+(?:\.\d*)?(?:e[+-]?\d+)?(?:\0+|$))++")  # numbers, joined by NULs
# Such as $12, (12), 12-, 12% and 12 kg.
_DECORATED = re.compile(r"[-+(<>~$€£¥₹ ]{0,3}(?:[a-z]{3} )?\d[\d.,' ]{0,30}[^\d]{0,8}")


def kind_of(cells: Sequence[Any]) -> str | None:
    """What most of these cells hold; None if all are gaps. A column of numbers with a few words is one of numbers."""
    if _are_plain(cells):
        return NUMBER
    counts = Counter[str]()
    for cell, count in Counter(cells).items():
        if (folded := fold(cell)) not in GAPS:
            counts[folded] += count
    if not counts:
        return None

    def most(test: Callable[[str], object]) -> list[str]:
        """The values that pass, if they are most of the values or of the cells."""
        passing = list(filter(test, counts))
        are_most = 2 * len(passing) > len(counts) or 2 * sum(counts[value] for value in passing) >= counts.total()
        return passing if are_most else []

    if most(lambda value: is_number(value) or value in INFINITIES):
        return NUMBER
    if most(is_date):
        return DATE
    if _need_a_clock(most(is_time)):
        return TIME
    if len(counts) > FEW_CATEGORIES and _are_amounts(most(_DECORATED.fullmatch)):
        return NUMBER
    return TEXT


def unit_of(kind: str | None, cells: Sequence[Any]) -> str:
    """Among numbers, that of most that are not zero."""
    if kind not in (NUMBER, TIME) or _are_plain(cells):
        return ""
    values = set(map(fold, cells)) - GAPS - INFINITIES
    if kind == TIME:
        return unit_of_times(values)
    units = Counter(unit for digits, unit in map(digits_and_unit, values) if digits.strip("0.,"))
    return max(sorted(units), key=units.__getitem__, default="")


def _are_plain(cells: Sequence[Any]) -> bool:
    """Spares the usual column a look at each cell, which counts in a table of thousands."""
    return bool(_PLAIN.fullmatch("\0".join(map(written, cells))))


def _need_a_clock(times: list[str]) -> bool:
    """With one unit throughout, as in 5 min, they are plain amounts. 2h and 9d alone may be playing cards."""
    units = {digits_and_unit(value)[1] for value in times if value != "0"}
    are_codes = all(re.fullmatch(r"\d+[a-z]?", value) for value in times)
    return not are_codes and (len(units) > 1 or "" in units)


def _are_amounts(decorated: list[str]) -> bool:
    """Amounts have one unit, or a few by mistake. Codes such as 1000-ZQ and 12F have many endings."""
    endings = Counter(re.sub(r"[\d.,' ()+]|-(?![a-z])", "", value) for value in decorated)
    with_usual_unit = sum(count for ending, count in endings.most_common(FEW_UNITS) if not ending.startswith("-"))
    return with_usual_unit >= 0.9 * len(decorated) > 0
