"""Finds the run folders and the plans, and reads each run or says why it cannot count."""

import math
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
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
    metrics_of,
    trimmed,
)
from pcngd.report.parallel import map_in_processes
from pcngd.store import files
from pcngd.store.files import DIVERGED, FINISHED, UNFINISHED
from pcngd.store.finished import Finished, read_finished
from pcngd.store.measures import SELECTED_BY
from pcngd.store.plan import FAILED, PLAN, Plan

# The states of a run, besides those of status.json.
STOPPED_EARLY = "stopped early"
TRIAL = "trial"  # of a search, at a rate that has not won; it has done its job wherever it stopped
DAMAGED = "damaged"
MISMATCHED = "mismatched"
NOT_STARTED = "not started"
LEFT_BEHIND = "left behind"
DEPTH_OF_A_RUN = 4  # FolderName/data/network/rule/Sample1


@dataclass(eq=False)
class StoredRun:
    folder: Path
    state: str = FINISHED
    cause: str = ""  # why it is left out
    config: Config = field(default_factory=dict)  # empty where it cannot be read
    metrics: Metrics = field(default_factory=Metrics)
    diverged_at: int | None = None  # a trial has this too, and so has a finished run whose extension diverged
    stands_in: bool = False  # a trial with validation data, for runs that have none
    chosen_for: Sequence[str] = ()  # the scores for which a search chose its rate: plain, shifted or both
    cautions: list[str] = field(default_factory=list)

    @property
    def counts(self) -> bool:
        """Whether it enters the averages."""
        return self.state in (FINISHED, STOPPED_EARLY)

    @property
    def budget(self) -> int:
        """The steps that it was allowed."""
        return int(self.config["budget"]) if self.state == STOPPED_EARLY else self.metrics.steps[-1]

    def leave_out(self, state: str, cause: str) -> None:
        self.state = state
        self.cause = cause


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
    likeness: dict[str, str]
    own_measures: list[str] = []
    own_scores: list[str] = []
    data_cautions: list[str] = []
    copies: dict[str, Counts] = {}
    classes: Names
    class_counts: Counts
    client_names: Names = []
    client_class_counts: list[Counts] = []
    train_domain_names: Names = []
    test_domain_names: Names = []


def read_runs(root: Path, jobs: int) -> list[StoredRun]:
    """Every run below `root`, and also those that a plan names and that never started."""
    folders, plan_folders, missing = _walk(root)
    runs = {folder.resolve(): StoredRun(folder) for folder in folders}
    plans_above = [folder for folder in root.resolve().parents[:DEPTH_OF_A_RUN] if (folder / PLAN).exists()]
    for home in plan_folders + plans_above:
        try:
            plan = Plan(home)
        except BadInput:
            missing.append(StoredRun(home / PLAN, DAMAGED, "delete it, and the sweep's command writes it again"))
            continue
        for folder, stands_in in plan.trials().items():
            if run := runs.get(folder.resolve()):
                run.state = TRIAL
                run.stands_in = stands_in
        for folder, reason in plan.left_behind().items():
            if run := runs.get(folder.resolve()):
                run.leave_out(LEFT_BEHIND, reason)
        for name, entry in plan.runs.items():
            folder = home / name
            if run := runs.get(folder.resolve()):
                run.chosen_for = entry.get("chosen_for", ())
            elif home in plan_folders or folder.is_relative_to(root.resolve()):
                state = FAILED if entry.get("crashed") else NOT_STARTED
                cause = f"{entry.get('label', name)}; the sweep's command runs it, and `python -m pcngd drop` drops it"
                missing.append(StoredRun(folder, state, cause))
    return map_in_processes(_read, list(runs.values()), jobs) + missing


