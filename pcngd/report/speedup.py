"""Compares runs that differ only in K, the number of clients, and H, the local steps of a round."""

import math
from dataclasses import dataclass

import numpy as np

from pcngd.report import labels
from pcngd.report.problems import ComparedMethod, Problem, Setting
from pcngd.report.results import SELECTION_SCORE
from pcngd.report.sweep import Results

Family = list[tuple[Problem, ComparedMethod, int]]  # each with its H


@dataclass(frozen=True)
class Point:
    clients: int
    local_steps: int
    setting: Setting | None  # None: no run finished
    steps: float  # until the goal; infinite where it was not reached

    @property
    def caution(self) -> str:
        if self.setting is None:
            return "no finished run"
        return "" if self.steps < math.inf else "not reached"


@dataclass(frozen=True, eq=False)
class Speedup:
    name: str
    slug: str
    goal: str  # what the steps lead to, in words
    points: list[Point]  # by K, then by H

    @property
    def base(self) -> Point:
        return self.points[0]

    def of(self, point: Point) -> float:
        """NaN unless both it and the base reached the goal, and had to train for it."""
        known = 0 < self.base.steps < math.inf and 0 < point.steps < math.inf
        return self.base.steps / point.steps if known else math.nan

    @property
    def caution(self) -> str:
        if 0 < self.base.steps < math.inf:
            return ""
        base = f"There is no speed-up, since the base (K = {self.base.clients:,}, H = {self.base.local_steps:,})"
        if self.base.setting is None:
            return f"{base} has no finished run; finish it, or try a lower LR."
        if self.base.steps:
            return f"{base} does not reach {self.goal}; train it for longer, or lower --threshold."
        return f"{base} has {self.goal} at step 0; raise --threshold."


def speedups(sweep: Results) -> list[Speedup]:
    """One for each rule that ran with several K or H. The steps are τ."""
    families: dict[object, Family] = {}
    for problem in sweep.problems:
        for method in problem.all_methods:
            if steps := labels.local_steps(method.config):
                key = labels.problem_key(problem.config)[:-1], problem.threshold, _rule(method)
                families.setdefault(key, []).append((problem, method, steps))
    found = [family for family in families.values() if len(family) > 1]
    names = labels.distinct([_name(family) for family in found], "{} (data {})")
    slugs = labels.distinct([labels.slug(f"speedup {name}") for name in names])
    return list(map(_speedup, names, slugs, found))


def _name(family: Family) -> str:
    problem, method, _ = family[0]
    return f"{labels.problem_name(problem.config, with_clients=False)}: {_rule(method)}"


def _speedup(name: str, slug: str, family: Family) -> Speedup:
    points = []
    for problem, method, local_steps in family:
        setting = _fastest_on_validation(method)
        steps = setting.median("tau") if setting else math.inf
        points.append(Point(len(problem.clients), local_steps, setting, steps))
    points.sort(key=lambda point: (point.clients, point.local_steps))
    return Speedup(name, slug, f"a test macro recall of {family[0][0].threshold:g}", points)


def _fastest_on_validation(method: ComparedMethod) -> Setting | None:
    """The LR that ends highest is seldom the one that gets there first. A tie goes to the higher score."""

    def slowness(setting: Setting) -> tuple[float, float, bool]:
        return setting.median("valid_tau"), -np.nan_to_num(setting.estimate(SELECTION_SCORE).mean), not setting.is_best

    return min(method.candidates, key=slowness, default=None)


def _rule(method: ComparedMethod) -> str:
    """Its name without H."""
    work = [option for option in method.options if option.startswith("local steps ")]
    return labels.method_name(method.algorithm, method.options, without=work)
