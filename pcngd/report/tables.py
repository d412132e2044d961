"""The CSV files. A column keeps its name and its meaning: a bare score is the last step's."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pcngd.report.cautions import method_cautions, pair_caution, partly_measured, unequal_budgets
from pcngd.report.comparisons import Across
from pcngd.report.labels import tuned_names
from pcngd.report.problems import Problem, Sweep
from pcngd.report.selection import (
    CHOSEN,
    CLIENT_SCORES,
    COSTS_OF_TAU,
    DOMAIN_SCORES,
    LEAVE_ONE_OUT,
    ORACLE,
    SCORES,
    SETBACKS,
    SHIFTED_SCORES,
    SPENT,
    VALIDATION,
    Method,
    Setting,
)
from pcngd.report.shifts import SHIFTS
from pcngd.report.statistics import Array, Estimate, band

Row = dict[str, Any]
DROPS = [f"{name}{part}" for name in SETBACKS for part in ("", "_steps")]
# The columns that summary.csv began with keep their places, and newer ones follow.
FIRST_RESULTS = [
    *("valid_macro_recall", "macro_recall", "worst_recall", "rare_recall", "accuracy"),
    *("macro_average_precision", "macro_roc_auc", *DROPS, "seconds"),
]
# These are always written, with these columns if they have no row.
ALWAYS = {
    "summary.csv": ["problem", "method"],
    "runs.csv": ["problem", "method"],
    "pairs.csv": ["problem", "first", "second", "result", "seeds", "difference", "low", "high", "cautions"],
    "classes.csv": ["problem", "method", "number", "name", "training_examples", "recall", "recall_se"],
    "left_out.csv": ["folder", "state", "cause"],
}
FORMULA_STARTS = ("=", "+", "-", "@")


def tables(sweep: Sweep, across: Across) -> dict[str, bytes | None]:
    """None for a file that does not apply."""
    left_out = sweep.left_out + across.left_out
    found: dict[str, Iterable[Row]] = {
        "summary.csv": _summary(sweep),
        "runs.csv": (row for problem in sweep.problems for row in _runs(sweep, problem)),
        "pairs.csv": _pairs(sweep),
        "classes.csv": _classes(sweep),
        "imbalance.csv": _ratios(across),
        "clients.csv": _clients(sweep),
        "speedup.csv": _speedups(sweep, across),
        "domains.csv": _domains(sweep),
        "shifts.csv": _shifts(sweep, across),
        "left_out.csv": (
            {"folder": sweep.relative(one.folder), "state": one.state, "cause": one.cause} for one in left_out
        ),
    }
    return {name: _as_csv(list(rows), ALWAYS.get(name, [])) for name, rows in found.items()}


def _summary(sweep: Sweep) -> Iterator[Row]:
    """It has the columns of clients, of domains and of a rule's own settings only where the sweep has those."""
    has_clients = any(problem.clients for problem in sweep.problems)
    has_domains = any(problem.test_domains for problem in sweep.problems)
    of_kinds = [*(CLIENT_SCORES if has_clients else ()), *(DOMAIN_SCORES if has_domains else ())]
    newer = [name for name in SCORES | SHIFTED_SCORES if name not in FIRST_RESULTS]
    newer += [CHOSEN + name for name in ("step", *SCORES, *SHIFTED_SCORES, *of_kinds)]
    tuned = _tuned_names(sweep)
    for problem in sweep.problems:
        spread = unequal_budgets([method.best for method in problem.methods])
        shared = [f"The methods are compared at unequal budgets ({spread})"] if spread else []
        for method, one in problem.settings:
            cautions = [*shared, *method_cautions(method)] if method.is_best(one) else partly_measured(one)
            yield {
                **_identity(problem, method, one, tuned),
                "replicas": len(one.runs),
                "diverged": one.diverged,
                "left_out": len(one.left_out),
                "steps": max(one.steps, default=None),
                "examples": one.estimate("examples").mean,
                "selection_score": method.score(one).mean if one in method.candidates else None,
                **_estimates({name: one.estimate(name) for name in FIRST_RESULTS + of_kinds}),
                **{f"{cost}_median": one.median(cost) for cost in COSTS_OF_TAU if has_clients},
                "tau_median": one.median_tau,
                "tau_reached": one.reached_tau,
                "tau_threshold": problem.threshold,
                "rarest_class": _as_text("class", problem.classes[problem.rarest]),
                "cautions": ". ".join(cautions),
                "folder": sweep.relative(one.folder),
                "selection": problem.selection.name,
                "stopped_early": one.stopped_early,
                "trial_steps": one.trials[0].steps if one.trials else None,
                "trial_score": one.trials[0].score if one.trials else None,
                **_estimates({name: one.estimate(name) for name in newer}),
            }


