"""Finds the run folders and the plans, and reads each run or says why it cannot count."""

import math
import os
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from pcngd.errors import BadInput
from pcngd.report.metrics import (
    CLIENTS,
    MEAN_DOMAIN,
    TEST_DOMAINS,
    TRAIN_DOMAINS,
    Config,
    Metrics,
    Unusable,
    in_brief,
    read_metrics,
)
from pcngd.report.parallel import map_in_processes
from pcngd.store import files
from pcngd.store.files import DIVERGED, FINISHED, UNFINISHED
from pcngd.store.measures import SELECTED_BY
from pcngd.store.plan import FAILED, PLAN, Plan

STOPPED_EARLY, TRIAL = "stopped early", "trial"
DAMAGED, MISMATCHED, NOT_STARTED = "damaged", "mismatched", "not started"
DEPTH_OF_A_RUN = 4  # FolderName/data/network/rule/Sample1


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    metrics: Metrics
    state: str = FINISHED  # or stopped early
    cut_files: tuple[str, ...] = ()  # of weights, which the scores do not need

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def budget(self) -> int:
        """The steps that it was allowed."""
        return int(self.config["budget"]) if self.state == STOPPED_EARLY else self.metrics.steps[-1]


@dataclass(frozen=True)
class Trial:
    """A run of a search at a rate that has not won. It has done its job wherever it stopped."""

    folder: Path
    config: Config
    steps: int
    score: float  # its highest validation macro recall; NaN if it diverged or has not begun
    diverged: bool
    stands_in: bool = False  # for runs without validation data
    state: str = TRIAL


@dataclass(frozen=True)
class LeftOut:
    """A run that is in no average."""

    folder: Path
    state: str
    cause: str
    config: Config | None = None


AnyRun = Run | Trial | LeftOut
Names = Annotated[list[str], Field(min_length=1)]
Counts = list[Annotated[int, Field(ge=0, lt=2**53)]]


class _Config(BaseModel, strict=True, allow_inf_nan=False):
    """What the report itself reads of config.json."""

    Dataset: str
    Architecture: str
    DataFolder: str
    data_fingerprint: str
    algorithm: str
    kind: Literal["classes", "clients", "domains"]
    rule_order: int
    LR: float = Field(gt=0)
    BS: int
    GF: int
    DP: float
    seed: int
    budget: int
    tau_threshold: float = Field(gt=0, le=1)
    delta: float
    imbalance: float | None
    local_steps: int | None
    local_epochs: int | None
    first_steps: int | None
    named: Annotated[dict[Literal["data", "network", "rule"], list[str]], Field(min_length=3)]
    tuned: list[str]
    own_measures: list[str] = []
    classes: Names
    class_counts: Counts
    client_names: Names = []
    client_class_counts: list[Counts] = []
    train_domain_names: Names = []
    test_domain_names: Names = []


def read_runs(root: Path, jobs: int) -> list[AnyRun]:
    """Also the runs that a plan names and that never started."""
    folders, homes, missing = _walk(root)
    found = set(map(os.path.realpath, folders))
    trials: dict[str, bool] = {}
    for home in [*homes, *(one for one in root.resolve().parents[:DEPTH_OF_A_RUN] if (one / PLAN).exists())]:
        try:
            plan = Plan(home)
        except BadInput:
            missing.append(LeftOut(home / PLAN, DAMAGED, "delete it, and the sweep's command writes it again"))
            continue
        trials |= _trials(plan)
        for name, entry in plan.runs.items():
            folder = home / name
            if os.path.realpath(folder) not in found and (home in homes or folder.is_relative_to(root.resolve())):
                state = FAILED if entry.get("crashed") else NOT_STARTED
                missing.append(LeftOut(folder, state, f"{entry.get('label', name)}; the sweep's command runs it"))
    tasks = [(folder, trials.get(os.path.realpath(folder))) for folder in folders]
    return [*map_in_processes(_read, tasks, jobs), *missing]


def _walk(root: Path) -> tuple[list[Path], list[Path], list[LeftOut]]:
    """The runs' folders, the plans' folders, and those that cannot be read."""
    runs, homes, visited = [], [], set()
    errors: list[OSError] = []
    for place, folders, names in os.walk(root, onerror=errors.append, followlinks=True):
        folder, real = Path(place), os.path.realpath(place)
        folders.sort(key=lambda name: (len(name), name))  # Sample2 before Sample10
        named_as_run = re.fullmatch(r"Sample\d+", folder.name) and (folder != root or files.CONFIG in names)
        if real in visited:
            folders.clear()
        elif named_as_run or files.METRICS in names:
            folders.clear()
            runs.append(folder)
        elif PLAN in names:
            homes.append(folder)
        visited.add(real)
    unread = [LeftOut(Path(one.filename), DAMAGED, f"the folder cannot be read ({one.strerror})") for one in errors]
    return runs, homes, unread


