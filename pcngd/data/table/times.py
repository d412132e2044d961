"""Cells that hold dates, which become days, and times of day or durations, which become seconds."""

import calendar
import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from pcngd.data.table.cells import GAPS, UNREADABLE, fold, tidy, written

ORDERS = {"day-first": "%d %m", "month-first": "%m %d"}
SECONDS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
EXCELS_1970 = 25569  # a spreadsheet counts its days from the end of 1899
MINUTES_FIRST = "minutes:seconds"  # the unit of a column in which 59:30 stands beside 1:02:03

_YEAR = r"(?:1[89]|20)\d\d"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_TWO_DIGITS = r"(?:0[1-9]|[12]\d|3[01])"
_ANY_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
# Without a day beside it, the name must be exact: `market 2015` is no date.
_EXACT_NAME = rf"(?:{'|'.join([*calendar.month_name[1:], *calendar.month_abbr[1:], 'sept']).lower()})\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2024-01-31
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",  # 31.01.2024
    rf"\d\d?/\d\d?/\d\d|{_TWO_DIGITS}[-.]{_TWO_DIGITS}[-.]\d\d",  # 1/31/24
    rf"{_DAY}[-/ ]?{_ANY_NAME},?[-/ ]?\d\d(?:\d\d)?",  # 31-Jan-24
    rf"{_ANY_NAME}[-/ ]{_DAY}[-/, ] ?\d{{4}}",  # January 31, 2024
    rf"\d{{4}}[-/ ]{_ANY_NAME}[-/ ]\d\d?",  # 2024-Jan-31
    rf"{_EXACT_NAME}(?:,?[-/ ]?{_YEAR}|(?:-| ?')\d\d)",  # Jan 2024, and Excel's Jan-24
    rf"{_YEAR}[-/ ]?{_EXACT_NAME}|{_YEAR}[-/m]{_MONTH}|{_MONTH}[-/]{_YEAR}",  # 2024-Jan, 2024-01, 01/2024
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? "
_DATE = re.compile(rf"(?:{_WEEKDAY})?(?P<day>{'|'.join(_DAYS)})(?:,?(?:[ t:]| at )(?P<time>\d.*))?")
_FORMS_WITH_ONE_ORDER = ("%d %b %Y", "%d %b %y", "%b %d %Y", "%Y %b %d", "%b %Y", "%b %y", "%Y %b", "%Y %m", "%m %Y")

_AMOUNT = r"\d+(?:[.,]\d+)?"
_DURATION = re.compile(  # 1h 30m, 2 days, PT90S
    rf"p?(?:(?P<days>-?{_AMOUNT}) ?d(?:ays?)?,? ?)?t?"
    rf"(?:(?P<hours>{_AMOUNT}) ?h(?:ours?|rs?)?,? ?)?"
    rf"(?:(?P<minutes>{_AMOUNT}) ?m(?:inutes?|ins?)?,? ?)?"
    rf"(?:(?P<seconds>{_AMOUNT}) ?s(?:econds?|ecs?)?)?"
)
_CLOCK = re.compile(  # 9:30, 9:30 pm, 26:10:00.5, 1 day, 2:03:04
    r"(?:(?P<days>-?\d+) days?,? \+?)?(?P<minus>-)?"
    r"(?P<hours>\d{1,4})(?=:| ?[ap])(?::(?P<minutes>[0-5]\d))?(?::(?P<seconds>[0-5]\d))?(?P<fraction>[.,]\d+)?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?"
)


def is_date(folded: str) -> bool:
    return bool(_DATE.fullmatch(folded))


def date_orders(cell: str) -> list[str]:
    """Those that it can be read in: one for 13/01/2021, both for 02/01/2021, and none if the order does not matter."""
    parts = re.match(rf"(?:{_WEEKDAY})?(\d\d?)[-/.](\d\d?)[-/.]", fold(cell))
    if not parts or int(parts[1]) == int(parts[2]):
        return []
    months = {"day-first": int(parts[2]), "month-first": int(parts[1])}
    return [order for order, month in months.items() if month <= 12]


def days(cell: Any, order: str) -> float:
    """Since 1970, and in UTC unless it names a zone. NaN for a gap. A month stands for its first day."""
    folded = fold(cell)
    if folded in GAPS:
        return math.nan
    if re.fullmatch(r"\d{5}(\.\d+)?", folded):  # a spreadsheet's date that has lost its format
        return float(folded) - EXCELS_1970
    with suppress(ValueError, OverflowError):
        return _since_1970(datetime.fromisoformat(tidy(written(cell)).replace("/", "-")))
    parts = _DATE.fullmatch(folded)
    if parts is None:
        return UNREADABLE
    fields = " ".join(number or name for number, name in re.findall(r"(\d+)|([a-z]{3})[a-z]*", parts["day"]))
    for form in ("%Y %m %d", f"{ORDERS[order]} %Y", f"{ORDERS[order]} %y", *_FORMS_WITH_ONE_ORDER):
        with suppress(ValueError, OverflowError):
            day = datetime.strptime(fields, form).date()
            return _since_1970(pd.Timestamp(f"{day} {parts['time'] or ''}".upper()))
    return UNREADABLE


def _since_1970(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS["days"]


def is_time(folded: str) -> bool:
    return folded not in GAPS and seconds(folded) != UNREADABLE


def unit_of_times(folded: set[str]) -> str:
    """12:30 is hours and minutes, unless the column also has 1:02:03 and shows that it is not."""
    clocks = [parts for parts in map(_CLOCK.fullmatch, folded) if parts]
    has_seconds = any(parts["seconds"] for parts in clocks)
    is_past_midnight = any(int(parts["hours"]) > 24 and not parts["seconds"] for parts in clocks)
    return MINUTES_FIRST if has_seconds and is_past_midnight else ""


def seconds(cell: Any, unit: str = "") -> float:
    """Of a duration, or since midnight. NaN for a gap."""
    folded = fold(cell)
    if folded in GAPS:
        return math.nan
    if (parts := _DURATION.fullmatch(folded)) and parts.lastgroup:
        return sum(SECONDS[name] * float(amount.replace(",", ".")) for name, amount in parts.groupdict("0").items())
    parts = _CLOCK.fullmatch(folded)
    if parts is None:
        return 0.0 if folded == "0" else UNREADABLE
    hours = int(parts["hours"])
    if parts["half"]:
        hours = hours % 12 + 12 * (parts["half"] == "p")
    total = float(3600 * hours + 60 * int(parts["minutes"] or 0) + int(parts["seconds"] or 0))
    if not parts["seconds"] and (parts["fraction"] or unit == MINUTES_FIRST):
        total /= 60
    total += float((parts["fraction"] or "0").replace(",", "."))
    if parts["minus"]:
        total = -total
    return total + SECONDS["days"] * int(parts["days"] or 0)
