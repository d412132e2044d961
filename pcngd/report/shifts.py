"""Sets each split's accuracy beside the shift between its training and its test domains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pcngd.config.checks import is_pretrained
from pcngd.report import labels
from pcngd.report.problems import Problem, Sweep
from pcngd.report.runs import LeftOut
from pcngd.report.selection import Method
from pcngd.report.shift_files import Shift, command_for_shift, read_shifts
from pcngd.report.statistics import Estimate, estimate, mean_of_known


@dataclass(frozen=True, eq=False)
class Split:
    """A problem's training domains against some or all of its test domains."""

    problem: Problem
    test_domains: list[str]
    methods: list[Method]
    shift: Shift | None
    command: str  # that measures the shift, where there is none

    @property
    def name(self) -> str:
        return labels.split_name(self.problem.config, self.test_domains)

    def accuracy(self, method: Method, worst: bool = False) -> Estimate:
        """At the method's best setting: each replica's mean, or worst, over these test domains."""
        places = [place for place, name in enumerate(self.problem.test_domains) if name in self.test_domains]
        values = method.best.curves("test/domain_accuracy")[:, -1, places]
        return estimate(np.fmin.reduce(values, axis=1) if worst else mean_of_known(values, 1))


@dataclass(frozen=True, eq=False)
class ShiftStudy:
    """The splits of one data set, with one network and one way to measure their shift."""

    name: str
    slug: str
    splits: list[Split]

    @property
    def methods(self) -> dict[str, str]:
        """Their names, and their labels: without the options that all have."""
        ordered = sorted(
            (method for split in self.splits for method in split.methods),
            key=lambda method: (labels.rule_order(method.config), method.name),
        )
        options = {method.name: (method.algorithm, labels.method_options(method.config)) for method in ordered}
        return {
            name: ", ".join(
                [algorithm, *(one for one in own if not all(one in other for _, other in options.values()))]
            )
            for name, (algorithm, own) in options.items()
        }


def shift_studies(sweep: Sweep) -> tuple[list[ShiftStudy], list[LeftOut]]:
    """Also the shift files that are in none: damaged, or about no problem."""
    shifts, left_out = read_shifts(sweep)
    about = {one: [shift for shift in shifts if shift.is_about(one)] for one in sweep.problems if one.test_domains}
    families: dict[str, list[Problem]] = {}
    for problem in about:
        families.setdefault(labels.problem_name(problem.config, with_domains=False), []).append(problem)
    found = {}
    for name, problems in families.items():
        network = problems[0].config["Architecture"]
        # Shifts between pixels and between a network's features are different measures, and share no axis.
        kinds = dict.fromkeys(shift.features for problem in problems for shift in about[problem])
        for features in kinds or [network if is_pretrained(network) else None]:
            splits = [split for problem in problems for split in _splits(sweep, problem, about[problem], features)]
            if splits := _each_once(splits):
                found[name + (f", shift in the features of {features}" if features else "")] = splits
    slugs = labels.distinct([labels.slug(f"shifts {name}") for name in found])
    studies = [
        ShiftStudy(name + splits[0].problem.selection.warning, slug, splits)
        for slug, (name, splits) in zip(slugs, found.items(), strict=True)
    ]
    used = {shift.path for own in about.values() for shift in own}
    cause = "no run has its data, data options, training domains and test domains"
    return studies, left_out + [LeftOut(shift.path, "unused", cause) for shift in shifts if shift.path not in used]


def _splits(sweep: Sweep, problem: Problem, shifts: list[Shift], features: str | None) -> Iterator[Split]:
    own = [shift for shift in shifts if shift.features == features]
    if not any(len(shift.split["test_domains"]) == len(problem.test_domains) for shift in own):
        yield Split(problem, problem.test_domains, problem.methods, None, command_for_shift(sweep, problem, features))
    for shift in own:
        yield Split(problem, shift.split["test_domains"], problem.methods, shift, "")


def _each_once(splits: list[Split]) -> list[Split]:
    """Where several problems hold a file's test domains, a method counts once: from the one with the fewest others."""
    seen = set()
    kept = {}
    for split in sorted(splits, key=lambda one: len(one.problem.test_domains)):
        place = split.shift.path if split.shift else split
        if methods := [method for method in split.methods if (place, method.name) not in seen]:
            seen |= {(place, method.name) for method in methods}
            kept[split] = replace(split, methods=methods)
    return [kept[split] for split in splits if split in kept]
