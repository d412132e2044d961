"""Compares runs that differ only in K, the number of clients, and H, the local steps of a round."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcngd.report import labels
from pcngd.report.problems import Problem, Sweep
from pcngd.report.selection import Method, Setting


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


def speedups(sweep: Sweep, goal: tuple[str, Callable[[Setting], float]] | None = None) -> list[Speedup]:
    """One for each rule that ran with several K or H. The steps are τ, unless `goal` names and counts others."""
    families: dict[object, list[tuple[Problem, Method, int]]] = {}
    for problem in sweep.problems:
        for method in problem.methods + problem.failed:
            if steps := labels.local_steps(method.config):
                key = labels.problem_key(problem.config)[:-1], problem.threshold, _rule(method)
                families.setdefault(key, []).append((problem, method, steps))
    found = [family for family in families.values() if len(family) > 1]
    names = [f"{labels.problem_name(one.config, with_clients=False)}: {_rule(rule)}" for (one, rule, _), *_ in found]
    names = labels.distinct(names, "{} (data {})")
    slugs = labels.distinct([labels.slug(f"speedup {name}") for name in names])
    return [_speedup(*parts, goal) for parts in zip(names, slugs, found, strict=True)]


def _speedup(
    name: str, slug: str, family: list[tuple[Problem, Method, int]], goal: tuple[str, Callable[[Setting], float]] | None
) -> Speedup:
    points = []
    for problem, method, local_steps in family:
        setting, steps = None, math.inf
        if method.candidates:
            setting = min(method.candidates, key=goal[1]) if goal else _fastest_on_validation(method)
            steps = goal[1](setting) if goal else setting.median_tau
        points.append(Point(len(problem.clients), local_steps, setting, steps))
    words = goal[0] if goal else f"a test macro recall of {family[0][0].threshold:g}"
    return Speedup(name, slug, words, sorted(points, key=lambda point: (point.clients, point.local_steps)))


def _fastest_on_validation(method: Method) -> Setting:
    """The LR that ends highest is seldom the one that gets there first. A tie goes to the higher score."""

    def slowness(setting: Setting) -> tuple[float, float]:
        taus = dict(zip(setting.seeds, setting.taus("valid"), strict=True))
        return float(np.median([taus[seed] for seed in method.shared_seeds or taus])), -method.score(setting).mean

    return min(method.candidates, key=slowness)


def _rule(method: Method) -> str:
    """Its name without H."""
    return ", ".join([method.algorithm, *(one for one in method.options if not one.startswith("local steps "))])
