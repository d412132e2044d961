"""The page's tables, as rows of text. A column's head is its name, or its group and its name."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from matplotlib.ticker import EngFormatter

from pcngd.report import wording
from pcngd.report.cautions import pair_caution
from pcngd.report.comparisons import RatioStudy
from pcngd.report.metrics import SHOTS
from pcngd.report.problems import Pair, Problem, Setting
from pcngd.report.results import CHOSEN, LEAVE_ONE_OUT, LEFT_OUT_ACCURACY, ORACLE, SELECTION_SCORE, VALIDATION
from pcngd.report.runs import StoredRun
from pcngd.report.shifts import SHIFTS, ShiftStudy
from pcngd.report.speedup import Speedup
from pcngd.report.statistics import estimate
from pcngd.report.sweep import Results
from pcngd.report.wording import UNDEFINED, Bold, digits, number, percent, score
from pcngd.scores import TITLES

WAYS = {VALIDATION: "training domains, held out", LEAVE_ONE_OUT: "leaving out one", ORACLE: "test domains (oracle)"}
ADJUSTED = "after logit adjustment"
Head = str | tuple[str, str]
Row = dict[Head, str]


@dataclass(frozen=True)
class Table:
    columns: list[tuple[str, str]]  # each one's group, which may be empty, and its name
    rows: list[list[str]]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Table":
        """Without the columns that are empty in every row."""
        listed = list(rows)
        heads = dict.fromkeys(head for row in listed for head in row)
        kept = [head for head in heads if any(row.get(head, "") not in ("", UNDEFINED) for row in listed)]
        columns = [("", head) if isinstance(head, str) else head for head in kept]
        return cls(columns, [[row.get(head, UNDEFINED) for head in kept] for row in listed])

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each with the number of columns that it spans."""
        return [(group, len(list(members))) for group, members in groupby(group for group, _ in self.columns)]


def results(problem: Problem) -> Iterator[Row]:
    at_step = f"at the {problem.selection.step} step"
    has_second_setting = any(method.best_shifted is not method.best for method in problem.methods)
    for method in problem.ranking:
        best = method.best
        row: Row = {"method": method.label, "setting": best.label, "replicas": wording.replicas(best)}
        row[at_step, "step"] = f"{best.median('chosen_step'):,.0f}"
        row[at_step, "validation"] = score(best, "chosen_valid_macro_recall")
        for result, name in problem.shown.items():
            row[at_step, name] = score(best, CHOSEN + result)
        if has_second_setting:
            row[ADJUSTED, "setting"] = method.best_shifted.label
        row[ADJUSTED, "macro recall"] = score(method.best_shifted, "chosen_shifted_macro_recall")
        row[ADJUSTED, "worst-class recall"] = score(method.best_shifted, "chosen_shifted_worst_recall")
        if problem.selection.chooses_step:
            for result, name in list(problem.shown.items())[:2]:
                row["at the last step", name] = score(best, result)
        yield row


def shot_groups(problem: Problem) -> dict[str, str]:
    """With a single group, its score would repeat the macro recall."""
    held = [name for name, (fewest, most) in SHOTS.items() if any(fewest <= count <= most for count in problem.counts)]
    return {f"{name}_shot_recall": f"{name}-shot" for name in held if len(held) > 1 and not problem.test_domains}


