"""What a reader must know before trusting a problem's table."""

from collections.abc import Iterator, Sequence

from pcngd.report.problems import Problem
from pcngd.report.selection import Method
from pcngd.report.setting import Setting

# Batches of whole classes never give quite the same count, so budgets this close are equal.
BUDGET_TOLERANCE = 1.05


def unequal_budgets(settings: Sequence[Setting]) -> str:
    """Their range in words, or nothing if they are equal. In examples seen, where every run counted them."""
    examples = [setting.estimate("examples") for setting in settings]
    if all(seen.count for seen in examples):
        budgets, unit = [seen.mean for seen in examples], "examples seen"
    else:
        budgets, unit = [setting.steps[-1] for setting in settings], "steps"
    if not budgets or max(budgets) <= BUDGET_TOLERANCE * min(budgets):
        return ""
    return f"{min(budgets):,.0f} to {max(budgets):,.0f} {unit}"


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
    best, rates = method.best, {setting.tuned["LR"] for setting in method.settings}
    if best.diverged:
        yield "A replica diverged at every setting, so these results are of survivors only"
    if not method.shared_seeds:
        yield "The settings share no seed, so each was scored on its own replicas"
    if spread := unequal_budgets(method.candidates):
        yield f"The best setting was chosen among unequal budgets ({spread})"
    if any(len(run.metrics.steps) > len(best.steps) for run in best.runs):
        yield "The replicas were measured at different steps, so curves, τ and the drop use only those they share"
    if len(rates) > 1 and best.tuned["LR"] in (min(rates), max(rates)):
        yield f"The best LR is the {'lowest' if best.tuned['LR'] == min(rates) else 'highest'} that was tried"
