"""Carries out one setting's search in a sweep's folder: runs its trials, and keeps its record in the plan."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pcngd.cli import search
from pcngd.cli.jobs import Jobs
from pcngd.cli.planning import Run, RunPlanner, Scripts
from pcngd.cli.processes import Helper
from pcngd.errors import BadInput, RunFailed, notice, say
from pcngd.store import files
from pcngd.store.measures import Row
from pcngd.store.names import digest
from pcngd.store.plan import Plan, state_of

LOCKS = ".locks"  # a folder beside the plan


class TrialFailed(Exception):
    """A trial has ended, with this exit status, for another cause than its rate."""

    def __init__(self, status: int) -> None:
        self.status = status


class Tuning:
    """The search for the rate of `asked`, the replicas of one setting. `launch(run, *options)` runs one trial.

    A stored search is simply made again: its trials are found done, so only what is missing is run.
    """

    def __init__(
        self, asked: Sequence[Run], plan: Plan, planner: RunPlanner, jobs: Jobs, launch: Callable[..., int], prefix: str
    ) -> None:
        self.asked = {run.replica: run for run in asked}
        self.plan = plan
        self.planner = planner
        self.jobs = jobs
        self.launch = launch
        self.prefix = prefix
        facts = planner.facts(asked[0])
        self.key = facts.search
        self.holds_out = facts.values["valid_from"] == "none"  # then the trials stand in for the runs
        self.replicas: dict[int, Run] = {}  # those of the search, the exploring one first
        self._measurements: dict[tuple[float, float, int], list[Row] | None] = {}  # by rate, share and replica

    def chosen_runs(self) -> list[Run]:
        """Every replica at the rate that wins, and at the one that wins after logit adjustment."""
        self._leave_stale_search()
        stored = Plan(self.plan.root).searches.get(self.key, {})
        if stored.get("settled"):
            notice(f"an older version chose LR={stored['winner']:g} on one replica; another FolderName searches anew.")
            trial = self.plan.root / stored["trials"][f"{stored['winner']:g}"]
            return [self._final_run(run.at(stored["winner"]), trial) for run in self.asked.values()]
        winners = self._winners()
        self._record(winners)
        chosen = []
        for rate in dict.fromkeys(winners.values()):
            for replica, run in self.replicas.items():
                trial = self.plan.root / self.planner.name(self._as_trial(run.at(rate)))
                chosen.append(self._final_run(self.asked.get(replica, run).at(rate), trial))
        return chosen

    def _winners(self) -> dict[str, float]:
        start = next(iter(self.asked.values())).first_guess
        assert start is not None
        # Sweeps that share the folder, such as the tasks of a Slurm array, may add replicas meanwhile.
        while (replicas := self._current_replicas()).keys() != self.replicas.keys():
            self.replicas = replicas
            outcome = search.search(self._trial, list(replicas), start)
        if outcome.rate is None or outcome.shifted_rate is None:
            raise RunFailed("every rate that was tried diverged; start lower, as in LR=auto:1e-9.")
        say(
            f"{self.prefix}The search chose LR={outcome.rate:g}, "
            f"and LR={outcome.shifted_rate:g} for the scores after logit adjustment."
        )
        if not outcome.is_inside:
            notice(
                f"the search ended at the edge of its rates; LR=auto:{outcome.rate:g} goes on from there.", "warning"
            )
        return {"plain": outcome.rate, "shifted": outcome.shifted_rate}

    def in_turn(self, run: Run) -> AbstractContextManager[Any]:
        """Sweeps that share a search wait for each other's runs."""
        (self.plan.root / LOCKS).mkdir(exist_ok=True)
        lock = FileLock(self.plan.root / LOCKS / digest(self.planner.name(run)))
        while True:
            try:
                return lock.acquire(timeout=0.5)
            except Timeout:
                self.jobs.check_not_stopped()

    def _stored_trials(self, plan: Plan) -> dict[int, Path]:
        """The folder of one started trial for each replica."""
        names = plan.searches.get(self.key, {}).get("folders", [])
        folders = [plan.root / name for name in names if (plan.root / name / files.CONFIG).exists()]
        return {_replica_of(folder.name): folder for folder in reversed(folders)}

    def _replica(self, replica: int, stored: Mapping[int, Path]) -> Run:
        """One that has trials keeps their seed."""
        run = next(iter(self.asked.values())).with_variables(SampleIndex=str(replica))
        if replica in stored:
            return replace(run, seed=files.read_config(stored[replica])["seed"] - replica)
        return run

    def _current_replicas(self) -> dict[int, Run]:
        """The exploring replica, those that are asked for, and the other planned ones that have trials."""
        with self.plan.editing() as plan:
            new = {"replica": min(self.asked), "trials": {}, "folders": [], "winner": None, "shifted_winner": None}
            first = plan.searches.setdefault(self.key, new)["replica"]
            stored = self._stored_trials(plan)
            planned = set(map(_replica_of, self._planned(plan)))
        others = sorted(planned & stored.keys())
        return {replica: self._replica(replica, stored) for replica in (first, *self.asked, *others)}

    def _planned(self, plan: Plan) -> list[str]:
        return [name for name, entry in plan.runs.items() if entry.get("search") == self.key]

    def _leave_stale_search(self) -> None:
        """A search belongs to its data, network and rule."""
        stored = self._stored_trials(Plan(self.plan.root))
        if not stored:
            return
        replica = min(stored)
        params = self.planner.params(self._as_trial(self._replica(replica, stored)))
        with Helper() as helper:  # a new one, since it may take hold of a GPU
            change = helper.call(_change_since, self.planner.scripts, params, stored[replica])
        if change is None:
            return
        if stored.keys() & self.asked.keys():
            raise BadInput(
                f"{change} since the search in {self.plan.root / self.key} was made; undo that, "
                f"choose another FolderName, or search anew with replicas from {max(stored) + 1} on."
            )
        notice(f"{change} since the last search, so its runs are left behind and a new one begins.")
        with self.plan.editing() as plan:
            if self._stored_trials(plan).get(replica) != stored[replica]:  # another sweep was quicker
                return
            for name in [*plan.searches.pop(self.key)["folders"], *self._planned(plan)]:
                self._release(plan, name, f"{change} since its search")
            for run in self.asked.values():
                plan.runs[self.planner.name(run)] = self.planner.entry(run) | {"search": self.key}

    def _as_trial(self, run: Run) -> Run:
        return run.with_options("--valid-from", "train") if self.holds_out else run

    def _trial(self, rate: float, share: float, replicas: Sequence[int]) -> list[list[Row] | None]:
        missing = [replica for replica in replicas if (rate, share, replica) not in self._measurements]
        missing.sort(key=lambda replica: replica not in self.asked)  # another sweep may be at work on those
        with ThreadPoolExecutor(self.jobs.count) as pool:
            list(pool.map(lambda replica: self._run_trial(rate, share, replica), missing))
        return [self._measurements[rate, share, replica] for replica in replicas]

    def _run_trial(self, rate: float, share: float, replica: int) -> None:
        run = self._as_trial(self.replicas[replica].at(rate))
        name = self.planner.name(run)
        folder = self.plan.root / name
        with self.in_turn(run):
            # A run that this search did not make is opened all the same, so that it checks its data and definitions.
            is_foreign = folder.exists() and name not in Plan(self.plan.root).searches[self.key]["folders"]
            if not is_foreign:
                self._note_trial(rate, replica, name)
            if is_foreign or not _has_reached(folder, self.planner.entry(run), share):
                say(f"{self.prefix}Trying LR={rate:g} on replica {replica} for {share:.0%} of the budget.")
                status = self.launch(run, *(["--pause-at", str(share)] if share < 1 else []))
                if status == BadInput.status or (status and files.read_status(folder)["state"] != files.DIVERGED):
                    self._forget_if_empty()
                    raise TrialFailed(status)
                self._note_trial(rate, replica, name)
            self._measurements[rate, share, replica] = measurements_until(folder, share)

    def _note_trial(self, rate: float, replica: int, name: str) -> None:
        with self.plan.editing() as plan:
            record = plan.searches[self.key]
            if name not in record["folders"]:
                record["folders"].append(name)
            if replica == record["replica"]:
                record["trials"][f"{rate:g}"] = name

    def _forget_if_empty(self) -> None:
        with self.plan.editing() as plan:
            if not self._stored_trials(plan):
                del plan.searches[self.key]

    def _record(self, winners: Mapping[str, float]) -> None:
        """Moves the search's planned runs to the rates that have won."""
        used = {self.planner.name(self.replicas[replica].at(rate)) for rate, _, replica in self._measurements}
        with self.plan.editing() as plan:
            record = plan.searches[self.key]
            record.update(winner=winners["plain"], shifted_winner=winners["shifted"])
            earlier = set(self._planned(plan))
            for replica in sorted({*self.replicas, *map(_replica_of, earlier)}):
                for rate in winners.values():
                    run = self._replica(replica, {}).at(rate)
                    name = self.planner.name(run)
                    chosen_for = [scores for scores in winners if winners[scores] == rate]
                    entry = self.planner.entry(run) | {"search": self.key, "chosen_for": chosen_for}
                    plan.runs[name] = plan.runs.get(name, {}) | entry
                    earlier.discard(name)
            for name in earlier:
                self._release(plan, name, f"its search has since chosen LR={winners['plain']:g}")
            record["folders"] = [name for name in record["folders"] if name in used or name not in earlier]

    @staticmethod
    def _release(plan: Plan, name: str, reason: str) -> None:
        """A run that a sweep has also asked for by its rate stays in the plan."""
        entry = plan.runs.get(name, {})
        entry.pop("search", None)
        entry.pop("chosen_for", None)
        if not entry.get("by_hand"):
            plan.leave_behind(name, reason)

    def _final_run(self, run: Run, trial: Path) -> Run:
        """A run without validation data cannot choose the strength of its logit adjustment, so it takes its trial's."""
        rows = files.read_metrics(trial)
        strength = rows[-1].get("shifted/tau") if rows else None
        if self.holds_out and strength is not None and self.planner.facts(run).values["logit_shift"] is None:
            return run.with_options(f"--logit-shift={strength}")
        return run


