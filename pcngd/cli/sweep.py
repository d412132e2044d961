"""What PythonRunManager.sh does with the combinations that its loops list: plan them, run them, and sum up."""

import os
import secrets
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from pcngd.cli import processes
from pcngd.cli.jobs import Jobs, Stopped, share_cores
from pcngd.cli.planning import Run, RunPlanner, Scripts, libraries_for, runs_of, stored_seed
from pcngd.cli.tuning import LOCKS, TrialFailed, Tuning
from pcngd.config import checks
from pcngd.errors import BadInput, RunFailed, exit_status, notice, say
from pcngd.store import files
from pcngd.store.plan import PLAN, Plan, state_of

SEED_FILE = "sweep_seed.txt"
REFUSED = BadInput.status
SCRIPTS = Scripts()


class Sweep:
    """Works through its tasks. A task is one run at a given rate, or all replicas of a setting at LR=auto."""

    def __init__(self, root: Path, runs: Sequence[Run], planner: RunPlanner, jobs: Jobs) -> None:
        self.plan = Plan(root)
        self.planner = planner
        self.jobs = jobs
        self.statuses: dict[str, int] = {}  # by label
        self.tasks: dict[str, list[Run]] = {}
        self.to_do: dict[str, int] = {}  # the tasks with work left, and about how many runs each is worth
        for run in runs:
            key = planner.name(run) if run.first_guess is None else planner.facts(run).search
            self.tasks.setdefault(key, []).append(run)
            if state(self.plan, planner, run) != files.FINISHED:
                self.to_do[key] = 1 if run.first_guess is None else 3 + 2 * len(self.tasks[key])
        self.seconds_spent = 0.0  # on the tasks that had work and are done
        self.runs_spent = 0

    def run_all(self) -> None:
        with self.plan.editing() as plan:
            for key, runs in self.tasks.items():
                for run in runs:
                    planned = resolved(plan, self.planner, run)
                    entry = plan.runs.setdefault(self.planner.name(planned), {})
                    entry.pop("crashed", None)
                    entry |= self.planner.entry(planned)
                    entry |= {"by_hand": True} if run.first_guess is None else {"search": key}
        with ThreadPoolExecutor(self.jobs.count) as pool, suppress(Stopped):
            list(pool.map(self._do_task, range(1, len(self.tasks) + 1), self.tasks))

    def _do_task(self, number: int, key: str) -> None:
        self.jobs.check_not_stopped()
        runs = self.tasks[key]
        started = time.monotonic()
        prefix = f"[{number}] " if self.jobs.count > 1 else ""
        if number > 1 and not prefix:
            say("")
        progress = f"{number} of {len(self.tasks)}{self._time_left()}"
        if runs[0].first_guess is None:
            say(f"{prefix}run {progress}: {runs[0].label()}")
            self._note(runs[0], self._launch(runs[0], prefix))
        else:
            say(f"{prefix}search {progress}: {runs[0].setting()}")
            self._search(runs, prefix)
        if key in self.to_do:
            self.seconds_spent += time.monotonic() - started
            self.runs_spent += self.to_do.pop(key)

    def _search(self, runs: list[Run], prefix: str) -> None:
        def launch(run: Run, *more: str) -> int:
            return self._launch(run, prefix, *more)

        def finish(run: Run) -> None:
            with tuning.in_turn(run):
                self._note(run, launch(run))

        tuning = Tuning(runs, self.plan, self.planner, self.jobs, launch, prefix)
        try:
            chosen = tuning.chosen_runs()
        except (BadInput, RunFailed, TrialFailed) as failure:
            if not isinstance(failure, TrialFailed):
                notice(str(failure), "error")
            for run in runs:
                self._note(run, failure.status)
            return
        with ThreadPoolExecutor(self.jobs.count) as pool:
            list(pool.map(finish, chosen))

    def _launch(self, run: Run, prefix: str, *more: str) -> int:
        return self.jobs.run([*run.words(), *more], prefix)

    def _note(self, run: Run, status: int) -> None:
        """A run that was refused before it began leaves the plan."""
        self.statuses[run.label()] = status
        with self.plan.editing() as plan:
            name = self.planner.name(resolved(plan, self.planner, run))
            if status == REFUSED and not (plan.root / name / files.CONFIG).exists():
                plan.runs.pop(name, None)
            elif status not in (0, REFUSED) and name in plan.runs:
                plan.runs[name]["crashed"] = True

    def _time_left(self) -> str:
        to_do = list(self.to_do.values())
        if not self.runs_spent or not to_do:
            return ""
        seconds = self.seconds_spent / self.runs_spent * sum(to_do) / min(self.jobs.count, len(to_do))
        return f", about {timedelta(seconds=round(seconds))} left"


def resolved(plan: Plan, planner: RunPlanner, run: Run) -> Run:
    """As the plan has it: a run at LR=auto stands at the winning rate, once there is one."""
    winner = plan.searches.get(planner.facts(run).search, {}).get("winner")
    if run.first_guess is None or winner is None:
        return run
    return run.at(winner)


def state(plan: Plan, planner: RunPlanner, run: Run) -> str:
    return state_of(plan.root / planner.name(resolved(plan, planner, run)), planner.entry(run))


