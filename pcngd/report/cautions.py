"""What a reader must know before trusting a problem's table."""

from collections.abc import Iterator, Sequence

import numpy as np

from pcngd.report.labels import COMMON_TUNED
from pcngd.report.problems import Problem
from pcngd.report.selection import Method
from pcngd.report.setting import Setting

# Batches of whole classes never give quite the same count, so budgets this close are equal.
BUDGET_TOLERANCE = 1.05


def unequal_budgets(settings: Sequence[Setting]) -> str:
    """Their range in words, or nothing if they are equal. In examples seen, where every run counted them.

    Rules with clients are also compared at equal rounds, in which they see different examples by design.
    """
    examples = [setting.estimate("examples") for setting in settings]
    if all(seen.count for seen in examples):
        budgets = {"examples seen": [seen.mean for seen in examples]}
    else:
        budgets = {"steps": [setting.steps[-1] for setting in settings]}
    rounds = [setting.estimate("rounds") for setting in settings]
    if all(taken.count for taken in rounds):
        budgets = {"rounds": [taken.mean for taken in rounds]} | budgets
    if not settings or any(max(spent) <= BUDGET_TOLERANCE * min(spent) for spent in budgets.values()):
        return ""
    return " and ".join(f"{min(spent):,.0f} to {max(spent):,.0f} {unit}" for unit, spent in budgets.items())


def partly_measured(setting: Setting) -> Iterator[str]:
    """A measure that is null at the last step of only some replicas is averaged over the others."""
    by_count: dict[int, list[str]] = {}
    for key in setting.runs[0].metrics.curves if len(setting.runs) > 1 else ():
        last = np.array([run.metrics.curves[key][-1] for run in setting.runs]).reshape(len(setting.runs), -1)
        if 0 < (count := int((~np.isnan(last)).any(1).sum())) < len(setting.runs):
            by_count.setdefault(count, []).append(key)
    for count, keys in by_count.items():
        yield f"The mean of {', '.join(keys)} is over only {count} of {len(setting.runs)} replicas"


def cautions(problem: Problem) -> list[str]:
    found = [f"{method.label} has no finished run." for method in problem.failed]
    if spread := unequal_budgets([method.best for method in problem.methods]):
        found.append(f"The methods are compared at unequal budgets: {spread}.")
    runs = [run for method in problem.methods for setting in method.settings for run in setting.runs]
    if len({run.config["tau_threshold"] for run in runs}) > 1:
        found.append(f"The runs have different thresholds for τ; {problem.threshold:g} is used for all.")
    by_caution: dict[str, list[str]] = {}
    for method in problem.methods:
        for caution in method_cautions(method):
            by_caution.setdefault(caution, []).append(method.label)
    return found + [f"{caution}: {'; '.join(names)}." for caution, names in by_caution.items()]


def method_cautions(method: Method) -> Iterator[str]:
    best = method.best
    if best.diverged:
        yield "A replica diverged at every setting, so these results are of survivors only"
    if not method.shared_seeds:
        yield "The settings share no seed, so each was scored on its own replicas"
    if spread := unequal_budgets(method.candidates):
        yield f"The best setting was chosen among unequal budgets ({spread})"
    if any(len(run.metrics.steps) > len(best.steps) for run in best.runs):
        yield "The replicas were measured at different steps, so curves, τ and the drop use only those they share"
    yield from partly_measured(best)
    # A search of these should reach past the best value on both sides.
    for name in (
        "LR",
        *(name for name, value in best.tuned.items() if name not in COMMON_TUNED and not isinstance(value, str)),
    ):
        tried = {setting.tuned[name] for setting in method.settings if name in setting.tuned}
        if len(tried) > 1 and best.tuned.get(name) in (min(tried), max(tried)):
            end = "lowest" if best.tuned[name] == min(tried) else "highest"
            yield f"The best {name.replace('_', ' ')} is the {end} that was tried"
