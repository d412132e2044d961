"""The CSV files, as frames. A column keeps its name and its meaning: a bare score is the last step's."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from pcngd.report.cautions import pair_caution, setting_cautions
from pcngd.report.comparisons import Across
from pcngd.report.labels import tuned_names
from pcngd.report.problems import ComparedMethod, Problem
from pcngd.report.results import (
    CHOSEN,
    CLIENT_SCORES,
    COSTS_OF_TAU,
    DOMAIN_SCORES,
    DROPS,
    LEAVE_ONE_OUT,
    ORACLE,
    SCORES,
    SELECTION_SCORE,
    SHIFTED_SCORES,
    VALIDATION,
)
from pcngd.report.runs import STOPPED_EARLY
from pcngd.report.shifts import SHIFTS
from pcngd.report.statistics import Array, Estimate, band
from pcngd.report.sweep import Results

Row = dict[str, Any]
# These files are always written, with these columns if they have no row.
ALWAYS = {
    "summary.csv": ["problem", "method"],
    "runs.csv": ["problem", "method"],
    "pairs.csv": ["problem", "first", "second", "result", "seeds", "difference", "low", "high", "cautions"],
    "classes.csv": ["problem", "method", "number", "name", "training_examples", "recall", "recall_se"],
    "left_out.csv": ["folder", "state", "cause"],
}
FORMULA_STARTS = ("=", "+", "-", "@")


def tables(sweep: Results, across: Across) -> dict[str, bytes | None]:
    """Each file's content, or None for a file that does not apply."""
    left_out = [(sweep.relative(run.folder), run.state, run.cause) for run in sweep.left_out + across.left_out]
    frames = {
        "summary.csv": _joined(_summary(sweep, problem) for problem in sweep.problems),
        "runs.csv": _joined(_runs(sweep, problem) for problem in sweep.problems),
        "pairs.csv": _joined(map(_pairs, sweep.problems)),
        "classes.csv": _joined(_classes(problem, method) for problem in sweep.problems for method in problem.methods),
        "imbalance.csv": pd.DataFrame(_ratios(across)),
        "clients.csv": _joined(_clients(problem, method) for problem in sweep.problems for method in problem.methods),
        "speedup.csv": pd.DataFrame(_speedups(sweep, across)),
        "domains.csv": _joined(_domains(problem, method) for problem in sweep.problems for method in problem.methods),
        "shifts.csv": pd.DataFrame(_shifts(sweep, across)),
        "left_out.csv": pd.DataFrame(left_out, columns=ALWAYS["left_out.csv"]),
    }
    return {name: _as_csv(frame, ALWAYS.get(name, [])) for name, frame in frames.items()}


def runs_table(sweep: Results) -> pd.DataFrame:
    """runs.csv: a row for each run that counts."""
    return _joined(_runs(sweep, problem) for problem in sweep.problems).infer_objects()


def _scores(problem: Problem) -> list[str]:
    """The results that have a value at the last step and one at the chosen step."""
    names = ["step", "selection_score", *SCORES, *SHIFTED_SCORES, "shifted_step", *problem.custom_scores]
    if problem.clients:
        names += CLIENT_SCORES
    if problem.test_domains:
        names += DOMAIN_SCORES
    return names


def _taus(problem: Problem) -> list[str]:
    return ["tau", *COSTS_OF_TAU] if problem.clients else ["tau"]


def _identity(problem: Problem, runs: pd.DataFrame) -> pd.DataFrame:
    """The columns that say which setting each of these runs has."""
    tuned = pd.DataFrame(runs["tuned"].tolist(), runs.index, tuned_names(runs["tuned"]))
    names = runs[["method", "algorithm"]].assign(problem=problem.name)[["problem", "method", "algorithm"]]
    return pd.concat([names, tuned, runs[["best", "best_shifted", "fewer_replicas"]].astype(int)], axis=1)