def measurements_until(folder: Path, share: float) -> list[Row] | None:
    """Up to the first at or past that share of the budget, however much further the run has come since.

    None if it diverged before that.
    """
    rows = files.read_metrics(folder)
    goal = share * files.read_config(folder)["budget"]
    count = next((place + 1 for place, row in enumerate(rows) if row["step"] >= goal), None)
    if count is None and files.read_status(folder)["state"] == files.DIVERGED:
        return None
    return rows[:count]


def _has_reached(folder: Path, entry: dict[str, Any], share: float) -> bool:
    if not (folder / files.CONFIG).exists():
        return False
    if files.read_status(folder)["state"] == files.DIVERGED or state_of(folder, entry) == files.FINISHED:
        return True
    config = files.read_config(folder)
    rows = files.read_metrics(folder)
    has_same_budget = all(config.get(unit) == value for unit, value in entry["budget"].items())
    return has_same_budget and share < 1 and bool(rows) and rows[-1]["step"] >= share * config["budget"]


def _replica_of(name: str) -> int:
    return int(name.rpartition("Sample")[2])


def _change_since(scripts: Scripts, params: Mapping[str, Any], folder: Path) -> str | None:
    """In a helper: what a run with these params has that the stored one had not."""
    from pcngd.runner.provenance import ONLY_OBSERVING, edited

    stored = files.read_config(folder)
    config = import_module(scripts.code_blocks).Bricks(params).config
    if config["data_fingerprint"] != stored["data_fingerprint"]:
        return "the data have changed"
    edits = [
        what for what in edited(stored["definitions"], config["definitions"]) if not what.startswith(ONLY_OBSERVING)
    ]
    if edits and not params.get("accept_edits"):
        return f"{edits[0]} has been edited"
    return None