def _trials(plan: Plan) -> dict[str, bool]:
    """Their folders, and whether each stands in for runs without validation data; then even the winner is a trial.

    They include the other replicas of a rate that won an earlier search, but no run that a sweep asks for.
    """
    trials = {}
    for key, search in plan.searches.items():
        winner = search.get("winner") and f"{search['winner']:g}"
        for rate, name in search["trials"].items():
            stands_in = Path(name).parts[0] != Path(key).parts[0]
            if stands_in:
                trials[plan.root / name] = True
            elif rate != winner:
                trials |= dict.fromkeys((plan.root / name).parent.glob("Sample*"), False)
    asked_for = {plan.root / name for name in plan.runs}
    return {os.path.realpath(folder): stands_in for folder, stands_in in trials.items() if folder not in asked_for}


def _read(task: tuple[Path, bool | None]) -> AnyRun:
    folder, stands_in = task  # None: it is no trial
    config = None
    try:
        config = _checked(files.read_config(folder))
        if not (folder / files.STATUS).exists():
            raise Unusable(f"{files.STATUS} is missing")
        status = files.read_status(folder)
        if stands_in is not None:
            return replace(_trial(folder, config, status["state"], status["step"]), stands_in=stands_in)
        if status["state"] == DIVERGED:
            return LeftOut(folder, DIVERGED, f"it diverged at step {status['step']}", config)
        if status["state"] == UNFINISHED:
            return LeftOut(folder, UNFINISHED, "it was stopped or is still running; its command resumes it", config)
        metrics = _finished_metrics(folder, config, status["step"])
        weights = [folder / name for name in (files.WEIGHTS, files.BEST)]
        cut = tuple(path.name for path in weights if path.exists() and not zipfile.is_zipfile(path))
        return Run(folder, config, metrics, STOPPED_EARLY if status.get("stopped_early") else FINISHED, cut)
    except (Unusable, BadInput, OSError, RecursionError) as error:
        # The runner's messages go on to advise on resuming, and the list already names the folder.
        cause = error.finding if isinstance(error, files.Damaged) else str(error)
        cause = cause.removeprefix(f"{folder}{os.sep}").replace(f"{folder} has", "it has")
        return LeftOut(folder, DAMAGED, cause, config)


def _trial(folder: Path, config: Config, state: str, step: int) -> Trial:
    if state == DIVERGED or (state == UNFINISHED and not step):
        return Trial(folder, config, step, math.nan, state == DIVERGED)
    metrics = _finished_metrics(folder, config, step) if state == FINISHED else read_metrics(folder, config)
    return Trial(folder, config, metrics.steps[-1], float(np.fmax.reduce(metrics.curves[SELECTED_BY])), False)


def _finished_metrics(folder: Path, config: Config, last_step: int) -> Metrics:
    metrics = read_metrics(folder, config)
    if metrics.steps[0] != 0 or metrics.steps[-1] != last_step:
        raise Unusable(f"{files.METRICS} covers steps {metrics.steps[0]} to {metrics.steps[-1]}, not 0 to {last_step}")
    for key in ("test/macro_recall", MEAN_DOMAIN, *([SELECTED_BY] if has_validation(config) else [])):
        if key in metrics.curves and math.isnan(metrics.curves[key][-1]):
            raise Unusable(f"{files.METRICS} has no {key} at the last step")
    return metrics


def has_validation(config: Config) -> bool:
    return config.get("valid_from") != "none"


def _checked(config: Config) -> Config:
    try:
        _Config.model_validate(config)
    except ValidationError as error:
        raise Unusable(f"{files.CONFIG}: {in_brief(error)}") from None
    needed = [name for names in config["named"].values() for name in names]
    if config["kind"] == "clients" or CLIENTS in config:
        needed += [CLIENTS, "client_class_counts"]
    if config["kind"] == "domains" or TRAIN_DOMAINS in config or TEST_DOMAINS in config:
        needed += [TRAIN_DOMAINS, TEST_DOMAINS]
    wrong = [name for name in needed if name not in config]
    wrong += [name for name in config["tuned"] if not isinstance(config.get(name), int | float | str)]
    if wrong:
        raise Unusable(f"{files.CONFIG}: {wrong[0]} is missing or has the wrong type")
    classes = len(config["classes"])
    if len(config["class_counts"]) != classes:
        raise Unusable(f"{files.CONFIG}: class_counts does not have one count for each class")
    if CLIENTS in config:
        if list(map(len, config["client_class_counts"])) != [classes] * len(config[CLIENTS]):
            raise Unusable(f"{files.CONFIG}: client_class_counts does not have one count for each client and class")
        # As lists, those of 10,000 clients in every run would fill the memory.
        config["client_class_counts"] = np.array(config["client_class_counts"], dtype=float)
    return config
