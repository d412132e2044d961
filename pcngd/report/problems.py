"""Groups a folder's runs: problems hold methods, which hold settings, which hold replicas."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from pcngd.errors import BadInput, choose
from pcngd.report import labels
from pcngd.report.leave_one_out import FOLDER as AUXILIARY_FOLDER
from pcngd.report.leave_one_out import Auxiliaries
from pcngd.report.metrics import CLIENTS, TEST_DOMAINS, TRAIN_DOMAINS, Config
from pcngd.report.runs import AnyRun, LeftOut, Run, Trial, has_validation, read_runs
from pcngd.report.selection import LEAVE_ONE_OUT, NO_VALIDATION, ORACLE, VALIDATION, Method, Selection, Setting, gather
from pcngd.report.statistics import Array, Estimate, paired
from pcngd.store.dynamics import rarest

Replica = tuple[Config, AnyRun]
MethodKey = tuple[str, tuple[str, ...]]  # the algorithm and its options
# The results by which methods are compared, and their names in words. The first leads.
COMPARED = {"macro_recall": "macro recall", "worst_recall": "worst-class recall", "accuracy": "accuracy"}
COMPARED_ON_DOMAINS = {
    "mean_domain_accuracy": "mean domain accuracy",
    "worst_domain_accuracy": "worst domain accuracy",
    "macro_recall": "macro recall",
}


@dataclass(frozen=True)
class Pair:
    first: Method
    second: Method

    def difference(self, result: str) -> Estimate:
        """Between their best settings, seed by seed."""
        return paired(self.first.best.by_seed(result), self.second.best.by_seed(result))


@dataclass(frozen=True, eq=False)
class Problem:
    """Runs on the same data with the same network: only these are compared."""

    name: str
    slug: str  # its name as a folder
    config: Config  # of one of its runs
    methods: list[Method]  # each has a best setting
    failed: list[Method]  # these have none
    shared_options: tuple[str, ...]
    threshold: float
    selection: Selection
    missing_auxiliaries: dict[object, str] = field(default_factory=dict)  # their commands

    @property
    def classes(self) -> list[str]:
        return list(self.config["classes"])

    @property
    def counts(self) -> list[int]:
        return list(self.config["class_counts"])

    @property
    def rarest(self) -> int:
        return rarest(self.counts)

    @property
    def clients(self) -> list[str]:
        """Their names; empty where the runs have none. So are the two lists of domains."""
        return list(self.config.get(CLIENTS, ()))

    @property
    def holdings(self) -> Array:
        """The training examples of each client and class."""
        counts: Array = self.config["client_class_counts"]
        return counts

    @property
    def train_domains(self) -> list[str]:
        return list(self.config.get(TRAIN_DOMAINS, ()))

    @property
    def test_domains(self) -> list[str]:
        return list(self.config.get(TEST_DOMAINS, ()))

    @property
    def settings(self) -> list[tuple[Method, Setting]]:
        return [(method, setting) for method in self.methods + self.failed for setting in method.settings]

    @property
    def compared(self) -> dict[str, str]:
        return COMPARED_ON_DOMAINS if self.test_domains else COMPARED

    @property
    def ranking(self) -> list[Method]:
        """By the selection's score, if there is one. A method that has only survivors to show comes last."""

        def order(method: Method) -> tuple[bool, float]:
            score = method.best.estimate("selection_score")
            return method.best.diverged > 0, -score.mean if score.count else 0

        return sorted(self.methods, key=order)

    @property
    def pairs(self) -> list[Pair]:
        """The higher in the ranking comes first, and so do the pairs of the leader."""
        return [Pair(*methods) for methods in combinations(self.ranking, 2)]

    def method(self, name: str) -> Method:
        """By its name or its label."""
        known = {one.label: one for one in self.methods} | {one.name: one for one in self.methods}
        return known[choose(name, known, "method")]


@dataclass(frozen=True)
class Sweep:
    folder: Path
    problems: list[Problem]
    left_out: list[LeftOut]
    auxiliary: Sequence[Run] = ()  # they serve to leave out one domain, and are in no problem

    @property
    def finished(self) -> int:
        return sum(len(setting.runs) for problem in self.problems for _, setting in problem.settings)

    @property
    def trials(self) -> int:
        return sum(len(setting.trials) for problem in self.problems for _, setting in problem.settings)

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    @property
    def missing_auxiliaries(self) -> list[str]:
        return list(
            {key: one for problem in self.problems for key, one in problem.missing_auxiliaries.items()}.values()
        )