def shots(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        row: Row = {"method": method.label}
        yield row | {name: score(method.best, CHOSEN + result) for result, name in shot_groups(problem).items()}


def custom_scores(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        row: Row = {"method": method.label}
        for name in problem.custom_scores:
            if not name.startswith("valid_"):
                row[name] = number(method.best.estimate(CHOSEN + name))
        yield row


def training(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        best = method.best
        row: Row = {"method": method.label, "rates within 2 points": wording.rates_near_best(method)}
        for result, title in TITLES.items():
            if result not in problem.compared:
                row[title] = score(best, CHOSEN + result)
        if problem.clients or not problem.test_domains:
            row["τ"] = _tau(best, "tau")
        if not (problem.clients or problem.test_domains):
            row["initial drop", "fall of test recall"] = score(best, "recall_drop")
            row["initial drop", "rise of training loss"] = number(best.estimate("loss_rise"), 2)
        row["steps"] = digits(best.estimate("step").mean)
        row["examples seen"] = digits(best.estimate("examples").mean)
        row["seconds"] = digits(best.estimate("seconds").mean, 2)
        yield row


def costs(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        best = method.best
        yield {
            "method": method.label,
            "rounds to τ": _tau(best, "tau_rounds"),
            "bytes to τ": _bytes(best.median("tau_bytes")),
            "simulated seconds to τ": digits(best.median("tau_simulated_seconds")),
            "rounds": digits(best.estimate("rounds").mean),
            "bytes up": _bytes(best.estimate("bytes_up").mean),
            "bytes down": _bytes(best.estimate("bytes_down").mean),
            "simulated seconds": digits(best.estimate("simulated_seconds").mean),
            "worst client's accuracy": score(best, "worst_client_accuracy"),
            "drift": digits(best.estimate("drift").mean, 2),
            "ε": digits(best.estimate("epsilon").mean),
            "δ": f"{method.config['delta']:g}" if best.estimate("epsilon").count else UNDEFINED,
        }


def domains(problem: Problem) -> Iterator[Row]:
    accuracies = {method.label: method.best.by_domain(chosen=True).T for method in problem.ranking}
    for place, name in enumerate(problem.train_domains + problem.test_domains):
        side = "train" if place < len(problem.train_domains) else "test"
        row: Row = {"number": f"#{place}", "domain": name, "side": side}
        yield row | {("accuracy", label): percent(estimate(values[place])) for label, values in accuracies.items()}


def has_left_out_scores(problem: Problem) -> bool:
    return any(LEFT_OUT_ACCURACY in run.metrics.curves for run in problem.runs["run"])


def ways_to_select(problem: Problem) -> Iterable[Row]:
    rows: dict[str, Row] = {method.name: {"method": method.label} for method in problem.ranking + problem.failed}
    for way, words in WAYS.items():
        for method in problem.under(way).methods:
            row = rows[method.name]
            row[words, "setting"] = f"{method.best.label}, step {method.best.median('chosen_step'):,.0f}"
            row[words, "accuracy"] = score(method.best, "chosen_mean_domain_accuracy")
    return rows.values()


def pairs(problem: Problem, listed: Sequence[Pair]) -> Iterator[Row]:
    lead, lead_name = next(iter(problem.shown.items()))
    columns = {(f"at the {problem.selection.step} step", name): CHOSEN + key for key, name in problem.shown.items()}
    if not problem.test_domains:
        columns[ADJUSTED, "macro recall"] = "chosen_shifted_macro_recall"
    if problem.selection.chooses_step:
        columns["at the last step", lead_name] = lead
    for pair in listed:
        row: Row = {"first": pair.first.label, "minus second": pair.second.label}
        row["seeds"] = str(pair.difference("macro_recall").count)
        for head, result in columns.items():
            row[head] = wording.difference(pair.difference(result))
        yield row | {"caution": pair_caution(pair)}


def settings(problem: Problem) -> Iterator[Row]:
    result, name = next(iter(problem.compared.items()))
    for method, setting in problem.settings:
        row: Row = {
            "method": method.label,
            "setting": setting.label,
            "replicas": str(len(setting.runs)),
            "note": _note(setting),
            "selection score": _selection_score(setting),
            f"test {name}": score(setting, CHOSEN + result),
            "τ": _tau(setting, "tau"),
            "folder": setting.folder.name,
        }
        yield {head: Bold(cell) for head, cell in row.items()} if setting.is_best else row


def _note(setting: Setting) -> str:
    notes = [run.state for run in setting.left_out]
    for trial in setting.trials[:1]:
        if trial.diverged_at is None:
            notes.insert(0, f"trial, to step {trial.metrics.steps[-1]:,}")
        else:
            notes.insert(0, f"trial, diverged at step {trial.diverged_at:,}")
    if setting.runs and not setting.competes:
        notes.append("does not compete")
    return "; ".join(notes)


def _selection_score(setting: Setting) -> str:
    found = setting.estimate(SELECTION_SCORE)
    if not found.count and setting.selection.key == VALIDATION.key:
        found = estimate([setting.trial_score])
    return percent(found)


def members(names: Sequence[str], counts: Iterable[float]) -> Iterator[Row]:
    for place, (name, count) in enumerate(zip(names, counts, strict=False)):
        yield {"number": f"#{place}", "name": name, "training examples": f"{count:,.0f}"}


def classes(problem: Problem) -> Iterator[Row]:
    for place, row in enumerate(members(problem.classes, problem.counts)):
        for split, counts in problem.copies.items():
            row["copies of training examples", split] = f"{counts[place]:,}"
        yield row


def left_out(sweep: Results, listed: Sequence[StoredRun]) -> Iterator[Row]:
    return ({"folder": sweep.relative(run.folder), "state": run.state, "cause": run.cause} for run in listed)


def ratios(study: RatioStudy) -> Iterator[Row]:
    for method, by_ratio in study.table.items():
        row: Row = {"method": method}
        yield row | {("imbalance ratio", ratio): percent(found) for ratio, found in by_ratio.items()}


def speedup(study: Speedup) -> Iterable[Row]:
    empty: Row = {f"H = {steps:,}": "" for steps in sorted(point.local_steps for point in study.points)}
    rows: dict[int, Row] = {point.clients: {"K": f"{point.clients:,}", **empty} for point in study.points}
    for point in study.points:
        cell = point.caution or f"{point.steps:,.12g} ({digits(study.of(point))})"
        rows[point.clients][f"H = {point.local_steps:,}"] = cell
    return rows.values()


def shifts(study: ShiftStudy) -> Iterator[Row]:
    labels = study.methods
    for split in study.splits:
        row: Row = {"split": split.name}
        if len(split.test_domains) < len(split.problem.test_domains):
            row["split"] += " (part of a run's test domains)"
        for name in SHIFTS:
            row["shift", name] = UNDEFINED
            if split.shift:
                row["shift", name] = "{:.2f} [{:.2f}, {:.2f}]".format(*split.shift.reading(name))
        row |= {("accuracy", label): UNDEFINED for label in labels.values()}
        for method in split.methods:
            row["accuracy", labels[method.name]] = percent(split.accuracy(method, chosen=True))
        yield row


def _tau(setting: Setting, result: str) -> str:
    if not setting.runs:
        return UNDEFINED
    median = setting.median(result)
    text = f"{median:,.0f}" if math.isfinite(median) else "not reached"
    return text + wording.of_replicas(setting.reached_tau, setting)


def _bytes(count: float) -> str:
    return EngFormatter("B", places=1)(count) if math.isfinite(count) else UNDEFINED
