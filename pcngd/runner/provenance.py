"""What made a run: the commit, and a digest of each definition, by which an edit is noticed."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from pcngd.algorithms import Algorithm
from pcngd.algorithms.per_class import Rule
from pcngd.config.entries import Entry
from pcngd.data.samplers import whole_set
from pcngd.errors import BadInput, notice
from pcngd.runner import behaviour
from pcngd.runner.code_digest import PACKAGE, code_digest, is_users
from pcngd.runner.settings import Settings
from pcngd.store.migrations import RELEASED
from pcngd.store.names import short_digest
from pcngd.training.losses import parts_of

# The weightings of CodeBlocks.py that a user's rule may call, each with the built-in rule that it alone makes.
FORMULAS = {"mean": "the rule GD", "unit_norm": "the rule PCNGD"}
# An edit of one of these changes no step.
ONLY_OBSERVING = ("the measure", "the score")


def commit() -> str | None:
    """Of the checkout that pcngd runs from; None once it is installed."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(describe, cwd=PACKAGE.parent, capture_output=True, text=True).stdout.strip() or None
    return None


def step_digests(settings: Settings) -> dict[str, str]:
    """Of the definitions that decide a step, but for the network.

    A built-in one counts by what it computes, and a user's by its code.
    """
    training = settings.training
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        digests = dict(_of_algorithm(algorithm) for algorithm in settings.algorithms.values())
        for entry in filter(None, (training.loss_entry, training.weights_entry)):
            digests[f"the loss {entry.name}"] = _of_entry("the loss", entry)
        digests[f"the schedule {training.schedule_entry.name}"] = _of_entry("the schedule", training.schedule_entry)
        entry = training.optimizer_entry
        is_plain = entry.name == "sgd" and not training.momentum and not training.weight_decay
        what = "plain descent under" if is_plain else "the optimiser"
        digests[f"{what} {entry.name}"] = _of_entry(what, entry)
    return digests


def users_digest(definition: object) -> str:
    return code_digest(definition, _formula_by_behaviour)


def edited(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A run that was stored without some digest had that definition as released."""
    began_with = {**now, **RELEASED, **stored}
    return [what for what in now if began_with[what] != now[what] and _are_comparable(began_with[what], now[what])]


def check_unedited(stored: Mapping[str, str], now: Mapping[str, str], folder: Path, accept_edits: bool) -> None:
    for what in stored.keys() & now.keys():
        if not _are_comparable(stored[what], now[what]):
            notice(f"{folder} began under another version of Python, so an edit of {what} would not show.")
    for what in edited(stored, now):
        if not accept_edits and not what.startswith(ONLY_OBSERVING):
            raise BadInput(
                f"{what} has been edited since {folder} was run. Restore it, give the new one another name or "
                "FolderName, or add --accept-edits to go on all the same."
            )
        notice(f"{what} has been edited since {folder} began.", "warning")


class StateWatch:
    """Refuses a definition that keeps a state outside the checkpoint, since its run would resume wrongly."""

    def __init__(self, settings: Settings, algorithms_at_work: Mapping[str, Algorithm]) -> None:
        self.settings = settings
        self.algorithms = list({**settings.algorithms, **algorithms_at_work}.values())
        self.at_start = self._digests()

    def check(self) -> None:
        if self.settings.run.accept_edits:
            return
        for what, digest in self._digests().items():
            if digest != self.at_start[what]:
                raise BadInput(
                    f"{what} changes a global, class or enclosed variable, which no checkpoint holds, so this run "
                    "would resume wrongly. Keep a rule's state on self, made in start(), and a loss's in its head. "
                    "If the variable does not affect the steps, add --accept-edits."
                )

    def _digests(self) -> dict[str, str]:
        training = self.settings.training
        watched = {
            f"the loss {training.loss_entry.name}": parts_of(training.loss_entry).function,
            f"the schedule {training.schedule_entry.name}": training.schedule_entry.definition,
        }
        for algorithm in self.algorithms:
            functions = [value for value in vars(algorithm).values() if _is_function(value)]
            watched[f"the rule {algorithm.name}"] = [type(algorithm), *functions]
        return {what: code_digest(definition, without=self.algorithms) for what, definition in watched.items()}


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, torch.nn.Module)


def _of_algorithm(algorithm: Algorithm) -> tuple[str, str]:
    what = f"the rule {algorithm.name}"
    if what not in RELEASED or is_users(type(algorithm)):
        return what, users_digest(algorithm)
    # An option that chooses a formula keeps its value. Other values name the run's folder, and are no edit.
    defaults = {name: option.default for name, option in algorithm.declared().items()}
    forms = {name: value for name, value in algorithm.values().items() if name == "rescale" and value != defaults[name]}
    what += "".join(f" with --{name} {value}" for name, value in forms.items())
    return what, _behaviour_or_code(behaviour.of_algorithm(algorithm.replaced(**defaults | forms)), algorithm)


def _of_entry(kind: str, entry: Entry) -> str:
    definition = vars(entry.definition) if parts_of(entry) is entry.definition else entry.definition
    if f"{kind} {entry.name}" not in RELEASED:
        return users_digest(definition)
    # The folder names the options' values, so their defaults do not count.
    entry = Entry(entry.name, entry.definition, dict.fromkeys(entry.options, 0.7))
    results = {
        "the loss": behaviour.of_loss(entry),
        "the schedule": behaviour.of_schedule(entry),
        "the optimiser": behaviour.of_optimizer(entry, has_options=True),
        "plain descent under": behaviour.of_optimizer(entry, has_options=False),
    }
    return _behaviour_or_code(results[kind], definition)


def _behaviour_or_code(results: Any, definition: object) -> str:
    try:
        return short_digest(behaviour.rounded(results))
    except Exception:  # edited so that it serves only the user's own problem
        return code_digest(definition)


def _formula_by_behaviour(function: FunctionType) -> str | None:
    if function.__module__ != "CodeBlocks" or function.__qualname__ not in FORMULAS:
        return None
    digest = _behaviour_or_code(behaviour.of_algorithm(Rule(whole_set, function)), function)
    return function.__name__ if digest == RELEASED[FORMULAS[function.__name__]] else digest


def _are_comparable(stored: str, now: str) -> bool:
    """Digests of code are, only under one version of Python."""
    versions = {digest.partition(" ")[2] for digest in (stored, now)}
    return len(versions) == 1 or "" in versions