def _runs(sweep: Sweep, problem: Problem) -> Iterator[Row]:
    config, tuned = problem.config, _tuned_names(sweep)
    scores = ["step", *SCORES, *SHIFTED_SCORES, *SPENT]
    of_curves = [*DROPS, "tau"]
    described = {name: config[name] for name in ("Dataset", "Architecture", "imbalance")}
    if problem.clients:
        scores, of_curves = [*scores, *CLIENT_SCORES], [*of_curves, *COSTS_OF_TAU]
        described |= {"clients": len(problem.clients), "partition": config["partition"]}
    if problem.test_domains:
        scores += DOMAIN_SCORES
        described |= _sides(problem.train_domains, problem.test_domains)
    for method, setting in problem.settings:
        on_domains = _on_domains(problem, method, setting) if problem.test_domains else [{}] * len(setting.runs)
        for run, results, more in zip(setting.runs, setting.results, on_domains, strict=True):
            yield {
                **_identity(problem, method, setting, tuned),
                **described,
                "replica": run.config.get("SampleIndex"),
                "seed": run.seed,
                "state": run.state,
                "selection": problem.selection.name,
                "selection_score": results["selection_score"],
                **{CHOSEN + name: results[CHOSEN + name] for name in scores},
                "chosen_shifted_step": results["chosen_shifted_step"],
                **{f"last_{name}": results[name] for name in scores},
                **{name: results[name] for name in of_curves},
                **more,
                "folder": sweep.relative(run.folder),
            }


def _on_domains(problem: Problem, method: Method, setting: Setting) -> list[Row]:
    """For each replica: its accuracy on each domain, and what each way to select makes of it."""
    names = [f"valid_accuracy[{name}]" for name in problem.train_domains]
    names += [f"test_accuracy[{name}]" for name in problem.test_domains]
    rows: list[Row] = [{} for _ in setting.runs]
    for prefix in (CHOSEN, "last_") if rows else ():
        for row, accuracies in zip(rows, setting.by_domain(prefix == CHOSEN).tolist(), strict=True):
            row |= {prefix + name: accuracy for name, accuracy in zip(names, accuracies, strict=True)}
    for way in (VALIDATION, LEAVE_ONE_OUT, ORACLE):
        selected = method.selected_by(way)
        own = selected.settings[method.settings.index(setting)]
        for row, results in zip(rows, own.results, strict=True):
            values = {name: results[CHOSEN + name] for name in ("step", *DOMAIN_SCORES)}
            values = {"best": int(selected.is_best(own)), "score": results["selection_score"], **values}
            row |= {f"{way.name}_{name}": None if math.isnan(values["score"]) else one for name, one in values.items()}
    return rows


def _pairs(sweep: Sweep) -> Iterator[Row]:
    for problem in sweep.problems:
        for pair in problem.pairs:
            names, caution = (problem.name, pair.first.name, pair.second.name), pair_caution(pair)
            for result in (*problem.compared, *(CHOSEN + name for name in problem.compared)):
                difference = pair.difference(result)
                cells = [*names, result, difference.count, difference.mean, *difference.interval, caution]
                yield dict(zip(ALWAYS["pairs.csv"], cells, strict=True))


def _classes(sweep: Sweep) -> Iterator[Row]:
    for problem in sweep.problems:
        for method in problem.methods:
            recalls = {
                "recall": method.best.values("test/recall"),
                "chosen_recall": method.best.values("test/recall", True),
            }
            yield from _members(
                problem, method, "class", problem.classes, {"training_examples": problem.counts}, recalls
            )


