"""Sets each split's accuracy beside its shift, which `python -m pcngd shift --save` has measured."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from pcngd.config.checks import is_pretrained
from pcngd.config.options import spelling
from pcngd.report import labels
from pcngd.report.problems import ComparedMethod, Problem
from pcngd.report.runs import DAMAGED, DEPTH_OF_A_RUN, Names, StoredRun, in_brief
from pcngd.report.statistics import Estimate, estimate, mean_of_known
from pcngd.report.sweep import Results
from pcngd.store import files

FOLDER = "shifts"
FORMAT = 1
SHIFTS = ("diversity", "correlation")


def _rising(interval: list[float]) -> list[float]:
    if interval[0] > interval[1]:
        raise ValueError("it ends before it starts")
    return interval


# Both shifts lie from 0 to 1; an estimate or its interval may stray outside.
Reading = Annotated[float, Field(ge=-1, le=2)]
Interval = Annotated[list[Reading], Field(min_length=2, max_length=2), AfterValidator(_rising)]


class SavedShift(BaseModel, strict=True, allow_inf_nan=False):
    """A saved file."""

    path: Path
    Dataset: str
    data_name: str
    data_options: dict[str, object]
    train_domains: Names
    test_domains: Names
    features: str | None = None  # the frozen network that saw the images, if one did
    diversity: Reading
    diversity_interval: Interval
    correlation: Reading
    correlation_interval: Interval

    def reading(self, name: str) -> tuple[float, ...]:
        """The shift of that name, and the two ends of its interval."""
        return getattr(self, name), *getattr(self, f"{name}_interval")

    def is_about(self, problem: Problem) -> bool:
        """It has the problem's data and training domains, and some or all of its test domains."""
        config = problem.config
        names = {PurePath(config[key]).name for key in ("DataFolder", "data_path") if isinstance(config.get(key), str)}
        has_same_lists = (self.train_domains, self.test_domains) == (problem.train_domains, problem.test_domains)
        # --blue gives each domain an intensity by its place in the lists.
        if labels.DOMAIN_MAKERS & set(self.data_options) and not has_same_lists:
            return False
        return bool(
            self.Dataset == config["Dataset"]
            and (config["data_path"] is None or self.data_name in names)
            and self.data_options == labels.data_options(config)
            and Counter(self.train_domains) == Counter(problem.train_domains)
            and Counter(self.test_domains) <= Counter(problem.test_domains)
        )


@dataclass(frozen=True, eq=False)
class DomainSplit:
    """A problem's training domains against some or all of its test domains."""

    problem: Problem
    test_domains: list[str]
    methods: list[ComparedMethod]
    shift: SavedShift | None
    command: str  # that measures the shift, where there is none

    @property
    def name(self) -> str:
        return labels.split_name(self.problem.config, self.test_domains)

    def accuracy(self, method: ComparedMethod, worst: bool = False, chosen: bool = False) -> Estimate:
        """At the best setting's last or chosen step: each replica's mean, or worst, over these domains."""
        places = [place for place, name in enumerate(self.problem.test_domains) if name in self.test_domains]
        values = method.best.values("test/domain_accuracy", chosen)[:, places]
        return estimate(np.fmin.reduce(values, axis=1) if worst else mean_of_known(values, 1))


@dataclass(frozen=True, eq=False)
class ShiftStudy:
    """The splits of one data set, with one network and one way to measure their shift."""

    name: str
    slug: str
    splits: list[DomainSplit]

    @property
    def methods(self) -> dict[str, str]:
        """Their names, and their labels: without the options that all have."""
        methods = [method for split in self.splits for method in split.methods]
        methods.sort(key=lambda method: (labels.rule_order(method.config), method.name))
        return labels.short_names({method.name: (method.algorithm, method.options) for method in methods})


