"""The CSV files."""

import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from pcngd.report.cautions import method_cautions, unequal_budgets
from pcngd.report.labels import TUNED
from pcngd.report.pairs import COMPARED, all_pairs
from pcngd.report.problems import Sweep
from pcngd.report.statistics import band

Cell = str | float | None
RESULTS = [
    *("valid_macro_recall", "macro_recall", "worst_recall", "rare_recall", "accuracy"),
    *("macro_average_precision", "macro_roc_auc"),
    *("recall_drop", "recall_drop_steps", "loss_rise", "loss_rise_steps", "seconds"),
]
FORMULA_STARTS = ("=", "+", "-", "@")


def tables(sweep: Sweep) -> dict[str, bytes]:
    writers = {"summary.csv": _summary, "pairs.csv": _pairs, "classes.csv": _classes, "left_out.csv": _left_out}
    return {name: _as_csv(rows(sweep)) for name, rows in writers.items()}


def _summary(sweep: Sweep) -> Iterator[Sequence[Cell]]:
    yield [
        *("problem", "method", "algorithm", *TUNED, "best", "replicas", "diverged", "left_out", "steps", "examples"),
        "selection_score",
        *(column for result in RESULTS for column in (result, f"{result}_se")),
        *("tau_median", "tau_reached", "tau_threshold", "rarest_class", "cautions", "folder"),
    ]
    for problem in sweep.problems:
        spread = unequal_budgets([method.best for method in problem.methods])
        shared = [f"The methods are compared at unequal budgets ({spread})"] if spread else []
        for method in problem.methods + problem.failed:
            for one in method.settings:
                is_best = bool(method.candidates) and one is method.best
                estimates = [one.estimate(result) for result in RESULTS]
                yield [
                    *(problem.name, method.name, method.algorithm, *map(one.tuned.get, TUNED), int(is_best)),
                    *(len(one.runs), one.diverged, len(one.left_out), max(one.steps, default=None)),
                    one.estimate("examples").mean,
                    method.score(one).mean if one in method.candidates else None,
                    *(number for estimate in estimates for number in (estimate.mean, estimate.error)),
                    *(one.median_tau, one.reached_tau, problem.threshold, _class(problem.classes[problem.rarest])),
                    ". ".join([*shared, *method_cautions(method)] if is_best else []),
                    os.path.relpath(one.folder, sweep.folder),
                ]


def _pairs(sweep: Sweep) -> Iterator[Sequence[Cell]]:
    yield ["problem", "first", "second", "result", "seeds", "difference", "low", "high", "cautions"]
    for problem in sweep.problems:
        for pair in all_pairs(problem):
            names, caution = (problem.name, pair.first.name, pair.second.name), pair.caution
            for result in COMPARED:
                difference = pair.difference(result)
                yield [*names, result, difference.count, difference.mean, *difference.interval, caution]


def _classes(sweep: Sweep) -> Iterator[Sequence[Cell]]:
    yield ["problem", "method", "number", "name", "training_examples", "recall", "recall_se"]
    for problem in sweep.problems:
        for method in problem.methods:
            means, errors = band(method.best.curves("test/recall")[:, -1])
            for number, (name, count) in enumerate(zip(problem.classes, problem.counts, strict=True)):
                yield [problem.name, method.name, number, _class(name), count, means[number], errors[number]]


def _left_out(sweep: Sweep) -> Iterator[Sequence[Cell]]:
    yield ["folder", "state", "cause"]
    for run in sweep.left_out:
        yield [os.path.relpath(run.folder, sweep.folder), run.state, run.cause]


def _class(name: str) -> str:
    """A spreadsheet would read a bare 007 as a number, 3-4 as a date and =A1 as a formula."""
    return f"class {name}"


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
