"""`load`: from a folder of runs to its problems, each with a frame of its runs and their results."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pcngd.errors import BadInput, choose
from pcngd.report import grouping, labels, leave_one_out
from pcngd.report.metrics import TEST_DOMAINS
from pcngd.report.problems import Problem
from pcngd.report.results import LEAVE_ONE_OUT, NO_VALIDATION, ORACLE, VALIDATION, Selection
from pcngd.report.runs import DEPTH_OF_A_RUN, LEFT_BEHIND, TRIAL, StoredRun, has_validation, read_runs
from pcngd.report.selection import selected


@dataclass(frozen=True)
class Results:
    folder: Path
    problems: list[Problem]
    runs: list[StoredRun]  # all that were found or planned

    @property
    def left_out(self) -> list[StoredRun]:
        return sorted((run for run in self.runs if run.cause), key=lambda run: _natural(str(run.folder)))

    @property
    def finished(self) -> int:
        return sum(int(problem.runs["counts"].sum()) for problem in self.problems)

    @property
    def trials(self) -> int:
        return sum(run.state == TRIAL for run in self.runs)

    @property
    def auxiliary(self) -> int:
        """The number of runs that only serve to leave out one domain."""
        return sum(run.counts for run in self.runs) - self.finished

    @property
    def missing_auxiliaries(self) -> list[str]:
        """Their commands. Problems can share an auxiliary run."""
        commands: dict[object, str] = {}
        for problem in self.problems:
            commands |= problem.missing_auxiliaries
        return list(commands.values())

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)


def load(
    folder: str | Path,
    threshold: float | None = None,
    jobs: int = 1,
    oracle: bool = False,
    leave_one_out: bool = False,
    tuned: Iterable[str] = (),
    reference: str | None = None,
) -> Results:
    """Reads every run below `folder`. The other arguments are the options of `python -m pcngd report`."""
    root = Path(folder)
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder; give the FolderName of a sweep.")
    if oracle and leave_one_out:
        raise BadInput("--oracle and --leave-one-out are two ways to select; give one.")
    runs = read_runs(root, jobs)
    if not runs:
        raise BadInput(f"{root} holds no runs; give the FolderName of a sweep, or start one with PythonRunManager.sh.")
    on_domains = VALIDATION
    if oracle or leave_one_out:
        on_domains = ORACLE if oracle else LEAVE_ONE_OUT
        if not any(TEST_DOMAINS in run.config for run in runs):
            flag = "--" + on_domains.name.replace("_", "-")
            raise BadInput(f"{flag} selects among runs on domains, and no run in {root} has any; leave it out.")
    grouping.mark_as_tuned(runs, tuned)
    problems = _problems(root, runs, threshold, on_domains)
    if reference is not None:
        _set_reference(problems, reference)
    return Results(root, problems, runs)


def _problems(root: Path, runs: list[StoredRun], threshold: float | None, on_domains: Selection) -> list[Problem]:
    current = [run for run in runs if run.config and run.state != LEFT_BEHIND]
    auxiliaries = leave_one_out.Auxiliaries(current)
    compared = [run for run in current if leave_one_out.FOLDER not in _folders_above(run, root)]
    for run in compared:
        auxiliaries.score(run)
    problems = []
    for key, its_runs in grouping.by_problem(compared).items():
        problem = _problem(its_runs, threshold, on_domains)
        if problem.selection is LEAVE_ONE_OUT and key in auxiliaries.serving and not problem.methods:
            continue
        for _, setting in problem.settings:
            if setting.runs:
                problem.missing_auxiliaries |= auxiliaries.commands(setting.runs[0], root)
        problems.append(problem)
    problems.sort(key=lambda problem: _natural(problem.name))
    names = labels.distinct([problem.name for problem in problems], "{} (data {})")
    slugs = labels.distinct([labels.slug(name) for name in names])
    for problem, name, slug in zip(problems, names, slugs, strict=True):
        problem.name = labels.with_warning(name, problem.selection.warning)
        problem.slug = slug
    return problems


def _problem(runs: list[StoredRun], threshold: float | None, on_domains: Selection) -> Problem:
    config = runs[0].config
    selection = VALIDATION if has_validation(config) else NO_VALIDATION
    if TEST_DOMAINS in config:
        selection = on_domains
    if threshold is None:
        threshold = Counter(run.config["tau_threshold"] for run in runs).most_common(1)[0][0]
    frame = grouping.frame_of(runs, can_choose=selection is not NO_VALIDATION)
    return Problem(labels.problem_name(config), config, selected(frame, selection, threshold), threshold, selection)


def _set_reference(problems: list[Problem], reference: str) -> None:
    """A problem that lacks the method keeps its default."""
    names = dict.fromkeys(name for problem in problems for name in problem.methods_by_name)
    name = choose(reference, names, "method for --reference:")
    for problem in problems:
        problem.named_reference = problem.methods_by_name.get(name)


def _folders_above(run: StoredRun, root: Path) -> tuple[str, ...]:
    return run.folder.relative_to(root).parts[:-DEPTH_OF_A_RUN]


def _natural(text: str) -> str:
    """Sorts imbalance 7 before imbalance 60, and 100 clients before 1,000 clients."""
    return re.sub(r"\d[\d,]*(?= client)|\d+", lambda digits: digits[0].replace(",", "").zfill(12), text)
