"""What PythonRunManager.sh does with the combinations that its loops list: plan them, run them, and sum up."""

import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import MainBlock
from pcngd.cli import search
from pcngd.cli.jobs import Jobs, Stopped
from pcngd.cli.planning import Run, runs_of, stored_seed, with_usual_imbalance
from pcngd.config import checks
from pcngd.errors import BadInput, exit_status, notice, say
from pcngd.store import files
from pcngd.store.measures import Row
from pcngd.store.plan import PLAN, Plan, state_of

SEED_FILE = "sweep_seed.txt"
REFUSED = BadInput.status


class Sweep:
    def __init__(self, root: Path, runs: dict[str, Run], jobs: Jobs) -> None:
        self.root, self.runs, self.jobs, self.plan = root, runs, jobs, Plan(root)
        self.statuses: dict[str, int] = {}  # by label
        self.to_do = {name for name, state in states(self.plan, runs).items() if state != files.FINISHED}
        self.seconds: list[float] = []  # of those that had work to do
        self.winners: dict[str, float | None] = {}  # by search
        self._searching: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def run_all(self) -> None:
        with self.plan.editing() as plan:
            plan.runs |= {resolved(plan, name, run): run.entry() for name, run in self.runs.items()}
        with ThreadPoolExecutor(self.jobs.count) as pool, suppress(Stopped):
            list(pool.map(self._run, range(1, len(self.runs) + 1), self.runs))

    def _run(self, number: int, name: str) -> None:
        if self.jobs.stopped_by:
            raise Stopped
        run, started = self.runs[name], time.monotonic()
        label, prefix = run.label(), f"[{number}] " * (self.jobs.count > 1)
        say(f"{prefix or chr(10) * (number > 1)}run {number} of {len(self.runs)}{self._time_left()}: {label}")
        try:
            if run.first_guess is not None:
                run = run.at(self._winner(name, prefix), run.replica)
                run = run if run.has_validation_data() else self._with_shift_of_winner(name, run)
                started = time.monotonic()
            self.statuses[label] = status = self._launch(run, prefix)
        except TrialFailed as failure:
            self.statuses[label] = status = failure.status
        own = run.name()
        with self.plan.editing() as plan:
            if status == REFUSED and not (self.root / own / files.CONFIG).exists():
                plan.runs.pop(own, None)
            elif status:
                plan.runs[own] = run.entry() | {"crashed": True}
        if name in self.to_do:
            self.to_do.discard(name)
            self.seconds += [] if status or own in self._searched_runs() else [time.monotonic() - started]

    def _launch(self, run: Run, prefix: str, *more: str) -> int:
        return self.jobs.run([sys.executable, MainBlock.__file__, *run.words(), *more], prefix)

    def _searched_runs(self) -> set[str]:
        return {name for one in self.plan.searches.values() for name in one["trials"].values()}

    def _time_left(self) -> str:
        if not self.seconds or not self.to_do:
            return ""
        waiting = {name.rpartition("/")[0] for name in self.to_do if "_LRauto_" in name} - self.winners.keys()
        runs = len(self.to_do) + 2 * len(waiting)  # a search costs about three runs
        left = sum(self.seconds) / len(self.seconds) * runs / min(self.jobs.count, runs)
        return f", about {timedelta(seconds=round(left))} left"

    def _winner(self, name: str, prefix: str) -> float:
        """The first replica to ask does the search, and the others wait for it."""
        key = name.rpartition("/")[0]
        with self._searching[key]:
            if key not in self.winners:
                self.winners[key] = None
                self.winners[key] = self._search(key, self.runs[name], prefix)
        if (winner := self.winners[key]) is None:
            raise TrialFailed(self.statuses.get(next(r for n, r in self.runs.items() if n.startswith(key)).label(), 1))
        return winner

    def _with_shift_of_winner(self, name: str, run: Run) -> Run:
        """A run without validation data cannot choose its own."""
        found = self.plan.searches[name.rpartition("/")[0]]
        tau = files.read_metrics(self.root / found["trials"][f"{found['winner']:g}"])[-1].get("shifted/tau")
        is_open = tau is not None and run.settings().measuring.logit_shift is None
        return run.with_options(f"--logit-shift={tau}") if is_open else run

    def _search(self, key: str, run: Run, prefix: str) -> float | None:
        run = run if run.has_validation_data() else run.with_options("--valid-from", "train")
        with self.plan.editing() as plan:
            replica = plan.searches.setdefault(key, {"replica": run.replica, "trials": {}, "winner": None})["replica"]

        def trial(rate: float, share: float) -> Sequence[Row] | None:
            one = run.at(rate, replica)
            folder = self.root / one.name()
            with self.plan.editing() as plan:
                plan.searches[key]["trials"][f"{rate:g}"] = one.name()
            if not _has_reached(folder, one, share):
                say(f"{prefix}Trying LR={rate:g} for {share:.0%} of the budget.")
                started = time.monotonic()
                status = self._launch(one, prefix, *(["--pause-at", str(share)] if share < 1 else []))
                if status and files.read_status(folder)["state"] != files.DIVERGED:
                    self._forget_if_empty(key)
                    raise TrialFailed(status)
                self.seconds += [time.monotonic() - started] if share == 1 and not self.seconds else []
            return measurements_until(folder, share)

        assert run.first_guess is not None
        rate, is_inside = search.search(trial, run.first_guess)
        if rate is None:
            notice("every rate that was tried diverged; start lower, as in LR=auto:1e-6.", "error")
            return None
        say(f"{prefix}The search chose LR={rate:g}, of {len(self.plan.searches[key]['trials'])} rates.")
        if not is_inside:
            notice(f"that is the furthest rate tried; LR=auto:{rate:g} searches on from there.", "warning")
        with self.plan.editing() as plan:
            for name, waiting in self.runs.items():
                if name.rpartition("/")[0] == key:
                    plan.runs.pop(resolved(plan, name, waiting), None)
                    chosen = waiting.at(rate, waiting.replica)
                    plan.runs[chosen.name()] = chosen.entry()
            plan.searches[key]["winner"] = rate
        return rate

    def _forget_if_empty(self, key: str) -> None:
        with self.plan.editing() as plan:
            if not any((self.root / name).exists() for name in plan.searches[key]["trials"].values()):
                del plan.searches[key]