def load(
    folder: str | Path, threshold: float | None = None, jobs: int = 1, oracle: bool = False, leave_one_out: bool = False
) -> Sweep:
    """Reads every run below `folder`. `threshold` replaces the runs' own `tau_threshold`.

    Problems with domains are selected on the test domains with `oracle`, and by auxiliary runs with `leave_one_out`.
    """
    root = Path(folder)
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder; give the FolderName of a sweep.")
    if oracle and leave_one_out:
        raise BadInput("--oracle and --leave-one-out are two ways to select; give one.")
    runs = read_runs(root, jobs)
    if not runs:
        raise BadInput(f"{root} holds no runs; give the FolderName of a sweep, or start one with PythonRunManager.sh.")
    on_domains = ORACLE if oracle else LEAVE_ONE_OUT if leave_one_out else VALIDATION
    if on_domains is not VALIDATION and not any(TEST_DOMAINS in (run.config or ()) for run in runs):
        flag = "--oracle" if oracle else "--leave-one-out"
        raise BadInput(f"{flag} selects among runs on domains, and no run in {root} has any; leave it out.")

    auxiliaries, apart = Auxiliaries(), []
    groups: dict[object, list[Replica]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: isinstance(run, Trial)):  # so that a group's first is one that counts
        auxiliaries.add(run)
        if run.config is None or run.folder.relative_to(root).parts[-5:-4] == (AUXILIARY_FOLDER,):
            apart.append(run)
            continue
        key: object = labels.problem_key(run.config)
        if isinstance(run, Trial) and run.stands_in:
            name = labels.problem_name(run.config | {"valid_from": "none"})
            key = next((key for key, own in groups.items() if labels.problem_name(own[0][0]) == name), key)
        groups[key].append((run.config, run))
    for run in (run for replicas in groups.values() for _, run in replicas if isinstance(run, Run)):
        auxiliaries.score(run)

    problems = []
    for key, replicas in groups.items():
        problem = _problem(replicas, threshold, on_domains)
        if problem.selection is LEAVE_ONE_OUT and key in auxiliaries.serving and not problem.methods:
            apart += [run for _, run in replicas]
            continue
        for _, setting in problem.settings:
            problem.missing_auxiliaries.update(auxiliaries.commands(setting.runs[0], root) if setting.runs else {})
            apart += setting.left_out
        problems.append(problem)
    left_out = sorted((run for run in apart if isinstance(run, LeftOut)), key=lambda run: _natural(str(run.folder)))
    return Sweep(root, _named(problems), left_out, [run for run in apart if isinstance(run, Run)])


def _named(problems: list[Problem]) -> list[Problem]:
    """In order, and each with a name of its own."""
    problems = sorted(problems, key=lambda problem: _natural(problem.name))
    names = labels.distinct([problem.name for problem in problems], "{} (data {})")
    slugs = labels.distinct(list(map(labels.slug, names)))
    return [
        replace(problem, name=labels.with_warning(name, problem.selection.warning), slug=slug)
        for problem, name, slug in zip(problems, names, slugs, strict=True)
    ]


def _problem(replicas: list[Replica], threshold: float | None, on_domains: Selection) -> Problem:
    first = replicas[0][0]
    selection = on_domains if TEST_DOMAINS in first else VALIDATION if has_validation(first) else NO_VALIDATION
    if threshold is None:
        threshold = Counter(config["tau_threshold"] for config, _ in replicas).most_common(1)[0][0]
    by_method: dict[MethodKey, list[Replica]] = defaultdict(list)
    for config, run in replicas:
        by_method[config["algorithm"], labels.method_options(config)].append((config, run))
    if selection is NO_VALIDATION:
        by_method = {key: own for method in by_method.items() for key, own in _by_setting(*method).items()}
    named = {", ".join([algorithm, *options]): (algorithm, options) for algorithm, options in by_method}
    methods = []
    for name, label in labels.short_names(named).items():
        algorithm, options = named[name]
        own = by_method[algorithm, options]
        methods.append(
            Method(algorithm, name, label, _settings(own, threshold, selection), own[0][0], selection, options)
        )
    methods.sort(key=_method_order)
    shared = labels.shared_options([method.options for method in methods])
    finished, failed = [one for one in methods if one.candidates], [one for one in methods if not one.candidates]
    return Problem(labels.problem_name(first), "", first, finished, failed, shared, threshold, selection)


def _by_setting(method: MethodKey, replicas: list[Replica]) -> dict[MethodKey, list[Replica]]:
    """Where nothing can be chosen, each setting is a method. A search's trials stay with its winner."""
    names = labels.varying(labels.tuned_values(config) for config, run in replicas if not isinstance(run, Trial))
    methods: dict[MethodKey, list[Replica]] = defaultdict(list)
    winners: dict[object, MethodKey] = {}
    for config, run in replicas:
        values = {name: value for name, value in labels.tuned_values(config).items() if name in names}
        key = method[0], (*method[1], *labels.in_words(values))
        winner = winners.setdefault(tuple((values | {"LR": 0}).items()), key)
        methods[winner if isinstance(run, Trial) else key].append((config, run))
    return methods


def _settings(replicas: list[Replica], threshold: float, selection: Selection) -> list[Setting]:
    grouped: dict[tuple[tuple[tuple[str, float], ...], Path], list[AnyRun]] = defaultdict(list)
    for config, run in replicas:
        # One setting lies in several folders where its trials stand in for it, and where each second stage names its
        # own replica of the first.
        is_scattered = selection is NO_VALIDATION or labels.first_stage(config) != config.get("init_from")
        grouped[tuple(labels.tuned_values(config).items()), Path() if is_scattered else run.folder.parent].append(run)
    return [gather(runs, dict(tuned), threshold, selection) for (tuned, _), runs in sorted(grouped.items())]


def _method_order(method: Method) -> tuple[object, ...]:
    work = method.config["local_epochs"] or 1, method.config["local_steps"] or 1
    return labels.rule_order(method.config), method.algorithm, work, len(method.options), method.options


def _natural(text: str) -> str:
    """Sorts imbalance 7 before imbalance 60, and 100 clients before 1,000 clients."""
    return re.sub(r"\d[\d,]*(?= client)|\d+", lambda digits: digits[0].replace(",", "").zfill(12), text)
