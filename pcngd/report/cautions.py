"""What a reader must know before trusting a problem's table."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from pcngd.report import leave_one_out
from pcngd.report.labels import COMMON_TUNED, counted
from pcngd.report.problems import ComparedMethod, Pair, Problem, Setting
from pcngd.report.results import CHOSEN, LEAVE_ONE_OUT, NO_VALIDATION, SELECTION_SCORE
from pcngd.report.runs import STOPPED_EARLY, StoredRun
from pcngd.report.selection import lead

# Batches of whole classes never give quite the same count, so budgets this close are equal.
BUDGET_TOLERANCE = 1.05
# A peak can hide in a gap between measurements that is wider than this share of the budget.
WIDEST_GAP = 0.25
MOST_NAMED_CLASSES = 5


def cautions(problem: Problem) -> list[str]:
    """Whole sentences: on the data, on the problem's runs together, and on each method."""
    found = [*_on_data(problem), *_on_selection(problem), *_on_unlike_runs(problem), *_on_comparison(problem)]
    methods_by_caution: dict[str, list[str]] = {}
    for method in problem.methods:
        for caution in _on_method(method):
            methods_by_caution.setdefault(caution, []).append(method.label)
    for caution, names in methods_by_caution.items():
        is_about_all = 2 < len(names) == len(problem.methods)
        found.append(f"{caution}: {'all methods' if is_about_all else '; '.join(names)}.")
    return found


def setting_cautions(problem: Problem, method: ComparedMethod, setting: Setting) -> list[str]:
    """For its row in summary.csv."""
    if not setting.is_best:
        return list(_partly_measured(setting))
    found = [sentence.removesuffix(".") for sentence in _on_data(problem)]
    if spread := unequal_budgets([rival.best for rival in problem.methods]):
        found.append(f"The methods are compared at unequal budgets ({spread})")
    return [*found, *_on_method(method)]


def pair_caution(pair: Pair) -> str:
    both = [pair.first.best, pair.second.best]
    causes = {
        "no shared seed": not both[0].seeds & both[1].seeds,
        "unequal budgets": bool(unequal_budgets(both)),
        "survivors only": any(setting.diverged for setting in both),
        "fewer replicas": any(setting.has_fewer_replicas for setting in both),
    }
    return ", ".join(cause for cause, holds in causes.items() if holds)


def _on_data(problem: Problem) -> Iterator[str]:
    configs = [run.config for run in problem.runs["run"] if not run.stands_in]
    yield from dict.fromkeys(sentence for config in configs for sentence in config.get("data_cautions", ()))
    for split, counts in problem.copies.items():
        by_class = [f"{count:,} of “{name}”" for name, count in zip(problem.classes, counts, strict=False) if count]
        if len(by_class) > MOST_NAMED_CLASSES:
            by_class = ["classes.csv has them by class"]
        if by_class:
            yield (
                f"The {split.replace('valid', 'validation')} split holds copies of "
                f"{counted(sum(counts), 'training example')} ({', '.join(by_class)}), so its scores are too high."
            )


def _on_selection(problem: Problem) -> Iterator[str]:
    if problem.selection is NO_VALIDATION:
        yield (
            "These runs have no validation data, so the report chooses nothing: scores are at the last step, and each "
            "setting is a method. To pick the best of them is to select on the test split."
        )
    if problem.selection is LEAVE_ONE_OUT and (cause := leave_one_out.obstacle(problem.config)):
        yield f"No training domain can be left out, since {cause}."
    elif problem.selection is LEAVE_ONE_OUT and problem.missing_auxiliaries:
        missing = counted(len(problem.missing_auxiliaries), "auxiliary run")
        yield f"Settings that lack {missing} are not scored; report/{leave_one_out.SCRIPT} makes them."
    for method in problem.failed:
        if any(setting.runs for setting in method.settings):
            yield f"{method.label} has no setting whose auxiliary runs all finished."
        elif any(setting.trials for setting in method.settings):
            yield f"{method.label} has no finished run, only trials of its search."
        else:
            yield f"{method.label} has no finished run."


def _on_unlike_runs(problem: Problem) -> Iterator[str]:
    runs = problem.runs
    digests = pd.DataFrame([run.config["likeness"] for run in runs["run"]], runs.index).fillna("")
    with_variants = runs[runs["method"] != runs["family"]]
    for family, variants in with_variants.groupby("family"):
        differs = digests.loc[variants.index].nunique() > 1
        examples = variants.drop_duplicates("method")
        folders = [f"{row.options[-1]} has {row.run.folder}" for row in examples.itertuples()]
        yield (
            f"The runs of {family} differ in {' and '.join(digests.columns[differs])}, so they are not averaged, "
            f"and are shown as separate methods: {'; '.join(folders)}."
        )
    # Methods of different names are compared all the same.
    counting = runs[runs["counts"] & (runs["method"] == runs["family"])]
    shapes = counting["run"].map(lambda run: repr([run.config[name] for name in ("GF", "DP", "loss")]))
    for what in (name for name in digests if name.startswith(("the network", "the version"))):
        if (digests[what][counting.index].groupby(shapes).nunique() > 1).any():
            yield f"The methods' runs differ in {what}, so a difference between them may be due to that."
            break


def _on_comparison(problem: Problem) -> Iterator[str]:
    if spread := unequal_budgets([method.best for method in problem.methods]):
        yield f"The methods are compared at unequal budgets: {spread}."
    yield from _reversal(problem)
    runs = problem.runs["run"][problem.runs["counts"]]
    if len({run.config["tau_threshold"] for run in runs}) > 1:
        yield f"The runs have different thresholds for τ; {problem.threshold:g} is used for all."
    for run in runs:
        yield from run.cautions