def _clients(sweep: Sweep) -> Iterator[Row]:
    for problem in sweep.problems:
        for method in problem.methods if problem.clients else ():
            sizes = {"training_examples": problem.holdings.sum(1).astype(int).tolist()}
            accuracies = {name: method.best.by_client(name) for name in ("accuracy", "test_accuracy")}
            yield from _members(problem, method, "client", problem.clients, sizes, accuracies)


def _domains(sweep: Sweep) -> Iterator[Row]:
    for problem in sweep.problems:
        for method in problem.methods if problem.test_domains else ():
            sides = {"side": ["train"] * len(problem.train_domains) + ["test"] * len(problem.test_domains)}
            accuracies = {"accuracy": method.best.by_domain(), "chosen_accuracy": method.best.by_domain(chosen=True)}
            yield from _members(
                problem, method, "domain", problem.train_domains + problem.test_domains, sides, accuracies
            )


def _members(
    problem: Problem, method: Method, noun: str, names: list[str], facts: dict[str, Any], scores: dict[str, Array]
) -> Iterator[Row]:
    """A row for each class, client or domain. `scores` are by replica and member."""
    columns = dict(facts)
    for name, values in scores.items():
        columns[name], columns[f"{name}_se"] = band(values)
    for number, name in enumerate(names):
        row = {"problem": problem.name, "method": method.name, "number": number, "name": _as_text(noun, name)}
        yield row | {column: values[number] for column, values in columns.items()}


def _ratios(across: Across) -> Iterator[Row]:
    for study in across.ratios:
        for method, by_ratio in study.table.items():
            scores = _estimates({f"imbalance_{ratio}": score for ratio, score in by_ratio.items()})
            yield {"comparison": study.name, "score": study.score, "method": method, **scores}


def _speedups(sweep: Sweep, across: Across) -> Iterator[Row]:
    for study in across.speedups:
        for point in study.points:
            yield {
                "comparison": study.name,
                "clients": point.clients,
                "local_steps": point.local_steps,
                "setting": point.setting and point.setting.label,
                "steps": point.steps,
                "speedup": study.of(point),
                "cautions": point.caution or study.caution,
                "folder": point.setting and sweep.relative(point.setting.folder),
            }


def _shifts(sweep: Sweep, across: Across) -> Iterator[Row]:
    for split in (split for study in across.shifts for split in study.splits):
        shift = split.shift
        readings: Row = {}
        for name in SHIFTS:
            values = (shift.values[name], *shift.intervals[name]) if shift else [None] * 3
            readings |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        for method in split.methods:
            last, chosen = (
                {prefix + name: split.accuracy(method, "worst" in name, bool(prefix)) for name in DOMAIN_SCORES}
                for prefix in ("", CHOSEN)
            )
            yield {
                "problem": split.problem.name,
                "method": method.name,
                **_sides(split.problem.train_domains, split.test_domains),
                **readings,
                **_estimates(last),
                "file": shift and sweep.relative(shift.path),
                **_estimates(chosen),
            }


def _tuned_names(sweep: Sweep) -> list[str]:
    return tuned_names(setting.tuned for problem in sweep.problems for _, setting in problem.settings)


def _identity(problem: Problem, method: Method, setting: Setting, tuned: Sequence[str]) -> Row:
    names = {"problem": problem.name, "method": method.name, "algorithm": method.algorithm}
    return names | {name: setting.tuned.get(name) for name in tuned} | {"best": int(method.is_best(setting))}


def _sides(train: Sequence[str], test: Sequence[str]) -> Row:
    return {
        "train_domains": _as_text("domains", " + ".join(train)),
        "test_domains": _as_text("domains", " + ".join(test)),
    }


def _estimates(estimates: dict[str, Estimate]) -> Row:
    row = {}
    for name, one in estimates.items():
        row[name], row[f"{name}_se"] = one.mean, one.error
    return row


def _as_text(noun: str, name: str) -> str:
    """A spreadsheet would read a bare 007 as a number, 3-4 as a date and =A1 as a formula."""
    return f"{noun} {name}"


def _as_csv(rows: list[Row], columns: list[str]) -> bytes | None:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or columns
    if not columns:
        return None
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _inert(cell) for name, cell in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")  # Excel needs the mark to assume UTF-8


def _inert(cell: object) -> object:
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell
    if isinstance(cell, float):
        return float(f"{cell:.12g}") if math.isfinite(cell) else None
    return cell
