"""Numbers as the text of a table's cells."""

import math

from pcngd.report.problems import ComparedMethod, Setting
from pcngd.report.statistics import Estimate

UNDEFINED = "–"


class Bold(str):
    """A cell that stands out."""


def score(setting: Setting, result: str) -> str:
    """A share in percent, with its standard error."""
    found = setting.estimate(result)
    return percent(found) + of_replicas(found.count, setting)


def percent(share: Estimate) -> str:
    return number(Estimate(100 * share.mean, 100 * share.error, share.count), 1)


def number(found: Estimate, decimals: int | None = None) -> str:
    """The mean and its standard error. Without `decimals`, the mean has three significant digits."""
    if not found.count or not math.isfinite(found.mean):
        return UNDEFINED
    if decimals is None:
        decimals = max(0, 2 - math.floor(math.log10(abs(found.mean) or 1)))
    form = f",.{decimals}f" if abs(found.mean) < 1e12 and decimals < 9 else ".2e"
    if math.isnan(found.error):
        return f"{found.mean:{form}}"
    return f"{found.mean:{form}} ± {found.error:{form}}"


def digits(value: float, significant: int = 3) -> str:
    if not math.isfinite(value):
        return UNDEFINED
    return f"{value:,.0f}" if 10**significant <= round(value) < 1e12 else f"{value:.{significant}g}"


def difference(found: Estimate) -> str:
    """In points, with its interval, and in bold if that leaves out zero."""
    if not found.count:
        return UNDEFINED
    mean, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in (found.mean, *found.interval))
    text = f"{mean} [{low}, {high}]" if found.count > 1 else mean
    return Bold(text) if found.excludes_zero else text


def replicas(setting: Setting) -> str:
    if setting.diverged:
        return f"{len(setting.runs)} + {setting.diverged} diverged"
    return f"{len(setting.runs)} (fewer)" if setting.has_fewer_replicas else str(len(setting.runs))


def of_replicas(count: int, setting: Setting) -> str:
    return f" ({count} of {len(setting.runs)})" if 0 < count < len(setting.runs) else ""


def rates_near_best(method: ComparedMethod) -> str:
    return rate_range(*method.rates_near_best)


def rate_range(low: float, high: float) -> str:
    if math.isnan(low):
        return UNDEFINED
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
