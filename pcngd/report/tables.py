"""The CSV files."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence

from pcngd.report.cautions import method_cautions, partly_measured, unequal_budgets
from pcngd.report.comparisons import Across
from pcngd.report.group_tables import Cell, Rows, as_text, client_rows, domain_rows, shift_rows, speedup_rows
from pcngd.report.labels import tuned_names
from pcngd.report.pairs import all_pairs, compared
from pcngd.report.problems import Sweep
from pcngd.report.setting import CLIENT_VALUES, COSTS_OF_TAU, DOMAIN_VALUES
from pcngd.report.statistics import band

RESULTS = [
    *("valid_macro_recall", "macro_recall", "worst_recall", "rare_recall", "accuracy"),
    *("macro_average_precision", "macro_roc_auc"),
    *("recall_drop", "recall_drop_steps", "loss_rise", "loss_rise_steps", "seconds"),
]
FORMULA_STARTS = ("=", "+", "-", "@")
OPTIONAL_TABLES = ("clients.csv", "speedup.csv", "domains.csv", "shifts.csv")


def tables(sweep: Sweep, across: Across) -> dict[str, bytes]:
    found = {"summary.csv": _summary(sweep), "pairs.csv": _pairs(sweep), "classes.csv": _classes(sweep)}
    if any(problem.clients for problem in sweep.problems):
        found["clients.csv"] = client_rows(sweep)
    if across.speedups:
        found["speedup.csv"] = speedup_rows(sweep, across.speedups)
    if across.shifts:
        found |= {"domains.csv": domain_rows(sweep), "shifts.csv": shift_rows(sweep, across.shifts)}
    found["left_out.csv"] = _left_out(sweep, across)
    return {name: _as_csv(rows) for name, rows in found.items()}


def _summary(sweep: Sweep) -> Rows:
    """It has the columns of clients, of domains and of a rule's own settings only where the sweep has those."""
    methods = [method for problem in sweep.problems for method in problem.methods + problem.failed]
    tuned = tuned_names(one.tuned for method in methods for one in method.settings)
    results, costs = list(RESULTS), []
    if any(problem.clients for problem in sweep.problems):
        results, costs = [*results, *CLIENT_VALUES], list(COSTS_OF_TAU)
    if any(problem.test_domains for problem in sweep.problems):
        results += DOMAIN_VALUES
    yield [
        *("problem", "method", "algorithm", *tuned, "best", "replicas", "diverged", "left_out", "steps", "examples"),
        "selection_score",
        *(column for result in results for column in (result, f"{result}_se")),
        *(f"{cost}_median" for cost in costs),
        *("tau_median", "tau_reached", "tau_threshold", "rarest_class", "cautions", "folder"),
    ]
    for problem in sweep.problems:
        spread = unequal_budgets([method.best for method in problem.methods])
        shared = [f"The methods are compared at unequal budgets ({spread})"] if spread else []
        for method in problem.methods + problem.failed:
            for one in method.settings:
                is_best = bool(method.candidates) and one is method.best
                estimates = [one.estimate(result) for result in results]
                yield [
                    *(problem.name, method.name, method.algorithm, *map(one.tuned.get, tuned), int(is_best)),
                    *(len(one.runs), one.diverged, len(one.left_out), max(one.steps, default=None)),
                    one.estimate("examples").mean,
                    method.score(one).mean if one in method.candidates else None,
                    *(number for estimate in estimates for number in (estimate.mean, estimate.error)),
                    *map(one.median, costs),
                    *(one.median_tau, one.reached_tau, problem.threshold),
                    as_text("class", problem.classes[problem.rarest]),
                    ". ".join([*shared, *method_cautions(method)] if is_best else partly_measured(one)),
                    os.path.relpath(one.folder, sweep.folder),
                ]


def _pairs(sweep: Sweep) -> Rows:
    yield ["problem", "first", "second", "result", "seeds", "difference", "low", "high", "cautions"]
    for problem in sweep.problems:
        for pair in all_pairs(problem):
            names, caution = (problem.name, pair.first.name, pair.second.name), pair.caution
            for result in compared(problem):
                difference = pair.difference(result)
                yield [*names, result, difference.count, difference.mean, *difference.interval, caution]


def _classes(sweep: Sweep) -> Rows:
    yield ["problem", "method", "number", "name", "training_examples", "recall", "recall_se"]
    for problem in sweep.problems:
        for method in problem.methods:
            means, errors = band(method.best.curves("test/recall")[:, -1])
            for number, (name, count) in enumerate(zip(problem.classes, problem.counts, strict=True)):
                yield [problem.name, method.name, number, as_text("class", name), count, means[number], errors[number]]


def _left_out(sweep: Sweep, across: Across) -> Rows:
    yield ["folder", "state", "cause"]
    for run in sweep.left_out + across.left_out:
        yield [os.path.relpath(run.folder, sweep.folder), run.state, run.cause]


def _as_csv(rows: Iterable[Sequence[Cell]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")  # Excel needs the mark to assume UTF-8


def _inert(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell
    if isinstance(cell, float):
        return float(f"{cell:.12g}") if math.isfinite(cell) else None
    return cell
