"""`plan.json`: the runs that the sweeps into a folder mean to make, and their searches for a learning rate.

Every name in it is a run's folder, relative to the plan.

`runs` holds the runs that count. Each has its `label` and its `budget`, and may have `crashed`. A run at LR=auto names
its `search`. It has LRauto in its own name until that search ends, and then says what its rate was `chosen_for`: the
`plain` scores, the `shifted` ones (after logit adjustment), or both. A run whose rate was given is `by_hand`.

`searches` goes by the folder of the setting at LRauto. Each holds the `replica` that explores, that replica's `trials`
by rate, the `folders` of the trials of all replicas, and the rates `winner` and `shifted_winner`, or null. For runs
without validation data, the trials hold theirs out of training, and so are never among the `runs`. A search that is
`settled` is not made again.

`left_behind` gives, for each run that no longer counts, the reason.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcngd.errors import BadInput
from pcngd.store import files, migrations
from pcngd.store.finished import Finished, read_finished

PLAN = "plan.json"
NOT_STARTED, FAILED = "not_started", "failed"
STATES = (files.FINISHED, files.UNFINISHED, FAILED, NOT_STARTED)
BUDGETS = ("rounds", "steps", "epochs")  # the first that is given counts


class Plan:
    """The plan of the folder `root`, as it was when it was read. A folder without one has an empty plan."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / PLAN
        self.runs: dict[str, dict[str, Any]] = {}
        self.searches: dict[str, dict[str, Any]] = {}
        self.reasons: dict[str, str] = {}  # for leaving a run behind
        self._read()

    @contextmanager
    def editing(self) -> Iterator["Plan"]:
        """Gives the latest plan, and writes its changes. Sweeps that share the folder take turns."""
        with FileLock(self.root / f".{PLAN}.lock"):
            latest = Plan(self.root)
            before = latest._content()
            yield latest
            if latest._content() != before:
                files.write_atomically(self.path, latest._content())
            vars(self).update(vars(latest))

    def trials(self) -> dict[Path, bool]:
        """The folders that are only trials, and whether each stands in for a run without validation data.

        A trial has done its job wherever it stopped.
        """
        return {
            self.root / name: Path(name).parts[0] != Path(key).parts[0]
            for key, search in self.searches.items()
            for name in search["folders"]
            if name not in self.runs
        }

    def left_behind(self) -> dict[Path, str]:
        """The folders that a changed search left, or that the user dropped, each with the reason."""
        in_use = {*self.trials(), *(self.root / name for name in self.runs)}
        reasons = {self.root / name: reason for name, reason in self.reasons.items()}
        return {folder: reason for folder, reason in reasons.items() if folder not in in_use and folder.exists()}

    def leave_behind(self, name: str, reason: str) -> None:
        """Takes a run out of the plan. No file of it is touched."""
        self.runs.pop(name, None)
        if (self.root / name).exists():
            self.reasons[name] = reason

    def losing_trials(self) -> list[Path]:
        """What a second stage must not start from, unless it is among `winning_trials`."""
        only_shifted = [name for name, entry in self.runs.items() if entry.get("chosen_for") == ["shifted"]]
        return [*self.trials(), *self.left_behind(), *(self.root / name for name in only_shifted)]

    def winning_trials(self) -> list[Path]:
        """Every replica's trial at the rate that won for the plain scores."""
        ended = [search for search in self.searches.values() if search["winner"] is not None]
        settings = {Path(search["trials"][f"{search['winner']:g}"]).parent for search in ended}
        return [self.root / name for search in ended for name in search["folders"] if Path(name).parent in settings]

    def states(self) -> dict[str, str]:
        """Of the planned runs, and of those that were made without a plan."""
        found = (path.parent for path in sorted(self.root.glob(f"*/*/*/Sample*/{files.CONFIG}")))
        others = {*self.trials(), *self.left_behind()}
        unplanned: dict[str, dict[str, Any]] = {
            path.relative_to(self.root).as_posix(): {} for path in found if path not in others
        }
        return {name: state_of(self.root / name, entry) for name, entry in (unplanned | self.runs).items()}

    def _content(self) -> bytes:
        content = {"format": files.FORMAT, "runs": self.runs, "searches": self.searches, "left_behind": self.reasons}
        return json.dumps(content, indent=1).encode()

    def _read(self) -> None:
        if not self.path.exists():
            return
        try:
            content = files.read_object(self.path, "runs", "searches")
            self.runs = {name: dict(entry) for name, entry in content["runs"].items()}
            self.reasons = dict(content.get("left_behind", {}))
            for key, search in content["searches"].items():
                self.searches[key] = dict(search, trials=dict(search["trials"]))
                if "folders" not in search:
                    migrations.complete_search(self.root, key, self.searches[key], self.runs)
        except (files.Damaged, AttributeError, KeyError, TypeError, ValueError):
            raise BadInput(f"{self.path} is damaged; delete it, and the sweep's command writes it again.") from None


def state_of(folder: Path, entry: dict[str, Any]) -> str:
    """A run that has finished a smaller budget than its `entry` asks for is unfinished."""
    if not (folder / files.CONFIG).exists():
        return FAILED if entry.get("crashed") else NOT_STARTED
    try:
        finished = read_finished(folder)
        has_diverged = files.read_status(folder)["state"] == files.DIVERGED
    except BadInput:
        return FAILED
    if finished is not None and _has_used(entry.get("budget", {}), finished):
        return files.FINISHED
    return FAILED if has_diverged or entry.get("crashed") else files.UNFINISHED


def _has_used(budget: dict[str, Any], finished: Finished) -> bool:
    unit = next((unit for unit in BUDGETS if budget.get(unit) is not None), None)
    if unit is None:
        return True
    steps = finished.status["step"]
    rounds = finished.rows[-1].get("round")
    if finished.status.get("stopped_early"):
        steps = finished.config["budget"]
        rounds = finished.config.get("rounds")
    used = {"rounds": rounds or 0, "steps": steps, "epochs": steps / finished.config["steps_per_epoch"] + 1e-9}
    return bool(used[unit] >= budget[unit])
