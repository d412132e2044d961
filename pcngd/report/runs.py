"""Finds the run folders, and reads each or says why it cannot count."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.errors import BadInput
from pcngd.report.metrics import (
    CLASSES,
    CLIENTS,
    MEAN_DOMAIN,
    TEST_DOMAINS,
    TRAIN_DOMAINS,
    Metrics,
    Unusable,
    read_metrics,
)
from pcngd.report.parallel import map_in_processes
from pcngd.report.statistics import Array
from pcngd.store import files

Config = dict[str, Any]
NUMBER = int | float
# What the report itself reads.
TYPES = {
    **dict.fromkeys(["Dataset", "Architecture", "DataFolder", "algorithm", "kind"], str),
    **dict.fromkeys(["LR", "BS", "GF", "DP", "tau_threshold", "delta", "rule_order"], NUMBER),
    **dict.fromkeys(["seed", "local_steps", "local_epochs", "first_steps"], int | None),
    "named": dict,
    "tuned": list,
}
DIVERGED, UNFINISHED, DAMAGED, MISMATCHED = "diverged", "unfinished", "damaged", "mismatched"
NAME_LISTS = {
    CLASSES: "classes",
    CLIENTS: "client_names",
    TRAIN_DOMAINS: "train_domain_names",
    TEST_DOMAINS: "test_domain_names",
}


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
        sizes = {groups: len(config[key]) for groups, key in NAME_LISTS.items() if key in config}
        return Run(folder, config, _complete(read_metrics(folder, sizes), status["step"]))
    except (Unusable, BadInput, OSError, RecursionError) as error:
        # The runner's messages go on to advise on resuming, and the list already names the folder.
        cause = error.finding if isinstance(error, files.Damaged) else str(error)
        return LeftOut(
            folder, DAMAGED, cause.removeprefix(f"{folder}{os.sep}").replace(f"{folder} has", "it has"), config
        )


def _complete(metrics: Metrics, last_step: object) -> Metrics:
    if metrics.steps[0] != 0 or metrics.steps[-1] != last_step:
        raise Unusable(f"{files.METRICS} covers steps {metrics.steps[0]} to {metrics.steps[-1]}, not 0 to {last_step}")
    for key in ("valid/macro_recall", "test/macro_recall", MEAN_DOMAIN):
        if key in metrics.curves and math.isnan(metrics.curves[key][-1]):
            raise Unusable(f"{files.METRICS} has no {key} at the last step")
    return metrics


def _checked(config: Config) -> Config:
    for name, kind in TYPES.items():
        if not isinstance(config.get(name), kind):
            raise Unusable(f"{files.CONFIG}: {name} has the wrong type")
    named = [config["named"].get(part) for part in ("data", "network", "rule")]
    if not all(isinstance(names, list) and all(str(name) in config for name in names) for names in named):
        raise Unusable(f"{files.CONFIG}: named does not list its options")
    for name in config["tuned"]:
        if not isinstance(config.get(str(name)), NUMBER | str):
            raise Unusable(f"{files.CONFIG}: {name} has the wrong type")
    if config["kind"] not in ("classes", "clients", "domains"):
        raise Unusable(f"{files.CONFIG}: its kind is unknown")
    for key in _name_lists(config):
        names = config.get(key)
        if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
            raise Unusable(f"{files.CONFIG}: {key} is not a list of names")
    if not _counts_each_class(config["class_counts"], config):
        raise Unusable(f"{files.CONFIG}: class_counts does not have one count for each class")
    if "client_names" in config:
        config["client_class_counts"] = _holdings(config)
    if config["seed"] is None or not isinstance(config["data_fingerprint"], str):
        raise Unusable(f"{files.CONFIG} has no seed or no data_fingerprint")
    if not (0 < config["LR"] < 1e308 and 0 < config["tau_threshold"] <= 1):
        raise Unusable(f"{files.CONFIG}: LR or tau_threshold is impossible")
    return config


def _name_lists(config: Config) -> list[str]:
    """Those that a run of its kind must have."""
    on_clients = config["kind"] == "clients" or "client_names" in config
    domains = ["train_domain_names", "test_domain_names"]
    on_domains = config["kind"] == "domains" or any(key in config for key in domains)
    return ["classes", *(["client_names"] if on_clients else []), *(domains if on_domains else [])]


def _counts_each_class(counts: object, config: Config) -> bool:
    return isinstance(counts, list) and len(counts) == len(config["classes"]) and set(map(type, counts)) == {int}


def _holdings(config: Config) -> Array:
    """As an array: the lists of 10,000 clients, kept for every run, would fill the memory."""
    rows = config.get("client_class_counts")
    complete = isinstance(rows, list) and len(rows) == len(config["client_names"])
    if not (
        rows and complete and all(_counts_each_class(row, config) and 0 <= min(row) <= max(row) < 2**53 for row in rows)
    ):
        raise Unusable(f"{files.CONFIG}: client_class_counts does not have one count for each client and class")
    return np.array(rows, dtype=float)