def _summary(sweep: Results, problem: Problem) -> pd.DataFrame:
    scores = _scores(problem)
    replicas = problem.runs[problem.runs["counts"]].groupby("setting")
    averaged = replicas[[*scores, *(CHOSEN + name for name in scores), *DROPS]]
    means = averaged.mean()
    estimates = means.join(averaged.sem().add_suffix("_se"))[[name + end for name in means for end in ("", "_se")]]
    medians = replicas[_taus(problem)].median().add_suffix("_median")
    facts = {}
    for method, setting in problem.settings:
        low, high = method.rates_near_best if setting.is_best else (None, None)
        facts[setting.number] = {
            "replicas": len(setting.runs),
            "diverged": setting.diverged,
            "left_out": len(setting.left_out),
            "stopped_early": sum(run.state == STOPPED_EARLY for run in setting.runs),
            "competes": int(setting.competes),
            "near_best_lr_low": low,
            "near_best_lr_high": high,
            "trial_steps": next((run.diverged_at or run.metrics.steps[-1] for run in setting.trials), None),
            "trial_score": setting.trial_score,
            "steps": max(setting.steps, default=None),
            "tau_reached": setting.reached_tau,
            "tau_threshold": problem.threshold,
            "rarest_class": _as_text("class", problem.classes[problem.rarest]),
            "selection": problem.selection.name,
            "cautions": ". ".join(setting_cautions(problem, method, setting)),
            "folder": sweep.relative(setting.folder),
        }
    settings = _identity(problem, problem.runs.drop_duplicates("setting").set_index("setting"))
    summary = pd.concat([settings, pd.DataFrame.from_dict(facts, "index"), medians, estimates], axis=1)
    for column in ("selection_score", SELECTION_SCORE):  # the highest of these wins
        summary[column] = summary[column].where(summary["competes"] == 1)
    return summary


def _runs(sweep: Results, problem: Problem) -> pd.DataFrame:
    runs = problem.runs[problem.runs["counts"]]
    about = {name: problem.config[name] for name in ("Dataset", "Architecture", "imbalance")}
    if problem.clients:
        about |= {"clients": len(problem.clients), "partition": problem.config["partition"]}
    if problem.test_domains:
        about |= _sides(problem.train_domains, problem.test_domains)
    about |= {
        "replica": [run.config.get("SampleIndex") for run in runs["run"]],
        "seed": runs["seed"].astype(object),  # as a float, it would be rounded
        "state": runs["state"],
        "selection": problem.selection.name,
        "folder": [sweep.relative(run.folder) for run in runs["run"]],
    }
    scores = _scores(problem)
    parts = [
        _identity(problem, runs),
        pd.DataFrame(about, runs.index),
        runs[[CHOSEN + name for name in scores]],
        runs[scores].add_prefix("last_"),
        runs[DROPS + _taus(problem)],
    ]
    if problem.test_domains:
        parts += _on_domains(problem)
    return pd.concat(parts, axis=1)


def _on_domains(problem: Problem) -> Iterator[pd.DataFrame]:
    """For each replica: its accuracy on each domain, and what each way to select makes of it."""
    names = [f"valid_accuracy[{name}]" for name in problem.train_domains]
    names += [f"test_accuracy[{name}]" for name in problem.test_domains]
    settings = [setting for _, setting in problem.settings if setting.runs]
    for prefix in (CHOSEN, "last_"):
        chosen = prefix == CHOSEN
        accuracies = [pd.DataFrame(setting.by_domain(chosen), setting.results.index, names) for setting in settings]
        if accuracies:
            yield pd.concat(accuracies).add_prefix(prefix)
    columns = {"best": "best", SELECTION_SCORE: "score"} | {CHOSEN + name: name for name in ("step", *DOMAIN_SCORES)}
    for way in (VALIDATION, LEAVE_ONE_OUT, ORACLE):
        runs = problem.under(way).runs
        scored = runs.loc[runs["counts"] & runs[SELECTION_SCORE].notna(), list(columns)]
        yield scored.astype({"best": "Int64"}).rename(columns=columns).add_prefix(f"{way.name}_")


def _pairs(problem: Problem) -> pd.DataFrame:
    results = [*problem.compared, *(CHOSEN + name for name in problem.compared)]
    adjusted = [CHOSEN + "shifted_macro_recall", CHOSEN + "shifted_worst_recall"]
    results += [name for name in adjusted if problem.runs[name].notna().any()]
    rows = []
    for pair in problem.pairs:
        names = [problem.name, pair.first.name, pair.second.name]
        caution = pair_caution(pair)
        for result in results:
            difference = pair.difference(result)
            rows.append([*names, result, difference.count, difference.mean, *difference.interval, caution])
    return pd.DataFrame(rows, columns=ALWAYS["pairs.csv"])


def _classes(problem: Problem, method: ComparedMethod) -> pd.DataFrame:
    facts = {"training_examples": problem.counts}
    for split, counts in problem.copies.items():
        facts[f"{split}_copies"] = counts
    scores = {}
    for name in ["recall", *method.config.get("own_scores", ())]:
        shapes = {run.metrics.curve(f"test/{name}").shape[1:] for run in method.best.runs}
        if shapes == {(len(problem.classes),)}:
            scores[name] = method.best.values(f"test/{name}")
            scores[CHOSEN + name] = method.best.values(f"test/{name}", chosen=True)
    return _members(problem, method, "class", problem.classes, facts, scores)


