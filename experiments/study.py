"""What the studies share: the command line, calls of the runner, and equal tuning for every method."""

import argparse
import math
import multiprocessing
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import CodeBlocks
import MainBlock
from pcngd.config.options import spelling
from pcngd.runner.command_line import command_for
from pcngd.runner.naming import run_path
from pcngd.runner.settings import POSITIONAL
from pcngd.store import files
from pcngd.store.measures import Row

RUNNER = Path(__file__).resolve().parent.parent / "PythonRunManager.sh"
T = TypeVar("T")
SEED = 2023
GRID_STEP = 3


@dataclass(frozen=True)
class Arm:
    """One method on one problem. `params["LR"]` is the first guess at its learning rate."""

    folder: str
    params: Mapping[str, Any] = field(default_factory=dict)
    replicas: int = 3
    tuned: bool = True


class Study:
    def __init__(self, description: str | None, short_runs: bool = False) -> None:
        """`short_runs` calls MainBlock inside the workers: starting Python anew would take longer than a run."""
        self.short_runs = short_runs
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("DataFolder", help="where the data are, or get downloaded to")
        parser.add_argument("--results", type=Path, default=Path("Results"), help="default: Results")
        parser.add_argument("--figures", type=Path, default=Path("docs/figures"), help="default: docs/figures")
        parser.add_argument("--size", choices=["small", "full"], default="small", help="for 2 cores, or for a GPU")
        parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on its share of the cores")
        self.options = parser.parse_args()
        self.small = self.options.size == "small"

    def run(self, arms: Iterable[Arm]) -> list[float]:
        """Returns the arms' learning rates. Finished runs are skipped and others resume, so a study carries on."""
        return self.map(self.tune_and_repeat, arms)

    def map(self, work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        if self.options.jobs == 1:
            return [work(item) for item in items]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.options.jobs))}
        spawn = multiprocessing.get_context("spawn")
        with patch.dict(os.environ, threads), ProcessPoolExecutor(self.options.jobs, spawn) as pool:
            return list(pool.map(work, items))

    def params(self, arm: Arm, **changes: Any) -> dict[str, Any]:
        folder = self.options.results / self.options.size / arm.folder
        common = {"FolderName": folder, "DataFolder": self.options.DataFolder, "wandb": "off", "GF": 0, "DP": 0}
        return {**common, **arm.params, **changes}

    def tune_and_repeat(self, arm: Arm) -> float:
        """A rate at which any replica diverges gives way to the next best."""
        for rate in self._tune(arm) if arm.tuned else [arm.params["LR"]]:
            if all(self.score(self.params(arm, LR=rate, SampleIndex=n + 1)) >= 0 for n in range(arm.replicas)):
                break
        return float(rate)

    def _tune(self, arm: Arm) -> list[float]:
        """Four trials on replica 1, the best first: a guess, a third of it, thrice it, and where the best points."""
        guess = arm.params["LR"]
        low, high = _rounded(guess / GRID_STEP), _rounded(guess * GRID_STEP)
        scores = {rate: self.score(self.params(arm, LR=rate, SampleIndex=1)) for rate in (low, guess, high)}
        best = max(scores, key=scores.__getitem__)
        beyond = {low: low / GRID_STEP, high: high * GRID_STEP}
        last = _rounded(beyond.get(best) or math.sqrt(guess * max(low, high, key=scores.__getitem__)))
        scores[last] = self.score(self.params(arm, LR=last, SampleIndex=1))
        return sorted(scores, key=lambda rate: (-scores[rate], rate))

    def score(self, params: Mapping[str, Any]) -> float:
        """Its validation macro recall at the last step; −1 if it diverged."""
        rows = self.measurements(params)
        return float(rows[-1]["valid/macro_recall"]) if rows else -1

    def measurements(self, params: Mapping[str, Any]) -> list[Row]:
        """Runs it if need be. Empty if it diverged."""
        folder = run_path(CodeBlocks.checked(params))
        status = files.read_status(folder)
        unit, budget = ("round", params["rounds"]) if "rounds" in params else ("step", params["steps"])
        if status["state"] == "unfinished" or (
            status["state"] == "finished" and files.read_metrics(folder)[-1][unit] < budget
        ):
            (self._call_main_block if self.short_runs else self._call_runner)(dict(params))
        state = files.read_status(folder)["state"]
        if state == "unfinished":
            sys.exit(f"{folder} did not finish; mend what the run reported above, and run this again.")
        return [] if state == "diverged" else files.read_metrics(folder)

    def _call_main_block(self, params: dict[str, Any]) -> None:
        settings = CodeBlocks.checked(params | {"seed": SEED + params["SampleIndex"]})
        MainBlock.main(shlex.split(command_for(settings))[2:])

    def _call_runner(self, params: dict[str, Any]) -> None:
        replica = str(params.pop("SampleIndex"))
        variables = {name: params.pop(name) for name in POSITIONAL if name in params}
        variables |= {"Algorithm": params.pop("algorithm"), "Imbalance": params.pop("imbalance"), "Seed": SEED}
        variables |= {"PYTHON": sys.executable, "Jobs": 1}
        options = [f"{spelling(name)}={value}" for name, value in params.items()]
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        subprocess.run([RUNNER, replica, replica, *options], env=environment, check=False)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