def sweep(
    listed: Sequence[str], jobs: str, seed: str, vary: str, options: Sequence[str], scripts: Scripts = SCRIPTS
) -> int:
    """Runs the combinations in `listed`, under the shell's Jobs, Seed and Vary. Returns the exit status."""
    count = checks.integer(1)(jobs, "Jobs")
    root = Path(checks.place(listed[1], "FolderName"))
    first_seed = checks.integer(0, 10**18)(seed, "Seed") if seed else stored_seed(root / SEED_FILE)
    combinations = list(runs_of(listed, vary, [word for word in options if word != "--dry-run"], first_seed))
    with processes.Helper() as helper:
        planner = RunPlanner(scripts, helper)
        share_cores(count)
        processes.preload(_libraries(planner, combinations))
        runs, refused = planner.checked(combinations)
        if not runs:
            return REFUSED
        if len({run.replica for run in runs}) > 1 and any(word.partition("=")[0] == "--seed" for word in options):
            notice("--seed makes all replicas the same run; set Seed instead.", "warning")
        if "--dry-run" in options:
            _list(Plan(root), planner, runs)
            return REFUSED if refused else 0
        was_there = {path for path in (root, root / SEED_FILE, root / PLAN) if path.exists()}
        shared_seed = _shared_seed(root, first_seed)
        with TemporaryDirectory() as scratch:
            pool = Jobs(scripts.main_block, count, Path(scratch, "refusals"))
            for number in processes.STOP_SIGNALS:
                signal.signal(number, pool.stop)
            work = Sweep(root, [replace(run, seed=shared_seed) for run in runs], planner, pool)
            work.run_all()
    if pool.stopped_by:
        print("The sweep was stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + pool.stopped_by
    if set(work.statuses.values()) == {REFUSED}:
        _leave_nothing(root, was_there)
        return REFUSED
    return _sum_up(root, dict.fromkeys(refused, REFUSED) | work.statuses)


def _libraries(planner: RunPlanner, runs: Sequence[Run]) -> list[str]:
    modules: set[str] = set()
    for run in runs:
        if run.replica == runs[0].replica:
            with suppress(BadInput):  # it is told when the runs are checked
                modules.update(libraries_for(planner.params(run)))
    return sorted(modules)


def _list(plan: Plan, planner: RunPlanner, runs: Sequence[Run]) -> None:
    states = [state(plan, planner, run) for run in runs]
    for run, found in zip(runs, states, strict=True):
        say(f"{found.replace('_', ' '):12} {run.label()}")
    say(f"{len(runs)} runs in {plan.root}, of which {states.count(files.FINISHED)} are done. Nothing was trained.")


def _shared_seed(root: Path, asked: int | None) -> int:
    """Sweeps that start together agree on one."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        with Plan(root).editing():
            if not (root / SEED_FILE).exists():
                seed = secrets.randbits(31) if asked is None else asked
                files.write_atomically(root / SEED_FILE, b"%d\n" % seed)
    except OSError as error:
        raise BadInput(f"cannot write to {root} ({error.strerror}); choose another FolderName.") from None
    return (stored_seed(root / SEED_FILE) or 0) if asked is None else asked


def _leave_nothing(root: Path, was_there: set[Path]) -> None:
    """Unless another sweep has come to rely on these files."""
    made = {root / SEED_FILE, root / PLAN, root / f".{PLAN}.lock"}
    if set(root.iterdir()) <= {*made, root / LOCKS} and not Plan(root).runs:
        shutil.rmtree(root / LOCKS, ignore_errors=True)
        for path in made - was_there:
            path.unlink(missing_ok=True)
        if root not in was_there:
            root.rmdir()


def _sum_up(root: Path, statuses: dict[str, int]) -> int:
    failures = {label: status for label, status in statuses.items() if status}
    say(f"\n{len(statuses) - len(failures)} of {len(statuses)} runs are done, in {root}")
    if len(failures) < len(statuses):
        from pcngd.report.answer import answer  # only now, since it imports pandas

        say(f"\n{answer(root)}\n")
        # The interpreter's own path: a .venv that the runner made is not on the PATH.
        command = [sys.executable, "-m", "pcngd"]
        say(f"The full report: {shlex.join([*command, 'report', str(root.absolute())])}")
        say(f"The curves:      {shlex.join([*command, 'tensorboard', '--logdir', str(root.absolute())])}")
    if not failures:
        return 0
    print("Failed:", file=sys.stderr)
    for label, status in failures.items():
        cause = "refused" if status == REFUSED else f"exit status {status}"
        print(f"  {label} ({cause})", file=sys.stderr)
    return REFUSED if set(failures.values()) == {REFUSED} else 1


def installed() -> None:
    """`pcngd-sweep`: PythonRunManager.sh for an installed package, with this interpreter."""
    package = Path(__file__).absolute().parents[1]
    environment = {"PYTHON": sys.executable, **os.environ, "PCNGD_HOME": str(package.parent)}
    os.execvpe("bash", ["bash", str(package / "shell/PythonRunManager.sh"), *sys.argv[1:]], environment)


def main() -> int:
    """PythonRunManager.sh gives its variables as arguments, and its combinations on the standard input."""
    jobs, seed, vary, *options = sys.argv[1:]
    listed = os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1]
    return exit_status(lambda: sys.exit(sweep(listed, jobs, seed, vary, options)))


if __name__ == "__main__":
    sys.exit(main())
