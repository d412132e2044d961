"""What a reader must know before trusting a problem's table."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from pcngd.report import leave_one_out
from pcngd.report.labels import COMMON_TUNED, counted
from pcngd.report.problems import Pair, Problem
from pcngd.report.runs import Run
from pcngd.report.selection import CHOSEN, LEAVE_ONE_OUT, NO_VALIDATION, Method, Setting

# Batches of whole classes never give quite the same count, so budgets this close are equal.
BUDGET_TOLERANCE = 1.05
# A peak can hide in a gap between measurements that is wider than this share of the budget.
WIDEST_GAP = 0.25


def cautions(problem: Problem) -> list[str]:
    found = list(_problem_cautions(problem))
    by_caution: dict[str, list[str]] = {}
    for method in problem.methods:
        for caution in method_cautions(method):
            by_caution.setdefault(caution, []).append(method.label)
    for caution, names in by_caution.items():
        found.append(f"{caution}: {'all methods' if 2 < len(names) == len(problem.methods) else '; '.join(names)}.")
    return found


def _problem_cautions(problem: Problem) -> Iterator[str]:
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
        if any(one.runs for one in method.settings):
            yield f"{method.label} has no setting whose auxiliary runs all finished."
        else:
            searched = any(one.trials for one in method.settings)
            yield f"{method.label} has no finished run{', only trials of its search' * searched}."
    if spread := unequal_budgets([method.best for method in problem.methods]):
        yield f"The methods are compared at unequal budgets: {spread}."
    if reversal := _reversal(problem):
        yield reversal
    runs = [run for _, setting in problem.settings for run in setting.runs]
    if len({run.config["tau_threshold"] for run in runs}) > 1:
        yield f"The runs have different thresholds for τ; {problem.threshold:g} is used for all."
    for run in runs:
        for name in run.cut_files:
            yield f"{run.folder / name} is cut short. The run's scores count, but those weights cannot be loaded."


def _reversal(problem: Problem) -> str:
    """The pair of methods whose order the last step reverses by most."""
    result, words = next(iter(problem.compared.items()))
    reversed_pairs = []
    for first, second in permutations(problem.methods, 2):
        chosen, last = (first.best.estimate(n).mean - second.best.estimate(n).mean for n in (CHOSEN + result, result))
        if round(100 * chosen, 1) > 0 > round(100 * last, 1):
            reversed_pairs.append((chosen - last, first.label, 100 * chosen, second.label, -100 * last))
    if not reversed_pairs:
        return ""
    _, leader, lead, rival, lag = max(reversed_pairs)
    return (
        f"The last step ranks the methods differently. In test {words}, {leader} is {lead:.1f} points ahead of "
        f"{rival} at the chosen step, and {lag:.1f} behind at the last."
    )


def method_cautions(method: Method) -> Iterator[str]:
    best = method.best
    if best.diverged:
        yield "A replica diverged at every setting, so these results are of survivors only"
    if not method.shared_seeds:
        yield "The settings share no seed, so each was scored on its own replicas"
    if spread := unequal_budgets(method.candidates):
        yield f"The best setting was chosen among unequal budgets ({spread})"
    if any(not set(run.metrics.steps) <= set(best.steps) for run in best.runs):
        yield "The replicas were measured at different steps, so curves, τ and the drop use only those they share"
    if best.stopped_early:
        yield "Replicas stopped early, so each has its own last step, and curves average those still running"
    if method.selection.chooses_step and any(_is_sparse(run, method.selection.place(run)) for run in best.runs):
        yield "Measurements are too sparse to find the peak (run anew with --even-measurements 12)"
    yield from partly_measured(best)
    # A search should reach past the best value on both sides.
    for name, value in best.tuned.items():
        if (name == "LR" or name not in COMMON_TUNED) and not isinstance(value, str | bool):
            tried = {setting.tuned[name] for setting in method.settings if name in setting.tuned}
            if len(tried) > 1 and value in (min(tried), max(tried)):
                end = "lowest" if value == min(tried) else "highest"
                yield f"The best {name.replace('_', ' ')} is the {end} that was tried"


def _is_sparse(run: Run, place: int) -> bool:
    """Runs on clients can be measured only between rounds."""
    progress = run.metrics.curves["round"] if "round" in run.metrics.curves else np.array(run.metrics.steps)
    gaps = np.diff(progress[max(0, place - 1) : place + 2])
    return bool((gaps > max(1, WIDEST_GAP * _allowed(run, progress[-1]))).any())


def pair_caution(pair: Pair) -> str:
    both = [pair.first.best, pair.second.best]
    causes = {
        "no shared seed": not set(both[0].seeds) & set(both[1].seeds),
        "unequal budgets": bool(unequal_budgets(both)),
        "survivors only": any(setting.diverged for setting in both),
    }
    return ", ".join(cause for cause, holds in causes.items() if holds)


def unequal_budgets(settings: Sequence[Setting]) -> str:
    """Their range in words, or nothing if they are equal. In examples seen, where every run counted them.

    Rules with clients are also compared at equal rounds, in which they see different examples by design.
    """
    budgets = {}
    for unit, result in (("rounds", "rounds"), ("examples seen", "examples"), ("steps", "step")):
        spent = [np.mean(list(map(_allowed, one.runs, one.by_seed(result).values()))) for one in settings]
        if not np.isnan(spent).any() and not (unit == "steps" and "examples seen" in budgets):
            budgets[unit] = min(spent, default=0), max(spent, default=0)
    if any(most <= BUDGET_TOLERANCE * least for least, most in budgets.values()):
        return ""
    return " and ".join(f"{least:,.0f} to {most:,.0f} {unit}" for unit, (least, most) in budgets.items())


def _allowed(run: Run, spent: float) -> float:
    """What it would have spent had it not stopped early."""
    return spent * run.budget / max(1, run.metrics.steps[-1])


def partly_measured(setting: Setting) -> Iterator[str]:
    """A measure that is null at the last step of only some replicas is averaged over the others."""
    by_count: dict[int, list[str]] = {}
    for key in dict.fromkeys(key for run in setting.runs for key in run.metrics.curves):
        count = sum(not np.isnan(run.metrics.curves.get(key, [np.nan])[-1]).all() for run in setting.runs)
        if 0 < count < len(setting.runs):
            by_count.setdefault(count, []).append(key)
    for count, keys in by_count.items():
        yield f"The mean of {', '.join(keys)} is over only {count} of {len(setting.runs)} replicas"