def _walk(root: Path) -> tuple[list[Path], list[Path], list[StoredRun]]:
    """The runs' folders, the plans' folders, and the folders that cannot be read."""
    run_folders = []
    plan_folders = []
    visited = set()
    errors: list[OSError] = []
    for place, folders, names in os.walk(root, onerror=errors.append, followlinks=True):
        folder = Path(place)
        folders.sort(key=lambda name: (len(name), name))  # Sample2 before Sample10
        is_named_as_run = re.fullmatch(r"Sample\d+", folder.name) and (folder != root or files.CONFIG in names)
        if folder.resolve() in visited:
            folders.clear()
        elif is_named_as_run or files.METRICS in names:
            folders.clear()
            run_folders.append(folder)
        elif PLAN in names:
            plan_folders.append(folder)
        visited.add(folder.resolve())
    unread = [
        StoredRun(Path(error.filename), DAMAGED, f"the folder cannot be read ({error.strerror})") for error in errors
    ]
    return run_folders, plan_folders, unread


def _read(run: StoredRun) -> StoredRun:
    try:
        run.config = _checked(files.read_config(run.folder))
        if run.state != LEFT_BEHIND:
            _read_outcome(run)
    except (Unusable, BadInput, OSError, RecursionError) as error:
        # The runner's messages go on to advise on resuming, and the list already names the folder.
        cause = error.finding if isinstance(error, files.Damaged) else str(error)
        cause = cause.removeprefix(f"{run.folder}{os.sep}").replace(f"{run.folder} has", "it has")
        run.leave_out(DAMAGED, cause)
    return run


def _read_outcome(run: StoredRun) -> None:
    if not (run.folder / files.STATUS).exists():
        raise Unusable(f"{files.STATUS} is missing")
    status = files.read_status(run.folder)
    if status["state"] == DIVERGED:
        run.diverged_at = status["step"]
    if run.state == TRIAL:
        if status["step"] and status["state"] != DIVERGED:
            run.metrics = metrics_of(files.read_metrics(run.folder, trimmed), run.config)
    elif finished := read_finished(run.folder, trimmed):
        _read_results(run, finished)
        if status["state"] != FINISHED:
            run.cautions.append(
                f"{run.folder} counts as it finished at step {finished.status['step']:,}, since its extension to a "
                f"larger budget {'diverged' if status['state'] == DIVERGED else 'is unfinished'}."
            )
    elif status["state"] == DIVERGED:
        run.leave_out(DIVERGED, f"it diverged at step {status['step']}")
    else:
        run.leave_out(UNFINISHED, "it was stopped or is still running; its command resumes it")


def _read_results(run: StoredRun, finished: Finished) -> None:
    run.config = _checked(finished.config)
    run.metrics = metrics_of(finished.rows, run.config)
    if finished.status.get("stopped_early"):
        run.state = STOPPED_EARLY
    needed = ["test/macro_recall"]
    if has_validation(run.config):
        needed.append(SELECTED_BY)
    if TEST_DOMAINS in run.config:
        needed.append(MEAN_DOMAIN)
    for key in needed:
        if math.isnan(run.metrics.curves[key][-1]):
            raise Unusable(f"{files.METRICS} has no {key} at the last step")
    for path in (run.folder / files.WEIGHTS, run.folder / files.BEST):
        if path.exists() and not zipfile.is_zipfile(path):
            run.cautions.append(f"{path} is cut short. The run's scores count, but those weights cannot be loaded.")


def has_validation(config: Config) -> bool:
    return config.get("valid_from") != "none"


def in_brief(error: ValidationError) -> str:
    """Its first finding, as in `LR: Input should be a valid number`."""
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"][:1]), first["msg"]])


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
    if any(len(counts) != classes for counts in [config["class_counts"], *config.get("copies", {}).values()]):
        raise Unusable(f"{files.CONFIG}: class_counts or copies does not have one count for each class")
    if CLIENTS in config:
        if list(map(len, config["client_class_counts"])) != [classes] * len(config[CLIENTS]):
            raise Unusable(f"{files.CONFIG}: client_class_counts does not have one count for each client and class")
        # As lists, those of 10,000 clients in every run would fill the memory.
        config["client_class_counts"] = np.array(config["client_class_counts"], dtype=float)
    return config