def _clients(problem: Problem, method: ComparedMethod) -> pd.DataFrame:
    if not problem.clients:
        return pd.DataFrame()
    sizes = {"training_examples": problem.holdings.sum(1).astype(int)}
    accuracies = {name: method.best.by_client(name) for name in ("accuracy", "test_accuracy")}
    return _members(problem, method, "client", problem.clients, sizes, accuracies)


def _domains(problem: Problem, method: ComparedMethod) -> pd.DataFrame:
    if not problem.test_domains:
        return pd.DataFrame()
    sides = {"side": ["train"] * len(problem.train_domains) + ["test"] * len(problem.test_domains)}
    accuracies = {"accuracy": method.best.by_domain(), "chosen_accuracy": method.best.by_domain(chosen=True)}
    return _members(problem, method, "domain", problem.train_domains + problem.test_domains, sides, accuracies)


def _members(
    problem: Problem,
    method: ComparedMethod,
    noun: str,
    names: list[str],
    facts: dict[str, Any],
    scores: dict[str, Array],
) -> pd.DataFrame:
    """A row for each class, client or domain. `scores` are by replica and member."""
    columns: dict[str, Any] = {"problem": problem.name, "method": method.name, "number": range(len(names))}
    columns["name"] = [_as_text(noun, name) for name in names]
    columns |= facts
    for name, values in scores.items():
        columns[name], columns[f"{name}_se"] = band(values)
    return pd.DataFrame(columns)


def _ratios(across: Across) -> Iterator[Row]:
    for study in across.ratios:
        for method, by_ratio in study.table.items():
            scores = _estimates({f"imbalance_{ratio}": score for ratio, score in by_ratio.items()})
            yield {"comparison": study.name, "score": study.score, "method": method, **scores}


def _speedups(sweep: Results, across: Across) -> Iterator[Row]:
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


def _shifts(sweep: Results, across: Across) -> Iterator[Row]:
    for split in (split for study in across.shifts for split in study.splits):
        shift = split.shift
        about = _sides(split.problem.train_domains, split.test_domains)
        about["file"] = shift and sweep.relative(shift.path)
        for name in SHIFTS:
            reading = shift.reading(name) if shift else [None] * 3
            about |= dict(zip((name, f"{name}_low", f"{name}_high"), reading, strict=True))
        for method in split.methods:
            accuracies = {}
            for name in DOMAIN_SCORES:
                accuracies[name] = split.accuracy(method, worst="worst" in name)
                accuracies[CHOSEN + name] = split.accuracy(method, worst="worst" in name, chosen=True)
            yield {"problem": split.problem.name, "method": method.name} | about | _estimates(accuracies)


def _sides(train: Sequence[str], test: Sequence[str]) -> Row:
    return {
        "train_domains": _as_text("domains", " + ".join(train)),
        "test_domains": _as_text("domains", " + ".join(test)),
    }


def _estimates(estimates: dict[str, Estimate]) -> Row:
    row = {}
    for name, found in estimates.items():
        row[name] = found.mean
        row[f"{name}_se"] = found.error
    return row


def _joined(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """By way of records, since an option of a user's may have the name of another column."""
    records = [dict(zip(frame, row, strict=True)) for frame in frames for row in frame.to_numpy(object)]
    return pd.DataFrame(records, dtype=object)


def _as_text(noun: str, name: str) -> str:
    """A spreadsheet would read a bare 007 as a number, 3-4 as a date and =A1 as a formula."""
    return f"{noun} {name}"


def _as_csv(frame: pd.DataFrame, columns: list[str]) -> bytes | None:
    if frame.empty and not columns:
        return None
    header = [_inert(name) for name in (columns if frame.empty else frame)]
    cells = pd.DataFrame([list(map(_inert, row)) for row in frame.to_numpy(object)], columns=header, dtype=object)
    text = cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")
    return str(text).encode("utf-8-sig", errors="backslashreplace")  # Excel needs the mark to assume UTF-8


def _inert(cell: object) -> object:
    """Text that cannot be a formula, and numbers without rounding noise."""
    if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS):
        return f"'{cell}"
    if not isinstance(cell, float):
        return cell
    return float(f"{cell:.12g}") if math.isfinite(cell) else None
