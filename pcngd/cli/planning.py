"""From the combinations that PythonRunManager.sh lists to the runs of a sweep, each checked and named."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pcngd.cli import search
from pcngd.cli.processes import Helper
from pcngd.config import checks
from pcngd.errors import BadInput, notice
from pcngd.runner.command_line import read_command_line
from pcngd.runner.naming import run_path, setting_path
from pcngd.runner.settings import POSITIONAL
from pcngd.store.plan import BUDGETS

FIELDS = (*POSITIONAL, "Algorithm", "Imbalance")  # what the shell lists for each combination
USUAL_IMBALANCE = "10"
EVEN_MEASUREMENTS = "12"  # under LR=auto, so that a trial can pause early and its best step is found
USUAL_IMPORTS = (
    "pcngd.cli.tuning",
    "pcngd.runner.assembly",
    "pcngd.runner.record",
    "torch.fx.experimental.symbolic_shapes",  # autograd imports it, and with it sympy
    "torch.utils.tensorboard",
    "tensorboard.plugins.hparams.summary_v2",
    "PIL.GifImagePlugin",
    "PIL.JpegImagePlugin",
    "PIL.PngImagePlugin",
    "PIL.ImageFont",
)


class Scripts(NamedTuple):
    """The modules that a sweep drives. They go by name, since its children import them."""

    main_block: str = "MainBlock"  # runs as a script, and has DEFAULTS
    code_blocks: str = "CodeBlocks"  # has checked(params) and Bricks(params)


@dataclass(frozen=True)
class Run:
    """One combination of a sweep's settings."""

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
        if word.lower() != "auto":
            return None
        return checks.positive(start, "the rate after LR=auto:") if colon else search.START

    def setting(self) -> str:
        named = " ".join(f"{name}={self.variables[name]}" for name in ("LR", "BS", "GF", "DP"))
        problem = "{Dataset} imbalance={Imbalance} {Architecture} {Algorithm}".format(**self.variables)
        return " ".join([problem, named, *self.varied])

    def label(self) -> str:
        return f"replica {self.replica}: {self.setting()}"

    def words(self) -> list[str]:
        """MainBlock.py's arguments. A search stands at its first guess."""
        variables = self.variables
        if self.first_guess is not None:
            variables = variables | {"LR": repr(self.first_guess)}
        words = [*(variables[name] for name in POSITIONAL), "--algorithm", variables["Algorithm"]]
        if self.seed is not None:
            words += ["--seed", str(self.seed + self.replica)]
        if variables["Imbalance"] not in ("none", "usual"):
            words += ["--imbalance", variables["Imbalance"]]
        return [*words, *self.varied, *self.options]

    def at(self, rate: float) -> "Run":
        return self.with_variables(LR=f"{rate:g}")

    def with_variables(self, **variables: str) -> "Run":
        return replace(self, variables=self.variables | variables)

    def with_options(self, *more: str) -> "Run":
        return replace(self, options=(*self.options, *more))


class Facts(NamedTuple):
    """What a run's checked settings say."""

    name: str  # of its folder, below FolderName
    search: str  # the folder of its setting at LRauto
    values: dict[str, Any]  # of the few options that a sweep reads
    idle: set[str]  # the options that cannot act on it
    has_published_data: bool


class RunPlanner:
    """Checks and names runs. That needs torch and the user's definitions, so it is done in the `helper`."""

    def __init__(self, scripts: Scripts, helper: Helper) -> None:
        self.scripts = scripts
        self.helper = helper
        self._facts: dict[tuple[str, ...], Facts] = {}

    def params(self, run: Run) -> dict[str, Any]:
        """Needs no torch, so most refusals do not wait for it."""
        return read_command_line(run.words(), import_module(self.scripts.main_block).DEFAULTS)

    def facts(self, run: Run) -> Facts:
        words = tuple(replace(run, seed=None).words())
        if words not in self._facts:
            self._facts[words] = self.helper.call(_facts_of, self.scripts, self.params(run))
        return self._facts[words]

    def name(self, run: Run) -> str:
        """Of its folder, below FolderName. While its rate is open, it has LRauto in it."""
        if run.first_guess is None:
            return self.facts(run).name
        return f"{self.facts(run).search}/Sample{run.replica}"

    def entry(self, run: Run) -> dict[str, Any]:
        """What the plan holds of it."""
        values = self.facts(run).values
        return {"label": run.label(), "budget": {unit: values[unit] for unit in BUDGETS}}

    def checked(self, listed: Sequence[Run]) -> tuple[list[Run], list[str]]:
        """The valid runs, one for each folder, and the labels of those that were refused."""
        runs: dict[str, Run] = {}
        refusals: dict[str, str] = {}
        for run in listed:
            try:
                run = self._completed(run)
                runs.setdefault(self.name(run), run)
            except BadInput as error:
                if str(error) not in refusals.values():
                    notice(str(error), "error")
                refusals[run.label()] = str(error)
        return self._without_idle_variations(list(runs.values())), list(refusals)

    def _completed(self, run: Run) -> Run:
        """Names the network and the imbalance that were left open. Only the published sets are cut unasked."""
        facts = self.facts(run)
        if run.first_guess is not None and facts.values["private"] and facts.values["valid_from"] == "none":
            raise BadInput("a private run on the clients' own data has no validation data; give LR a number.")
        if run.variables["Imbalance"] == "usual":
            run = run.with_variables(Imbalance=USUAL_IMBALANCE if facts.has_published_data else "none")
        return run.with_variables(Architecture=facts.values["Architecture"])

    def _without_idle_variations(self, runs: list[Run]) -> list[Run]:
        """A list in Vary goes to the runs that it is for. One that is for none stays, and gets its notice."""
        useful = {word for run in runs for word in run.varied if _name_in(word) not in self.facts(run).idle}
        kept = []
        for run in runs:
            idle = self.facts(run).idle
            varied = tuple(word for word in run.varied if _name_in(word) not in idle or word not in useful)
            kept.append(replace(run, varied=varied))
        return kept


def _facts_of(scripts: Scripts, params: Mapping[str, Any]) -> Facts:
    settings = import_module(scripts.code_blocks).checked(params)
    values = settings.values()
    at_auto = replace(settings, training=settings.training.replaced(LR="auto"))
    return Facts(
        name=run_path(settings).relative_to(settings.run.FolderName).as_posix(),
        search=setting_path(at_auto).as_posix(),
        values={name: values.get(name) for name in (*BUDGETS, "Architecture", "valid_from", "logit_shift", "private")},
        idle=set(settings.idle),
        has_published_data=settings.data.reader.is_published,
    )


def libraries_for(params: Mapping[str, Any]) -> list[str]:
    """The slow imports of a run with these params. One that is missed here only costs each run its time."""
    modules = list(USUAL_IMPORTS)
    if params.get("wandb") != "off":
        modules += ["wandb", "pandas"]  # it imports pandas when it first logs
    if params.get("optimizer") not in (None, "sgd") or params.get("momentum") or params.get("weight_decay"):
        modules.append("torch._dynamo")  # torch.optim imports it
    if params["Dataset"].lower() in ("table", "clientfolder"):
        modules.append("pcngd.data.table.rows")
    if params["Architecture"].lower().startswith(("torchvision:", "timm:")):
        modules.append("torchvision")
    return modules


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


def _name_in(option: str) -> str:
    return option.partition("=")[0].removeprefix("--").replace("-", "_")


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
