"""The page's tables, as rows of text. A column's head is its name, or its group and its name."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from matplotlib.ticker import EngFormatter

from pcngd.report.cautions import pair_caution
from pcngd.report.comparisons import RatioStudy
from pcngd.report.leave_one_out import LEFT_OUT_ACCURACY
from pcngd.report.metrics import SHOTS
from pcngd.report.problems import Pair, Problem, Sweep
from pcngd.report.runs import LeftOut
from pcngd.report.selection import CHOSEN, LEAVE_ONE_OUT, ORACLE, VALIDATION, Method, Setting
from pcngd.report.shifts import SHIFTS, ShiftStudy
from pcngd.report.speedup import Speedup
from pcngd.report.statistics import Estimate, estimate

UNDEFINED = "–"
WAYS = {VALIDATION: "training domains, held out", LEAVE_ONE_OUT: "leaving out one", ORACLE: "test domains (oracle)"}
Head = str | tuple[str, str]
Row = dict[Head, str]


class Bold(str):
    """A cell that stands out."""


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
        return [(group, len(list(own))) for group, own in groupby(group for group, _ in self.columns)]


def results(problem: Problem) -> Iterator[Row]:
    chooses = problem.selection.chooses_step
    lead, scores = f"at the {problem.selection.step} step", problem.shown
    for method in problem.ranking:
        best = method.best
        replicas = f"{len(best.runs)}" + (f" + {best.diverged} diverged" if best.diverged else "")
        row: Row = {"method": method.label, "setting": best.label, "replicas": replicas}
        row[lead, "step"] = f"{best.median('chosen_step'):,.0f}"
        row[lead, "validation"] = score(best, "chosen_valid_macro_recall")
        row |= {(lead, name): score(best, CHOSEN + result) for result, name in scores.items()}
        row["logits shifted", "macro recall"] = score(best, "chosen_shifted_macro_recall")
        row["logits shifted", "worst-class recall"] = score(best, "chosen_shifted_worst_recall")
        for result, name in list(scores.items())[:2] if chooses else ():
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


def training(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        best = method.best
        row: Row = {"method": method.label}
        row["macro AP"] = score(best, "chosen_macro_average_precision")
        row["macro ROC AUC"] = score(best, "chosen_macro_roc_auc")
        if problem.clients or not problem.test_domains:
            row["τ"] = _tau(best, "tau")
        if not (problem.clients or problem.test_domains):
            row |= {"recall drop": score(best, "recall_drop"), "loss rise": _number(best.estimate("loss_rise"), 2)}
        for name, result, decimals in (
            ("steps", "step", 0),
            ("examples seen", "examples", 0),
            ("seconds", "seconds", 1),
        ):
            row[name] = _number(best.estimate(result), decimals, with_error=False)
        yield row


def costs(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking:
        best = method.best
        yield {
            "method": method.label,
            "rounds to τ": _tau(best, "tau_rounds"),
            "bytes to τ": _bytes(best.median("tau_bytes")),
            "simulated seconds to τ": _digits(best.median("tau_simulated_seconds")),
            "rounds": _number(best.estimate("rounds"), 0, with_error=False),
            "bytes up": _bytes(best.estimate("bytes_up").mean),
            "bytes down": _bytes(best.estimate("bytes_down").mean),
            "simulated seconds": _digits(best.estimate("simulated_seconds").mean),
            "worst client's accuracy": score(best, "worst_client_accuracy"),
            "drift": _digits(best.estimate("drift").mean, 2),
            "ε": _digits(best.estimate("epsilon").mean),
            "δ": f"{method.config['delta']:g}" if best.estimate("epsilon").count else UNDEFINED,
        }


def domains(problem: Problem) -> Iterator[Row]:
    accuracies = {method.label: method.best.by_domain(chosen=True).T for method in problem.ranking}
    for number, name in enumerate(problem.train_domains + problem.test_domains):
        side = "train" if number < len(problem.train_domains) else "test"
        row: Row = {"number": f"#{number}", "domain": name, "side": side}
        yield row | {("accuracy", label): percent(estimate(one[number])) for label, one in accuracies.items()}


def has_left_out_scores(problem: Problem) -> bool:
    return any(LEFT_OUT_ACCURACY in run.metrics.curves for _, setting in problem.settings for run in setting.runs)


def ways_to_select(problem: Problem) -> Iterator[Row]:
    for method in problem.ranking + problem.failed:
        row: Row = {"method": method.label}
        for way, words in WAYS.items():
            if (selected := method.ways[way]).candidates:
                row[words, "setting"] = f"{selected.best.label}, step {selected.best.median('chosen_step'):,.0f}"
                row[words, "accuracy"] = score(selected.best, "chosen_mean_domain_accuracy")
        yield row


def pairs(problem: Problem, listed: Sequence[Pair]) -> Iterator[Row]:
    steps = {"at the chosen step": CHOSEN} if problem.selection.chooses_step else {}
    for pair in listed:
        row: Row = {"first": pair.first.label, "minus second": pair.second.label}
        row["seeds"] = str(pair.difference("macro_recall").count)
        for step, prefix in (steps | {"at the last step": ""}).items():
            for result, name in list(problem.shown.items())[: 1 if steps and not prefix else None]:
                row[step, name] = _difference(pair.difference(prefix + result))
        yield row | {"caution": pair_caution(pair)}


def settings(problem: Problem) -> Iterator[Row]:
    result, name = next(iter(problem.compared.items()))
    for method, setting in problem.settings:
        row: Row = {
            "method": method.label,
            "setting": setting.label,
            "replicas": str(len(setting.runs)),
            "note": _note(setting),
            "selection score": _selection_score(method, setting),
            f"test {name}": score(setting, CHOSEN + result),
            "τ": _tau(setting, "tau"),
            "folder": setting.folder.name,
        }
        yield {head: Bold(cell) for head, cell in row.items()} if method.is_best(setting) else row


def _note(setting: Setting) -> str:
    trials = [f"trial, {'diverged at step' if one.diverged else 'to step'} {one.steps:,}" for one in setting.trials]
    return "; ".join([*trials[:1], *(run.state for run in setting.left_out)])


def _selection_score(method: Method, setting: Setting) -> str:
    if setting in method.candidates and method.score(setting).count:
        return percent(method.score(setting))
    is_comparable = method.selection.key == VALIDATION.key
    return percent(estimate(trial.score for trial in setting.trials[:1] if is_comparable))


def members(names: Sequence[str], counts: Iterable[float]) -> Iterator[Row]:
    for number, (name, count) in enumerate(zip(names, counts, strict=False)):
        yield {"number": f"#{number}", "name": name, "training examples": f"{count:,.0f}"}


def left_out(sweep: Sweep, listed: Sequence[LeftOut]) -> Iterator[Row]:
    return ({"folder": sweep.relative(one.folder), "state": one.state, "cause": one.cause} for one in listed)


def ratios(study: RatioStudy) -> Iterator[Row]:
    for method, by_ratio in study.table.items():
        row: Row = {"method": method}
        yield row | {("imbalance ratio", ratio): percent(one) for ratio, one in by_ratio.items()}


def speedup(study: Speedup) -> Iterator[Row]:
    empty: Row = {f"H = {steps:,}": "" for steps in sorted(point.local_steps for point in study.points)}
    rows: dict[int, Row] = {point.clients: {"K": f"{point.clients:,}"} for point in study.points}
    for row in rows.values():
        row |= empty
    for point in study.points:
        cell = point.caution or f"{point.steps:,.12g} ({_digits(study.of(point))})"
        rows[point.clients][f"H = {point.local_steps:,}"] = cell
    return iter(rows.values())


def shifts(study: ShiftStudy) -> Iterator[Row]:
    labels = study.methods
    for split in study.splits:
        is_part = len(split.test_domains) < len(split.problem.test_domains)
        row: Row = {"split": split.name + (" (part of a run's test domains)" if is_part else "")}
        for name in SHIFTS:
            reading = split.shift and (split.shift.values[name], *split.shift.intervals[name])
            row["shift", name] = "{:.2f} [{:.2f}, {:.2f}]".format(*reading) if reading else UNDEFINED
        row |= {("accuracy", label): UNDEFINED for label in labels.values()}
        yield row | {("accuracy", labels[one.name]): percent(split.accuracy(one, chosen=True)) for one in split.methods}


def score(setting: Setting, result: str) -> str:
    found = setting.estimate(result)
    return percent(found) + _of_replicas(found.count, setting)


def percent(share: Estimate) -> str:
    return _number(Estimate(100 * share.mean, 100 * share.error, share.count), 1)


def _number(found: Estimate, decimals: int, with_error: bool = True) -> str:
    if not found.count:
        return UNDEFINED
    form = f",.{decimals}f" if abs(found.mean) < 1e12 else ".2e"
    return f"{found.mean:{form}}" + (f" ± {found.error:{form}}" if with_error and found.count > 1 else "")


def _difference(found: Estimate) -> str:
    if not found.count:
        return UNDEFINED
    mean, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in (found.mean, *found.interval))
    text = f"{mean} [{low}, {high}]" if found.count > 1 else mean
    return Bold(text) if found.excludes_zero else text


def _tau(setting: Setting, result: str) -> str:
    if not setting.runs:
        return UNDEFINED
    median = f"{setting.median(result):,.0f}" if math.isfinite(setting.median_tau) else "not reached"
    return median + _of_replicas(setting.reached_tau, setting)


def _of_replicas(count: int, setting: Setting) -> str:
    return f" ({count} of {len(setting.runs)})" if 0 < count < len(setting.runs) else ""


def _digits(value: float, significant: int = 3) -> str:
    if not math.isfinite(value):
        return UNDEFINED
    return f"{value:,.0f}" if 10**significant <= round(value) < 1e12 else f"{value:.{significant}g}"


def _bytes(count: float) -> str:
    return EngFormatter("B", places=1)(count) if math.isfinite(count) else UNDEFINED