class TrialFailed(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def measurements_until(folder: Path, share: float) -> list[Row] | None:
    """Up to the first at or past that share of the budget, however much further the run has come since."""
    rows, goal = files.read_metrics(folder), share * files.read_config(folder)["budget"]
    count = next((place + 1 for place, row in enumerate(rows) if row["step"] >= goal), None)
    return None if count is None and files.read_status(folder)["state"] == files.DIVERGED else rows[:count]


def _has_reached(folder: Path, run: Run, share: float) -> bool:
    if not (folder / files.CONFIG).exists():
        return False
    if files.read_status(folder)["state"] == files.DIVERGED or state_of(folder, run.entry()) == files.FINISHED:
        return True
    config, rows = files.read_config(folder), files.read_metrics(folder)
    has_same_budget = all(config.get(unit) == value for unit, value in run.entry()["budget"].items())
    return has_same_budget and share < 1 and bool(rows) and rows[-1]["step"] >= share * config["budget"]


def resolved(plan: Plan, name: str, run: Run) -> str:
    """A run at LRauto goes by the winner's folder once there is one."""
    winner = plan.searches.get(name.rpartition("/")[0], {}).get("winner")
    return name if winner is None else run.at(winner, run.replica).name()


def states(plan: Plan, runs: dict[str, Run]) -> dict[str, str]:
    return {name: state_of(plan.root / resolved(plan, name, run), run.entry()) for name, run in runs.items()}


def sweep(listed: Sequence[str], jobs: str, seed: str, vary: str, options: Sequence[str]) -> int:
    count, is_dry = checks.integer(1)(jobs, "Jobs"), "--dry-run" in options
    root, options = Path(checks.place(listed[1], "FolderName")), [word for word in options if word != "--dry-run"]
    first_seed = checks.integer(0, 10**18)(seed, "Seed") if seed else stored_seed(root / SEED_FILE)
    runs, refusals = _checked(list(runs_of(listed, vary, options, first_seed)))
    if not runs:
        return REFUSED
    if len({run.replica for run in runs.values()}) > 1 and any(word.partition("=")[0] == "--seed" for word in options):
        notice("--seed makes all replicas the same run; set Seed instead.", "warning")
    if is_dry:
        found = states(Plan(root), runs)
        for name, run in runs.items():
            say(f"{found[name].replace('_', ' '):12} {run.label()}")
        done = sum(state == files.FINISHED for state in found.values())
        say(f"{len(runs)} runs in {root}, of which {done} are done. Nothing was trained.")
        return REFUSED if refusals else 0
    was_there = {path for path in (root, root / SEED_FILE, root / PLAN) if path.exists()}
    shared_seed = _shared_seed(root, first_seed)
    with TemporaryDirectory() as scratch:
        pool = Jobs(count, Path(scratch, "refusals"))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, pool.stop)
        work = Sweep(root, {name: replace(run, seed=shared_seed) for name, run in runs.items()}, pool)
        work.run_all()
    if pool.stopped_by:
        print("The sweep was stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + pool.stopped_by
    if set(work.statuses.values()) == {REFUSED}:
        _leave_nothing(root, was_there)
        return REFUSED
    return _summary(root, dict.fromkeys(refusals, REFUSED) | work.statuses)


def _checked(listed: list[Run]) -> tuple[dict[str, Run], list[str]]:
    """By folder, so that combinations which differ only in options that cannot act are one run."""
    runs: dict[str, Run] = {}
    refusals: dict[str, str] = {}
    for run in listed:
        try:
            run = with_usual_imbalance(run)
            runs.setdefault(run.name(), run)
        except BadInput as error:
            if str(error) not in refusals.values():
                notice(str(error), "error")
            refusals[run.label()] = str(error)
    return runs, list(refusals)


def _shared_seed(root: Path, asked: int | None) -> int:
    """Sweeps that start together agree on one."""
    from pcngd.seeds import clock_seed

    try:
        root.mkdir(parents=True, exist_ok=True)
        with Plan(root).editing():
            if not (root / SEED_FILE).exists():
                files.write_atomically(root / SEED_FILE, b"%d\n" % (clock_seed() // 2 if asked is None else asked))
    except OSError as error:
        raise BadInput(f"cannot write to {root} ({error.strerror}); choose another FolderName.") from None
    return (stored_seed(root / SEED_FILE) or 0) if asked is None else asked


def _leave_nothing(root: Path, was_there: set[Path]) -> None:
    """Unless another sweep has come to rely on these files."""
    own = {root / SEED_FILE, root / PLAN, root / f".{PLAN}.lock"}
    if set(root.iterdir()) <= own and not Plan(root).runs:
        for path in own - was_there:
            path.unlink(missing_ok=True)
        if root not in was_there:
            root.rmdir()


def _summary(root: Path, statuses: dict[str, int]) -> int:
    failures = {label: status for label, status in statuses.items() if status}
    say(f"\n{len(statuses) - len(failures)} of {len(statuses)} runs are done, in {root}")
    if failures:
        causes = (
            f"  {label} ({'refused' if status == REFUSED else f'exit status {status}'})"
            for label, status in failures.items()
        )
        print("Failed:", *causes, sep="\n", file=sys.stderr)
    return 0 if not failures else REFUSED if set(failures.values()) == {REFUSED} else 1


def installed() -> None:
    """`pcngd-sweep`: PythonRunManager.sh for an installed package, with this interpreter."""
    package = Path(__file__).absolute().parents[1]
    environment = {"PYTHON": sys.executable, **os.environ, "PCNGD_HOME": str(package.parent)}
    os.execvpe("bash", ["bash", str(package / "shell/PythonRunManager.sh"), *sys.argv[1:]], environment)


if __name__ == "__main__":
    jobs, seed, vary, *options = sys.argv[1:]
    listed = os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1]
    sys.exit(exit_status(lambda: sys.exit(sweep(listed, jobs, seed, vary, options))))
