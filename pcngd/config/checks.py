"""Checks of single settings. Each takes a value or its text, and returns the typed value."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pcngd.errors import BadInput, choose

# The second argument is the setting's name, as the user spells it.
Check = Callable[[Any, str], Any]

LARGEST_INTEGER = 2**63 - 1


def integer(least: int, most: int = LARGEST_INTEGER) -> Check:
    def check(value: Any, name: str) -> int:
        try:
            whole = int(str(value)) if isinstance(value, str | bool) else operator.index(value)
        except (TypeError, ValueError):
            raise BadInput(f"{name} must be a whole number, not {value!r}.") from None
        if not least <= whole <= most:
            raise BadInput(
                f"{name} must be {f'at least {least}' if whole < least else f'at most {most}'}, not {whole}."
            )
        return whole

    return check


def number(allowed: Callable[[float], bool], wording: str) -> Check:
    def check(value: Any, name: str) -> float:
        try:
            real = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            real = math.nan
        if not (math.isfinite(real) and allowed(real)):
            raise BadInput(f"{name} must be a number {wording}, not {value}.")
        return real

    return check


finite = number(lambda value: True, "that is finite")
positive = number(lambda value: value > 0, "above 0")
below_one = number(lambda value: 0 <= value < 1, "from 0 to below 1")
not_negative = number(lambda value: value >= 0, "of 0 or more")
fraction = number(lambda value: 0 < value <= 1, "above 0 and at most 1")


def zero_if_negative(check: Check) -> Check:
    """For GF and DP, where every value of 0 or less means the same."""
    return lambda value, name: max(0, check(value, name))


def one_of(known: Iterable[str]) -> Check:
    return lambda value, name: choose(value, known, name.lstrip("-"))


def with_number(known: Mapping[str, tuple[float | None, Check] | None]) -> Check:
    """`NAME` or `NAME:VALUE`. `known` holds the default, if any, and the check of each name's value."""

    def check(value: Any, name: str) -> str:
        kind, colon, given = str(value).partition(":")
        kind = choose(kind, known, name.lstrip("-"))
        takes = known[kind]
        if takes is None:
            if colon:
                raise BadInput(f"{name} {kind} takes no number; leave out ':{given}'.")
            return kind
        default, check_value = takes
        return f"{kind}:{check_value(given, f'the value after {name} {kind}:') if colon or not default else default}"

    return check


def text(value: Any, name: str) -> str:
    words = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not words.strip() or "\0" in words:
        raise BadInput(f"{name} must be some text, not {words!r}.")
    return words


def place(value: Any, name: str) -> str:
    return os.path.expanduser(text(value or ".", name))


def names(value: Any, name: str) -> str:
    return text(",".join(map(str, value)) if isinstance(value, list | tuple) else value, name)


def switch(value: Any, name: str) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise BadInput(f"{name} must be True or False, not {value!r}.")
    return str(value).lower() == "true"


def device(value: Any, name: str) -> str:
    spelled = str(value).strip().lower()
    return spelled if re.fullmatch(r"cuda:[0-9]{1,3}", spelled) else choose(value, ["auto", "cpu", "cuda"], "device")


def is_pretrained(architecture: str) -> bool:
    return architecture.strip().lower().startswith("timm:")


def places(value: Any, name: str) -> list[str]:
    return [place(one, name) for one in (value if isinstance(value, list | tuple) else [value])]
