"""From the combinations that PythonRunManager.sh lists to the runs of a sweep, each checked and named."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import MainBlock
from pcngd.cli import search
from pcngd.config import checks
from pcngd.errors import BadInput
from pcngd.runner.command_line import read_command_line
from pcngd.runner.naming import run_path, setting_path
from pcngd.runner.settings import POSITIONAL, Settings
from pcngd.store.plan import BUDGETS

FIELDS = (*POSITIONAL, "Algorithm", "Imbalance")  # what the shell lists for each combination
USUAL_IMBALANCE = "10"
EVEN_MEASUREMENTS = "12"  # under LR=auto, so that a trial can pause early and its best step is found


@dataclass(frozen=True)
class Run:
    variables: dict[str, str]
    varied: tuple[str, ...]  # options from Vary
    options: tuple[str, ...]  # the sweep's own
    seed: int | None  # the sweep's

    @property
    def replica(self) -> int:
        return int(self.variables["SampleIndex"])

    @property
    def first_guess(self) -> float | None:
        """Of a search; None where the rate is given."""
        word, colon, start = self.variables["LR"].partition(":")
        return (
            None
            if word.lower() != "auto"
            else checks.positive(start, "the rate after LR=auto:")
            if colon
            else search.START
        )

    def label(self) -> str:
        named = " ".join(f"{name}={self.variables[name]}" for name in ("LR", "BS", "GF", "DP"))
        problem = "{Dataset} imbalance={Imbalance} {Architecture} {Algorithm}".format(**self.variables)
        return " ".join([f"replica {self.replica}: {problem}", named, *self.varied])

    def words(self) -> list[str]:
        """MainBlock.py's arguments. A search stands at its first guess."""
        variables = self.variables | ({} if self.first_guess is None else {"LR": repr(self.first_guess)})
        words = [*(variables[name] for name in POSITIONAL), "--algorithm", variables["Algorithm"]]
        words += [] if self.seed is None else ["--seed", str(self.seed + self.replica)]
        words += [] if variables["Imbalance"] == "none" else ["--imbalance", variables["Imbalance"]]
        return [*words, *self.varied, *self.options]

    def at(self, rate: float, replica: int) -> "Run":
        return replace(self, variables=self.variables | {"LR": f"{rate:g}", "SampleIndex": str(replica)})

    def with_options(self, *more: str) -> "Run":
        return replace(self, options=(*self.options, *more))

    def has_validation_data(self) -> bool:
        return self.settings().data.valid_from != "none"

    def settings(self) -> Settings:
        params = read_command_line(self.words(), MainBlock.DEFAULTS)

        import CodeBlocks  # only now, so that most refusals do not wait for torch

        return CodeBlocks.checked(params)

    def name(self) -> str:
        """Of its folder, below FolderName."""
        settings = self.settings()
        if self.first_guess is None:
            return run_path(settings).relative_to(settings.run.FolderName).as_posix()
        at_auto = setting_path(replace(settings, training=settings.training.replaced(LR="auto")))
        return (at_auto / f"Sample{self.replica}").as_posix()

    def entry(self) -> dict[str, Any]:
        """For the plan."""
        values = self.settings().values()
        return {"label": self.label(), "budget": {unit: values.get(unit) for unit in BUDGETS}}


def runs_of(listed: Sequence[str], vary: str, options: Sequence[str], seed: int | None) -> Iterator[Run]:
    """An option wins over its variable."""
    given = _given(options)
    variations = _variations(vary, given)
    for start in range(0, len(listed), len(FIELDS)):
        variables = dict(zip(FIELDS, listed[start : start + len(FIELDS)], strict=True))
        variables |= {name.title(): given[f"--{name}"] for name in ("algorithm", "imbalance") if given.get(f"--{name}")}
        for varied in variations:
            run = Run(variables, varied, tuple(options), seed)
            sets_measurements = any(word.startswith(("--measure", "--even-")) for word in (*given, *varied))
            if variables["LR"].lower().startswith("auto") and not sets_measurements:
                run = run.with_options("--even-measurements", EVEN_MEASUREMENTS)
            yield run


def with_usual_imbalance(run: Run) -> Run:
    """Only the published, balanced sets are cut unasked."""
    if run.variables["Imbalance"] != "usual":
        return run
    whole = replace(run, variables=run.variables | {"Imbalance": "none"})
    is_published = whole.settings().data.reader.is_published
    return replace(run, variables=run.variables | {"Imbalance": USUAL_IMBALANCE}) if is_published else whole


def stored_seed(path: Path) -> int | None:
    if not path.exists():
        return None
    if not path.read_bytes().strip().isdigit():
        raise BadInput(f"{path} does not hold a seed; set Seed, or restore the file.")
    return int(path.read_bytes())


def _given(options: Sequence[str]) -> dict[str, str]:
    words = [part for word in options for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return {word: following for word, following in zip(words, [*words[1:], ""], strict=False) if word.startswith("--")}


def _variations(vary: str, given: dict[str, str]) -> list[tuple[str, ...]]:
    """Every combination of Vary's lists, as options."""
    lists: dict[str, list[str]] = {}
    for entry in vary.split():
        match = re.fullmatch(r"-*([a-z][a-z0-9_-]*)=(.*[^|].*)", entry)
        if not match:
            raise BadInput(f"Vary takes words such as 'momentum=0|0.9', not {entry!r}.")
        flag = "--" + match[1].replace("_", "-")
        if flag in ("--algorithm", "--imbalance", "--seed"):
            raise BadInput(f"{flag} has a variable of its own; take it out of Vary.")
        if flag in given or flag in lists:
            raise BadInput(f"{flag} is given twice; list all its values once, in Vary.")
        lists[flag] = [f"{flag}={value}" for value in match[2].split("|") if value]
    return list(product(*lists.values()))
