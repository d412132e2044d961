"""Sets each split's accuracy beside the shift between its training and its test domains."""

from dataclasses import dataclass, replace

import numpy as np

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
    """The splits of one data set, with one network."""

    name: str
    slug: str
    splits: list[Split]

    @property
    def methods(self) -> dict[str, str]:
        """Their names, and their labels: without the options that all have."""
        ordered = sorted(
            (method for split in self.splits for method in split.methods),
            key=lambda method: (labels.rule_order(method.algorithm), method.name),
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
    by_name: dict[str, list[Split]] = {}
    used = set()
    for problem in sweep.problems:
        if not problem.test_domains:
            continue
        own = [shift for shift in shifts if shift.is_about(problem)]
        used |= {shift.path for shift in own}
        name = labels.problem_name(problem.config, with_domains=False) + problem.selection.warning
        splits = by_name.setdefault(name, [])
        if not any(len(shift.split["test_domains"]) == len(problem.test_domains) for shift in own):
            splits.append(
                Split(problem, problem.test_domains, problem.methods, None, command_for_shift(sweep, problem))
            )
        splits += [Split(problem, shift.split["test_domains"], problem.methods, shift, "") for shift in own]
    cause = "no run has its data, data options, training domains and test domains"
    left_out += [LeftOut(shift.path, "unused", cause) for shift in shifts if shift.path not in used]
    # By the first problem's own name, so that the oracle's figures replace the others'.
    plain = [labels.problem_name(splits[0].problem.config, with_domains=False) for splits in by_name.values()]
    slugs = labels.distinct([labels.slug(f"shifts {name}") for name in plain])
    studies = [ShiftStudy(name, slug, _each_once(by_name[name])) for name, slug in zip(by_name, slugs, strict=True)]
    return [study for study in studies if study.splits], left_out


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
