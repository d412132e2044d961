"""`plan.json`: the runs that the sweeps into a folder mean to make, and their searches for a learning rate.

`runs` goes by a run's folder, relative to the plan. A run that waits for a search has LRauto in that name.
`searches` goes by the folder of the setting at LRauto, and holds the `replica` that was searched on, the
`trials` (from each rate to its run's folder) and the `winner`, a rate or null. For runs without validation data, the
trials hold theirs out of training, and so are never among the `runs`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcngd.errors import BadInput
from pcngd.store import files

PLAN = "plan.json"
NOT_STARTED, FAILED = "not_started", "failed"
STATES = (files.FINISHED, files.UNFINISHED, FAILED, NOT_STARTED)
BUDGETS = ("rounds", "steps", "epochs")  # the first that is given counts


class Plan:
    def __init__(self, root: Path) -> None:
        self.root, self.path = root, root / PLAN
        self.runs: dict[str, dict[str, Any]] = {}  # each with its `label`, its `budget`, and whether it `crashed`
        self.searches: dict[str, dict[str, Any]] = {}
        self._read()

    @contextmanager
    def editing(self) -> Iterator["Plan"]:
        """Sweeps that share the folder take turns."""
        with FileLock(self.root / f".{PLAN}.lock"):
            latest = Plan(self.root)
            before = latest._content()
            yield latest
            if latest._content() != before:
                files.write_atomically(self.path, latest._content())
            self.runs, self.searches = latest.runs, latest.searches

    def losing_trials(self) -> list[Path]:
        """They have done their job wherever they stopped, unless a sweep also asked for them by their rate."""
        names = (name for search in self.searches.values() for name in search["trials"].values())
        return [self.root / name for name in names if name not in self.runs]

    def winning_trials(self) -> list[Path]:
        ended = (search for search in self.searches.values() if search["winner"] is not None)
        return [self.root / search["trials"][f"{search['winner']:g}"] for search in ended]

    def states(self) -> dict[str, str]:
        """Of the planned runs, and of those that were made without a plan."""
        found = (path.parent for path in sorted(self.root.glob(f"*/*/*/Sample*/{files.CONFIG}")))
        losers = set(self.losing_trials())
        unplanned: dict[str, dict[str, Any]] = {
            path.relative_to(self.root).as_posix(): {} for path in found if path not in losers
        }
        return {name: state_of(self.root / name, entry) for name, entry in (unplanned | self.runs).items()}

    def _content(self) -> bytes:
        return json.dumps({"format": files.FORMAT, "runs": self.runs, "searches": self.searches}, indent=1).encode()

    def _read(self) -> None:
        if not self.path.exists():
            return
        try:
            content = files.read_object(self.path, "runs", "searches")
            self.runs = {name: dict(entry) for name, entry in content["runs"].items()}
            self.searches = {name: dict(one, trials=dict(one["trials"])) for name, one in content["searches"].items()}
        except (files.Damaged, AttributeError, KeyError, TypeError, ValueError):
            raise BadInput(f"{self.path} is damaged; delete it, and the sweep's command writes it again.") from None


def state_of(folder: Path, entry: dict[str, Any]) -> str:
    """A run that has finished a smaller budget than its `entry` asks for is unfinished."""
    if not (folder / files.CONFIG).exists():
        return FAILED if entry.get("crashed") else NOT_STARTED
    try:
        status = files.read_status(folder)
        if status["state"] == files.FINISHED and _has_used(entry.get("budget", {}), folder, status):
            return files.FINISHED
    except BadInput:
        return FAILED
    return FAILED if status["state"] == files.DIVERGED or entry.get("crashed") else files.UNFINISHED


def _has_used(budget: dict[str, Any], folder: Path, status: dict[str, Any]) -> bool:
    config, unit = files.read_config(folder), next((unit for unit in BUDGETS if budget.get(unit) is not None), None)
    rows = files.read_finished_metrics(folder, status["step"])
    if unit is None:
        return True
    steps = config["budget"] if status.get("stopped_early") else status["step"]
    rounds = config.get("rounds") if status.get("stopped_early") else rows[-1].get("round")
    used = {"rounds": rounds or 0, "steps": steps, "epochs": steps / config["steps_per_epoch"] + 1e-9}
    return bool(used[unit] >= budget[unit])