def _reversal(problem: Problem) -> Iterator[str]:
    """The pair of methods whose order the last step reverses by most."""
    result, words = next(iter(problem.compared.items()))
    at_chosen = {method.label: 100 * method.best.estimate(CHOSEN + result).mean for method in problem.methods}
    at_last = {method.label: 100 * method.best.estimate(result).mean for method in problem.methods}
    reversals = []
    for leader, rival in permutations(at_chosen, 2):
        gain = at_chosen[leader] - at_chosen[rival]
        lag = at_last[rival] - at_last[leader]
        if round(gain, 1) > 0 and round(lag, 1) > 0:
            sentence = (
                f"The last step ranks the methods differently. In test {words}, {leader} is {gain:.1f} points ahead "
                f"of {rival} at the chosen step, and {lag:.1f} behind at the last."
            )
            reversals.append((gain + lag, sentence))
    if reversals:
        yield max(reversals)[1]


def _on_method(method: ComparedMethod) -> Iterator[str]:
    best = method.best
    if best.diverged:
        yield "A replica diverged at the chosen setting, so these results are of survivors only (try a lower LR)"
    if best.has_fewer_replicas:
        yield f"With {counted(len(best.runs), 'replica')}, these results rest on fewer replicas than others do"
    if any(not setting.seeds & best.seeds for setting in method.candidates):
        yield "Some settings share no seed with the best, so each was scored on its own replicas"
    for setting in method.settings:
        if len(setting.runs) == 1 and not setting.competes and not setting.diverged and _seems_better(setting, best):
            yield f"{setting.label} validates better than the chosen setting, but on one replica only (run the others)"
    if spread := unequal_budgets(method.candidates):
        yield f"The best setting was chosen among unequal budgets ({spread})"
    if any(not set(run.metrics.steps) <= set(best.steps) for run in best.runs):
        yield "The replicas were measured at different steps, so the curves use only those that they share"
    if any(run.state == STOPPED_EARLY for run in best.runs):
        yield "Replicas stopped early, so each has its own last step, and curves average those still running"
    if method.selection.chooses_step and any(_is_sparse(run, method.selection.place(run)) for run in best.runs):
        yield "Measurements are too sparse to find the peak (run anew with --even-measurements 12)"
    if method.config.get("noise") and not method.config.get("private"):
        yield (
            "Noise is added, but no ε holds, since the runs had --no-secret-noise or were made by version 0.1.0 "
            "(run them again to get one)"
        )
    yield from _partly_measured(best)
    yield from _at_an_edge(method, best, "The best")
    if method.best_shifted is not best:
        yield from _at_an_edge(method, method.best_shifted, "After logit adjustment, the best")


def _seems_better(setting: Setting, best: Setting) -> bool:
    return lead(pd.Series(setting.by_seed(SELECTION_SCORE)), pd.Series(best.by_seed(SELECTION_SCORE))) > 0


def _at_an_edge(method: ComparedMethod, best: Setting, subject: str) -> Iterator[str]:
    """A search should reach past the best value on both sides."""
    for name, value in best.tuned.items():
        if (name != "LR" and name in COMMON_TUNED) or isinstance(value, str | bool) or value == 0:
            continue
        tried = {setting.tuned[name] for setting in method.settings if name in setting.tuned}
        if len(tried) > 1 and value in (min(tried), max(tried)):
            end = "lowest" if value == min(tried) else "highest"
            yield f"{subject} {name.replace('_', ' ')} is the {end} that was tried"


def _is_sparse(run: StoredRun, place: int) -> bool:
    """Runs on clients can be measured only between rounds."""
    progress = run.metrics.curves.get("round", np.array(run.metrics.steps))
    gaps = np.diff(progress[max(0, place - 1) : place + 2])
    return bool((gaps > max(1, WIDEST_GAP * _allowed(run, progress[-1]))).any())


def unequal_budgets(settings: Sequence[Setting]) -> str:
    """Their range in words, or nothing if they are equal. In examples seen, where every run counted them.

    Rules with clients are also compared at equal rounds, in which they see different examples by design.
    """
    ranges = {}
    for unit, result in (("rounds", "rounds"), ("examples seen", "examples"), ("steps", "step")):
        spent = [np.mean(list(map(_allowed, setting.runs, setting.results[result]))) for setting in settings]
        if not np.isnan(spent).any():
            ranges[unit] = min(spent, default=0), max(spent, default=0)
    if "examples seen" in ranges:
        del ranges["steps"]
    if any(most <= BUDGET_TOLERANCE * least for least, most in ranges.values()):
        return ""
    return " and ".join(f"{least:,.0f} to {most:,.0f} {unit}" for unit, (least, most) in ranges.items())


def _allowed(run: StoredRun, spent: float) -> float:
    """What it would have spent had it not stopped early."""
    return spent * run.budget / max(1, run.metrics.steps[-1])


def _partly_measured(setting: Setting) -> Iterator[str]:
    """A measure that is null at the last step of only some replicas is averaged over the others."""
    keys_by_count: dict[int, list[str]] = {}
    for key in dict.fromkeys(key for run in setting.runs for key in run.metrics.curves):
        count = sum(not np.isnan(run.metrics.curve(key)[-1]).all() for run in setting.runs)
        if 0 < count < len(setting.runs):
            keys_by_count.setdefault(count, []).append(key)
    for count, keys in keys_by_count.items():
        yield f"The mean of {', '.join(keys)} is over only {count} of {len(setting.runs)} replicas"