def shift_studies(sweep: Results) -> tuple[list[ShiftStudy], list[StoredRun]]:
    """Also the shift files that are in none: damaged, or about no problem."""
    problems = [problem for problem in sweep.problems if problem.test_domains]
    homes = {sweep.folder, *(_home(sweep, problem) for problem in problems)} if problems else set()
    read = list(map(_read, sorted(path for home in homes for path in (home / FOLDER).glob("*.json"))))
    shifts = [file for file in read if isinstance(file, SavedShift)]
    left_out = [file for file in read if isinstance(file, StoredRun)]
    about = {problem: [shift for shift in shifts if shift.is_about(problem)] for problem in problems}
    families: dict[str, list[Problem]] = {}
    for problem in problems:
        families.setdefault(labels.problem_name(problem.config, with_domains=False), []).append(problem)
    found = {}
    for name, family in families.items():
        network = family[0].config["Architecture"]
        # Shifts between pixels and between a network's features are different measures, and share no axis.
        kinds = dict.fromkeys(shift.features for problem in family for shift in about[problem])
        for features in kinds or [network if is_pretrained(network) else None]:
            splits = [split for problem in family for split in _splits(sweep, problem, about[problem], features)]
            if splits := _each_once(splits):
                found[name + (f", shift in the features of {features}" if features else "")] = splits
    slugs = labels.distinct([labels.slug(f"shifts {name}") for name in found])
    studies = [
        ShiftStudy(labels.with_warning(name, splits[0].problem.selection.warning), slug, splits)
        for slug, (name, splits) in zip(slugs, found.items(), strict=True)
    ]
    used = {shift.path for fitting in about.values() for shift in fitting}
    cause = "no run has its data, data options, training domains and test domains"
    return studies, left_out + [StoredRun(shift.path, "unused", cause) for shift in shifts if shift.path not in used]


def _read(path: Path) -> SavedShift | StoredRun:
    try:
        content = files.read_object(path, "format")
        if content["format"] != FORMAT:
            return StoredRun(
                path, DAMAGED, f"it has format {content['format']}, and this version reads format {FORMAT}"
            )
        return SavedShift.model_validate(content | {"path": path})
    except files.Damaged as error:
        return StoredRun(path, DAMAGED, error.finding.replace(str(path), "it"))
    except ValidationError as error:
        return StoredRun(path, DAMAGED, in_brief(error))
    except RecursionError as error:
        return StoredRun(path, DAMAGED, str(error))


def _home(sweep: Results, problem: Problem) -> Path:
    """The FolderName of a problem's runs, unless that is above the folder that is reported on."""
    setting = problem.settings[0][1].folder.parts[len(sweep.folder.parts) :]
    return sweep.folder.joinpath(*setting[: 1 - DEPTH_OF_A_RUN])


def _splits(sweep: Results, problem: Problem, shifts: list[SavedShift], features: str | None) -> Iterator[DomainSplit]:
    fitting = [shift for shift in shifts if shift.features == features]
    if not any(len(shift.test_domains) == len(problem.test_domains) for shift in fitting):
        yield DomainSplit(problem, problem.test_domains, problem.methods, None, _command(sweep, problem, features))
    for shift in fitting:
        yield DomainSplit(problem, shift.test_domains, problem.methods, shift, "")


def _command(sweep: Results, problem: Problem, features: str | None) -> str:
    config = problem.config
    lists = {name: config[name] or ",".join(getattr(problem, name)) for name in ("train_domains", "test_domains")}
    words = ["python", "-m", "pcngd", "shift", config["Dataset"], config.get("data_path") or config["DataFolder"]]
    options = lists | labels.data_options(config) | ({"features": features} if features else {})
    for name, value in (options | {"save": _home(sweep, problem)}).items():
        if str(value).startswith("-"):
            words.append(f"{spelling(name)}={value}")
        else:
            words += [spelling(name)] if value is True else [spelling(name), str(value)]
    return shlex.join(words)


def _each_once(splits: list[DomainSplit]) -> list[DomainSplit]:
    """Where several problems hold a file's test domains, a method counts once: from the one with the fewest others."""
    seen = set()
    kept = {}
    for split in sorted(splits, key=lambda split: len(split.problem.test_domains)):
        place = split.shift.path if split.shift else split
        if methods := [method for method in split.methods if (place, method.name) not in seen]:
            seen |= {(place, method.name) for method in methods}
            kept[split] = replace(split, methods=methods)
    return [kept[split] for split in splits if split in kept]
