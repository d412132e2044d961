"""Groups a folder's runs: problems hold methods, which hold settings, which hold replicas."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from pcngd.errors import BadInput, choose
from pcngd.report import labels
from pcngd.report.runs import Config, LeftOut, Run, read_runs
from pcngd.report.selection import ORACLE, VALIDATION, Method, Selection
from pcngd.report.setting import gather
from pcngd.report.statistics import Array
from pcngd.store.dynamics import rarest

Replica = tuple[Config, Run | LeftOut]
MethodKey = tuple[str, tuple[str, ...]]  # the algorithm and its options


@dataclass(frozen=True, eq=False)
class Problem:
    """Runs on the same data with the same network: only these are compared."""

    name: str
    slug: str  # its name as a folder
    config: Config  # of one of its runs
    methods: list[Method]  # each has a best setting
    failed: list[Method]  # these have no finished run
    shared_options: tuple[str, ...]
    threshold: float
    selection: Selection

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
        return list(self.config.get("client_names", ()))

    @property
    def holdings(self) -> Array:
        """The training examples of each client and class."""
        counts: Array = self.config["client_class_counts"]
        return counts

    @property
    def train_domains(self) -> list[str]:
        return list(self.config.get("train_domain_names", ()))

    @property
    def test_domains(self) -> list[str]:
        return list(self.config.get("test_domain_names", ()))

    @property
    def ranking(self) -> list[Method]:
        """By the selection's score. A method that has only survivors to show comes last."""
        return sorted(
            self.methods, key=lambda one: (one.best.diverged > 0, -one.best.estimate(self.selection.result).mean)
        )

    def method(self, name: str) -> Method:
        """By its name or its label."""
        known = {one.label: one for one in self.methods} | {one.name: one for one in self.methods}
        return known[choose(name, known, "method")]


@dataclass(frozen=True)
class Sweep:
    folder: Path
    problems: list[Problem]
    left_out: list[LeftOut]

    @property
    def finished(self) -> int:
        return sum(len(one.runs) for problem in self.problems for method in problem.methods for one in method.settings)


def load(folder: str | Path, threshold: float | None = None, jobs: int = 1, oracle: bool = False) -> Sweep:
    """Reads every run below `folder`. `threshold` replaces the runs' own `tau_threshold`.

    With `oracle`, the best settings of problems with domains are chosen on the test domains.
    """
    root = Path(folder)
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder; give the FolderName of a sweep.")
    left_out: list[LeftOut] = []
    groups: dict[object, list[Replica]] = defaultdict(list)
    for run in read_runs(root, jobs):
        if run.config is not None:
            groups[labels.problem_key(run.config)].append((run.config, run))
        elif isinstance(run, LeftOut):
            left_out.append(run)
    if not groups and not left_out:
        raise BadInput(f"{root} holds no runs; give the FolderName of a sweep, or start one with PythonRunManager.sh.")
    ordered = sorted(groups.values(), key=lambda replicas: _natural(labels.problem_name(replicas[0][0])))
    names = labels.distinct([labels.problem_name(replicas[0][0]) for replicas in ordered], "{} (data {})")
    slugs = labels.distinct(list(map(labels.slug, names)))
    problems = [_problem(*parts, threshold, oracle) for parts in zip(names, slugs, ordered, strict=True)]
    if oracle and not any(problem.test_domains for problem in problems):
        raise BadInput(f"--oracle selects on the test domains, and no run in {root} has any; leave it out.")
    for problem in problems:
        left_out += [
            run for method in problem.methods + problem.failed for one in method.settings for run in one.left_out
        ]
    return Sweep(root, problems, sorted(left_out, key=lambda run: _natural(str(run.folder))))


def _problem(name: str, slug: str, replicas: list[Replica], threshold: float | None, oracle: bool) -> Problem:
    selection = ORACLE if oracle and "test_domain_names" in replicas[0][0] else VALIDATION
    if threshold is None:
        threshold = Counter(config["tau_threshold"] for config, _ in replicas).most_common(1)[0][0]
    tree: dict[MethodKey, dict[tuple[tuple[tuple[str, float], ...], Path], list[Run | LeftOut]]] = {}
    configs: dict[MethodKey, Config] = {}
    for config, run in replicas:
        key = config["algorithm"], labels.method_options(config)
        configs.setdefault(key, config)
        settings = tree.setdefault(key, {})
        settings.setdefault((tuple(labels.tuned_values(config).items()), run.folder.parent), []).append(run)
    shared = tuple(option for option in next(iter(tree))[1] if all(option in options for _, options in tree))
    methods = [
        Method(
            algorithm,
            ", ".join([algorithm, *options]),
            ", ".join([algorithm, *(option for option in options if option not in shared)]),
            [gather(runs, dict(tuned), threshold) for (tuned, _), runs in sorted(tree[algorithm, options].items())],
            configs[algorithm, options],
            selection,
        )
        for algorithm, options in sorted(tree, key=lambda key: _method_order(configs[key], key[1]))
    ]
    finished, failed = [one for one in methods if one.candidates], [one for one in methods if not one.candidates]
    return Problem(name + selection.warning, slug, replicas[0][0], finished, failed, shared, threshold, selection)


def _method_order(config: Config, options: tuple[str, ...]) -> tuple[object, ...]:
    work = config["local_epochs"] or 1, config["local_steps"] or 1
    return labels.rule_order(config), config["algorithm"], work, len(options), options


def _natural(text: str) -> str:
    """Sorts imbalance 7 before imbalance 60, and 100 clients before 1,000 clients."""
    return re.sub(r"\d[\d,]*(?= client)|\d+", lambda digits: digits[0].replace(",", "").zfill(12), text)
