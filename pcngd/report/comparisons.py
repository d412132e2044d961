"""All that a report compares across problems: imbalance ratios, speed-ups and shifts."""

from dataclasses import dataclass

from pcngd.report import labels
from pcngd.report.problems import Problem
from pcngd.report.results import CHOSEN
from pcngd.report.runs import StoredRun
from pcngd.report.shifts import ShiftStudy, shift_studies
from pcngd.report.speedup import Speedup, speedups
from pcngd.report.statistics import Estimate, estimate
from pcngd.report.sweep import Results


@dataclass(frozen=True, eq=False)
class RatioStudy:
    """Problems that differ only in `--imbalance`."""

    name: str
    slug: str
    problems: dict[str, Problem]  # by their ratio, rising

    @property
    def score(self) -> str:
        first = next(iter(self.problems.values()))
        return f"test {next(iter(first.compared.values()))} at the {first.selection.step} step"

    @property
    def table(self) -> dict[str, dict[str, Estimate]]:
        """By method and ratio."""
        methods = [method for problem in self.problems.values() for method in problem.methods]
        methods.sort(key=lambda method: (labels.rule_order(method.config), len(method.options), method.name))
        names = labels.short_names({method.name: (method.algorithm, method.options) for method in methods})
        table = {label: dict.fromkeys(self.problems, estimate([])) for label in names.values()}
        for ratio, problem in self.problems.items():
            for method in problem.methods:
                table[names[method.name]][ratio] = method.best.estimate(CHOSEN + next(iter(problem.compared)))
        return table


@dataclass(frozen=True)
class Across:
    speedups: list[Speedup]
    shifts: list[ShiftStudy]
    left_out: list[StoredRun]  # shift files
    ratios: list[RatioStudy]


def across(sweep: Results) -> Across:
    return Across(speedups(sweep), *shift_studies(sweep), _ratio_studies(sweep))


def _ratio_studies(sweep: Results) -> list[RatioStudy]:
    families: dict[str, list[Problem]] = {}
    for problem in sorted(sweep.problems, key=lambda problem: problem.config["imbalance"] or 0):
        name = labels.with_warning(labels.problem_name(problem.config | {"imbalance": None}), problem.selection.warning)
        if problem.methods:
            families.setdefault(name, []).append(problem)
    studies = []
    for name, family in families.items():
        ratios = [_ratio(problem) for problem in family]
        if len(set(ratios)) > 1:
            problems = dict(zip(labels.distinct(ratios, "{} (data {})"), family, strict=True))
            studies.append(RatioStudy(name, labels.slug(f"ratios {name}"), problems))
    return studies


def _ratio(problem: Problem) -> str:
    ratio = problem.config["imbalance"]
    return f"{ratio:g}" if ratio else "uncut"
