"""`python -m pcngd report`."""

import os
import shlex
import signal
from collections import Counter
from collections.abc import Sequence

from pcngd.config import checks
from pcngd.config.parser import Parser
from pcngd.errors import BadInput, Interrupted, notice, say
from pcngd.report.cautions import cautions
from pcngd.report.comparisons import Across, across
from pcngd.report.labels import counted
from pcngd.report.leave_one_out import SCRIPT
from pcngd.report.problems import Sweep, load
from pcngd.report.selection import LEAVE_ONE_OUT, ORACLE

# Beyond this many problems, or methods in all of them together, the figures make a page too heavy and slow.
MOST_PROBLEMS_IN_FULL, MOST_METHODS_IN_FULL = 6, 30
MOST_JOBS = 8
NARROWEST, WIDEST = 3, 20  # inches
MOST_SPLITS_IN_THE_TERMINAL = 6


def command(arguments: Sequence[str]) -> None:
    parser = Parser(prog="python -m pcngd report", description="Writes FolderName/report/. See docs/report.md.")
    parser.add_argument("FolderName", help="a sweep's folder, or any folder with runs below it")
    parser.add_argument("--threshold", metavar="X", help="the macro recall that defines tau (default: the runs' own)")
    parser.add_argument(
        "--figures",
        choices=["all", "overview", "none"],
        help=f"default: all; overview beyond {MOST_PROBLEMS_IN_FULL} problems or {MOST_METHODS_IN_FULL} methods",
    )
    parser.add_argument("--width", metavar="INCHES", help="of the widest figure (default: 6.75; a column has 3.25)")
    parser.add_argument(
        "--leave-one-out", action="store_true", help="domains: select by runs that each leave out a training domain"
    )
    parser.add_argument("--oracle", action="store_true", help="domains: select on the test domains, and say so")
    parser.add_argument("--jobs", metavar="N", help=f"processes at work (default: the cores, up to {MOST_JOBS})")
    given = parser.parse_args(arguments)
    threshold = None if given.threshold is None else checks.fraction(given.threshold, "--threshold")
    jobs = min(_cores(), MOST_JOBS) if given.jobs is None else checks.integer(1)(given.jobs, "--jobs")
    width = None if given.width is None else checks.positive(given.width, "--width")
    if width and not NARROWEST <= width <= WIDEST:
        raise BadInput(f"--width is in inches, from {NARROWEST} to {WIDEST}; a column has 3.25, and a page 6.75.")
    try:
        sweep = load(checks.place(given.FolderName, "FolderName"), threshold, jobs, given.oracle, given.leave_one_out)
        _report(sweep, given.figures, jobs, width)
    except KeyboardInterrupt:
        raise Interrupted("Interrupted before the report was complete.", signal.SIGINT) from None


def _report(sweep: Sweep, figures: str | None, jobs: int, width: float | None) -> None:
    # After the refusals, which should not wait for matplotlib.
    from pcngd.report.figures.canvas import PAGE
    from pcngd.report.write import write_report

    problems, methods = len(sweep.problems), sum(len(problem.methods) for problem in sweep.problems)
    if figures is None and problems > 1 and (problems > MOST_PROBLEMS_IN_FULL or methods > MOST_METHODS_IN_FULL):
        figures = "overview"
        notice(f"with {methods} methods in {problems} problems, only the overviews are drawn; see --figures all.")
    compared = across(sweep)
    page = write_report(sweep, compared, figures or "all", jobs, width or PAGE)
    _warn_of_problems(sweep)
    _warn_of_comparisons(compared)
    selections = {problem.selection for problem in sweep.problems}
    if LEAVE_ONE_OUT in selections and sweep.missing_auxiliaries:
        script = shlex.quote(str(page.with_name(SCRIPT)))
        notice(f"to make {counted(len(sweep.missing_auxiliaries), 'missing auxiliary run')}, run: bash {script}")
    if ORACLE in selections:
        notice("ORACLE: the best settings were selected on the test domains, so their accuracy there is too high.")
    if sweep.left_out:
        states = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in sweep.left_out).items())
        notice(f"left out {counted(len(sweep.left_out), 'run')} ({states}); the page names each, with the cause.")
    what = "Oracle report" if ORACLE in selections else "Report"
    say(f"{what} on {counted(sweep.finished, 'run')} in {counted(len(sweep.problems), 'problem')}: {page}")


def _warn_of_problems(sweep: Sweep) -> None:
    found = {problem: warnings for problem in sweep.problems if (warnings := cautions(problem))}
    untold = [problem for problem in found if problem.test_domains][MOST_SPLITS_IN_THE_TERMINAL:]
    for problem, warnings in found.items():
        if problem not in untold:
            notice("\n  - ".join([f"{problem.name}:", *warnings]))
    if untold:
        notice(f"the page has the cautions of {counted(len(untold), 'more split')}.")


def _warn_of_comparisons(compared: Across) -> None:
    for study in compared.speedups:
        if study.caution:
            notice(f"{study.name}. {study.caution}")
    if missing := sum(split.shift is None for study in compared.shifts for split in study.splits):
        notice(f"the shift of {counted(missing, 'split')} has not been measured; the page gives the commands.")
    if compared.left_out:
        notice(f"left out {counted(len(compared.left_out), 'shift file')}; the page gives each one's cause.")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
