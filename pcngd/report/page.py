"""Fills the page's template. All text is escaped, and the pictures are inside the page."""

import base64
import math
import os
from collections.abc import Mapping

import jinja2
from matplotlib.ticker import EngFormatter

from pcngd.report.cautions import cautions
from pcngd.report.comparisons import Across
from pcngd.report.figures import FIGURES, figures_of
from pcngd.report.figures.canvas import STYLE
from pcngd.report.labels import counted
from pcngd.report.pairs import all_pairs, compared, leader_pairs
from pcngd.report.problems import Problem, Sweep
from pcngd.report.setting import Setting
from pcngd.report.shift_files import SHIFTS
from pcngd.report.statistics import Estimate, estimate

UNDEFINED = "–"
OPTIONAL = {"macro_average_precision": "macro AP", "macro_roc_auc": "macro ROC AUC"}
PIXELS_PER_INCH = 105  # on the page
MOST_LISTED_CLIENTS = 200


def page(sweep: Sweep, across: Across, contents: Mapping[str, bytes], complete: bool) -> bytes:
    """`contents` are the other files, by their path. `complete` says whether all figures were asked for."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pcngd.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": _percent,
        "number": _number,
        "difference": _difference,
        "tau": _tau,
        "score": _score,
        "figures": _figures,
        "bytes": lambda count: EngFormatter("B", places=1)(count) if math.isfinite(count) else UNDEFINED,
        "estimate_of": Setting.estimate,
        "by_domain": lambda setting: list(map(estimate, setting.by_domain().T)),
        "counted": counted,
        "relative": lambda folder: os.path.relpath(folder, sweep.folder),
        "base64": lambda content: base64.b64encode(content).decode(),
        "width": lambda png: round(int.from_bytes(png[16:20]) / STYLE["savefig.dpi"] * PIXELS_PER_INCH),
    }
    template = environment.get_template("page.html")
    return template.render(
        sweep=sweep,
        title=sweep.folder.resolve().name,
        across=across,
        images=contents,
        tables=[name for name in contents if name.endswith(".csv")],
        complete=complete,
        figures=FIGURES,
        figures_of=figures_of,
        shifts=SHIFTS,
        most_clients=MOST_LISTED_CLIENTS,
        compared=compared,
        scores_of=_scores,
        cautions=cautions,
        leader_pairs=leader_pairs,
        all_pairs=all_pairs,
    ).encode(errors="backslashreplace")


def _scores(problem: Problem) -> dict[str, str]:
    present = {
        result: name
        for result, name in OPTIONAL.items()
        if any(method.best.estimate(result).count for method in problem.methods)
    }
    return compared(problem) | present


def _score(setting: Setting, result: str) -> str:
    found = setting.estimate(result)
    return _percent(found) + (f" ({found.count} of {len(setting.runs)})" if 0 < found.count < len(setting.runs) else "")


def _figures(value: float, significant: int) -> str:
    if not math.isfinite(value):
        return UNDEFINED
    return f"{value:,.0f}" if 10**significant <= round(value) < 1e12 else f"{value:.{significant}g}"


def _percent(estimate: Estimate) -> str:
    return _number(Estimate(100 * estimate.mean, 100 * estimate.error, estimate.count), 1)


def _number(estimate: Estimate, decimals: int, with_error: bool = True) -> str:
    if not estimate.count:
        return UNDEFINED
    form = f",.{decimals}f" if abs(estimate.mean) < 1e12 else ".2e"
    return f"{estimate.mean:{form}}" + (f" ± {estimate.error:{form}}" if with_error and estimate.count > 1 else "")


def _difference(estimate: Estimate) -> str:
    if not estimate.count:
        return UNDEFINED
    mean, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in (estimate.mean, *estimate.interval))
    return f"{mean} [{low}, {high}]" if estimate.count > 1 else mean


def _tau(setting: Setting, result: str = "tau") -> str:
    if not setting.runs:
        return UNDEFINED
    median = f"{setting.median(result):,.0f}" if math.isfinite(setting.median_tau) else "not reached"
    missed = 0 < setting.reached_tau < len(setting.runs)
    return f"{median} ({setting.reached_tau} of {len(setting.runs)})" if missed else median
