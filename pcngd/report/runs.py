"""Finds the run folders, and reads each or says why it cannot count."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from pcngd.errors import BadInput
from pcngd.report.metrics import Metrics, Unusable, read_metrics
from pcngd.report.parallel import map_in_processes
from pcngd.runs import files
from pcngd.runs.settings import FIELDS, Settings

Config = dict[str, Any]
TYPES = get_type_hints(Settings)
DIVERGED, UNFINISHED, DAMAGED, MISMATCHED = "diverged", "unfinished", "damaged", "mismatched"


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    metrics: Metrics

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def budget(self) -> int:
        return self.metrics.steps[-1]


@dataclass(frozen=True)
class LeftOut:
    """A run that is in no average."""

    folder: Path
    state: str
    cause: str
    config: Config | None = None


def read_runs(root: Path, jobs: int) -> list[Run | LeftOut]:
    errors: list[OSError] = []
    runs = map_in_processes(read_run, list(_run_folders(root, errors)), jobs)
    return runs + [
        LeftOut(Path(one.filename), DAMAGED, f"the folder cannot be read ({one.strerror})") for one in errors
    ]


def _run_folders(root: Path, errors: list[OSError]) -> Iterator[Path]:
    visited = set()
    for place, folders, names in os.walk(root, onerror=errors.append, followlinks=True):
        folder, real = Path(place), os.path.realpath(place)
        folders.sort(key=lambda name: (len(name), name))  # Sample2 before Sample10
        named_as_run = re.fullmatch(r"Sample\d+", folder.name) and (folder != root or files.CONFIG in names)
        if real in visited:
            folders.clear()
        elif named_as_run or files.METRICS in names:
            folders.clear()
            yield folder
        visited.add(real)


def read_run(folder: Path) -> Run | LeftOut:
    config = None
    try:
        config = _checked(files.read_config(folder))
        if not (folder / files.STATUS).exists():
            raise Unusable(f"{files.STATUS} is missing")
        status = files.read_status(folder)
        if status["state"] == DIVERGED:
            return LeftOut(folder, DIVERGED, f"it diverged at step {status['step']}", config)
        if status["state"] == UNFINISHED:
            return LeftOut(folder, UNFINISHED, "it was stopped or is still running; its command resumes it", config)
        if status["state"] != "finished":
            raise Unusable(f"{files.STATUS} has the unknown state {status['state']!r}")
        return Run(folder, config, _complete(read_metrics(folder, len(config["classes"])), status["step"]))
    except (Unusable, BadInput, OSError, RecursionError) as error:
        # The runner's messages go on to advise on resuming, and the list already names the folder.
        cause = error.finding if isinstance(error, files.Damaged) else str(error)
        return LeftOut(
            folder, DAMAGED, cause.removeprefix(f"{folder}{os.sep}").replace(f"{folder} has", "it has"), config
        )


def _complete(metrics: Metrics, last_step: object) -> Metrics:
    if metrics.steps[0] != 0 or metrics.steps[-1] != last_step:
        raise Unusable(f"{files.METRICS} covers steps {metrics.steps[0]} to {metrics.steps[-1]}, not 0 to {last_step}")
    for key in ("valid/macro_recall", "test/macro_recall"):
        if math.isnan(metrics.curves[key][-1]):
            raise Unusable(f"{files.METRICS} has no {key} at the last step")
    return metrics


def _checked(config: Config) -> Config:
    """A setting that an older run does not have takes its default."""
    config = {name: declared.default for name, declared in FIELDS.items()} | config
    for name, kind in TYPES.items():
        fits = isinstance(config[name], kind) or (type(config[name]) is int and isinstance(0.0, kind))
        if name != "classes" and not fits:
            raise Unusable(f"{files.CONFIG}: {name} has the wrong type")
    names, counts = config["classes"], config["class_counts"]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise Unusable(f"{files.CONFIG}: classes is not a list of names")
    if not (isinstance(counts, list) and len(counts) == len(names) and all(type(count) is int for count in counts)):
        raise Unusable(f"{files.CONFIG}: class_counts does not have one count for each class")
    if config["seed"] is None or not isinstance(config["data_fingerprint"], str):
        raise Unusable(f"{files.CONFIG} has no seed or no data_fingerprint")
    if not (0 < config["LR"] < 1e308 and 0 < config["tau_threshold"] <= 1):
        raise Unusable(f"{files.CONFIG}: LR or tau_threshold is impossible")
    return config
