"""Scores a setting by auxiliary runs that each leave out one training domain (Gulrajani and Lopez-Paz, 2021)."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pcngd.report import labels
from pcngd.report.metrics import TEST_DOMAINS, TRAIN_DOMAINS, Config
from pcngd.report.results import LEFT_OUT_ACCURACY
from pcngd.report.runs import StoredRun
from pcngd.report.statistics import Array, mean_of_known
from pcngd.store.files import DIVERGED

FOLDER = "leave-one-out"  # runs in it are auxiliary, and nothing else
SCRIPT = "leave_one_out.sh"
LISTS = ("--train-domains", "--test-domains")


def obstacle(config: Config) -> str:
    """Why no training domain can be left out; empty if one can."""
    if len(config[TRAIN_DOMAINS]) < 2:
        return "there is only one training domain"
    if set(config[TRAIN_DOMAINS]) & set(config[TEST_DOMAINS]):
        return "a training domain is also a test domain"
    return "--blue gives a domain its colour by its place in the lists" if config.get("blue") else ""


class Auxiliaries:
    """Any run can serve: it needs the setting and the budget, the other training domains, and that one to test on."""

    def __init__(self, runs: Iterable[StoredRun]) -> None:
        self.accuracies: dict[object, list[tuple[Array, Array]]] = defaultdict(list)  # against progress, by replica
        self.diverged: set[object] = set()
        self.problems: dict[object, set[object]] = defaultdict(set)
        self.serving: set[object] = set()  # the keys of the problems whose runs have served
        for run in runs:
            self._add(run)

    def _add(self, run: StoredRun) -> None:
        for place, name in enumerate(run.config.get(TEST_DOMAINS, ())):
            key = _key(run.config, run.config[TRAIN_DOMAINS], name)
            self.problems[key].add(labels.problem_key(run.config))
            if run.counts:
                self.accuracies[key].append((_progress(run), run.metrics.curves["test/domain_accuracy"][:, place]))
            elif run.state == DIVERGED:
                self.diverged.add(key)

    def score(self, run: StoredRun) -> None:
        """Gives a finished run a curve: the mean over its left-out domains, each averaged over its replicas."""
        if not run.counts:
            return
        keys = _needed(run.config)
        self.serving.update(*(self.problems[key] for key in keys))
        if keys and all(self.accuracies[key] and key not in self.diverged for key in keys):
            by_domain = []
            for key in keys:
                curves = [np.interp(_progress(run), *replica, right=np.nan) for replica in self.accuracies[key]]
                by_domain.append(mean_of_known(np.array(curves), 0))
            run.metrics.curves[LEFT_OUT_ACCURACY] = np.mean(by_domain, 0)

    def commands(self, run: StoredRun, root: Path) -> dict[object, str]:
        """For the auxiliary runs that it lacks, by what they train, so that problems can share them."""
        config = run.config
        commands = {}
        for place, key in enumerate(_needed(config)):
            if not self.accuracies[key] and key not in self.diverged:
                train = _as_typed(config, config[TRAIN_DOMAINS])
                # With the test domains too, ColoredMNIST deals each domain the digits that it had.
                test = sorted([train.pop(place), *_as_typed(config, config[TEST_DOMAINS])])
                commands[_key(config, train, ",".join(test))] = _command(config, root, train, test)
        return commands


def script(commands: Iterable[str]) -> bytes:
    package = Path(__file__).absolute().parents[2]
    lines = [
        "#!/usr/bin/env bash",
        "# Makes the auxiliary runs that are missing. Run it where the sweep was run, and then the report again.",
        f"export PYTHONPATH={shlex.quote(str(package))}${{PYTHONPATH:+:$PYTHONPATH}}",
        f'[ -n "$PYTHON" ] || PYTHON={shlex.quote(sys.executable)}',
        *(f'"$PYTHON" -m MainBlock {command}' for command in commands),
    ]
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")


def _needed(config: Config) -> list[object]:
    if TEST_DOMAINS not in config or obstacle(config):
        return []
    names = config[TRAIN_DOMAINS]
    return [_key(config, names[:place] + names[place + 1 :], name) for place, name in enumerate(names)]


def _key(config: Config, train: Sequence[str], left_out: str) -> object:
    budget = next(((unit, config[unit]) for unit in ("rounds", "steps", "epochs") if config.get(unit)), None)
    method = config["algorithm"], labels.method_options(config), tuple(labels.tuned_values(config).items())
    sides = tuple(sorted(_as_typed(config, train))), *_as_typed(config, [left_out])
    # Only like runs serve. A first stage differs with the domains that it was trained on.
    likeness = tuple(item for item in sorted(config["likeness"].items()) if item[0] != "the first stage")
    return labels.problem_name(config, with_domains=False), config.get("blue"), method, likeness, budget, sides


def _as_typed(config: Config, names: Sequence[str]) -> list[str]:
    """ColoredMNIST calls a repeated flip probability 0.1#2."""
    return [name.partition("#")[0] if config["Dataset"] == "ColoredMNIST" else name for name in names]


def _progress(run: StoredRun) -> Array:
    """Its steps as shares of its budget: with one domain fewer, an epoch has other steps."""
    return np.array(run.metrics.steps) / max(1, run.budget)


def _command(config: Config, root: Path, train: Sequence[str], test: Sequence[str]) -> str:
    _, _, replica, _, *words = shlex.split(config["command"])  # python3 MainBlock.py i FolderName …
    before = ["", *words]
    kept = [word for word, flag in zip(words, before, strict=False) if not word.startswith(LISTS) and flag not in LISTS]
    lists = [f"{flag}={','.join(names)}" for flag, names in zip(LISTS, (train, test), strict=True)]
    return shlex.join([replica, str(root.absolute() / FOLDER), *kept, *lists])
