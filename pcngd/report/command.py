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
from pcngd.report.results import LEAVE_ONE_OUT, ORACLE
from pcngd.report.sweep import Results, load

# Beyond this many problems, or methods in all of them together, the figures make a page too heavy and slow.
MOST_PROBLEMS_IN_FULL = 6
MOST_METHODS_IN_FULL = 30
MOST_JOBS = 8
NARROWEST = 3  # inches
WIDEST = 20
MOST_SPLITS_IN_THE_TERMINAL = 6


def command(arguments: Sequence[str]) -> None:
    given = _parser().parse_args(arguments)
    threshold = given.threshold and checks.fraction(given.threshold, "--threshold")
    jobs = checks.integer(1)(given.jobs or min(_cores(), MOST_JOBS), "--jobs")
    width = given.width and checks.positive(given.width, "--width")
    if width and not NARROWEST <= width <= WIDEST:
        raise BadInput(f"--width is in inches, from {NARROWEST} to {WIDEST}; a column has 3.25, and a page 6.75.")
    tuned = [name for names in given.tuned for name in names.split(",") if name.strip()]
    folder = checks.place(given.FolderName, "FolderName")
    try:
        sweep = load(folder, threshold or None, jobs, given.oracle, given.leave_one_out, tuned, given.reference)
        _report(sweep, given.figures, jobs, width, not given.no_baselines)
    except KeyboardInterrupt:
        raise Interrupted("Interrupted before the report was complete.", signal.SIGINT) from None


def _parser() -> Parser:
    parser = Parser(prog="python -m pcngd report", description="Writes FolderName/report/. See docs/report.md.")
    add = parser.add_argument
    add("FolderName", help="a sweep's folder, or any folder with runs below it")
    add(
        "--tuned",
        metavar="OPTIONS",
        action="append",
        default=[],
        help="choose these options' values on validation data, as LR is chosen; for example weight-decay,momentum",
    )
    add(
        "--reference",
        metavar="METHOD",
        help="the method that the others are compared with (default: the best on validation data)",
    )
    add(
        "--threshold",
        metavar="X",
        help="report the steps until macro recall first reaches X (default: the runs' --tau-threshold)",
    )
    add(
        "--figures",
        choices=["all", "overview", "none"],
        help=f"the figures to draw (default: all, but the overview beyond {MOST_PROBLEMS_IN_FULL} problems or "
        f"{MOST_METHODS_IN_FULL} methods)",
    )
    add("--width", metavar="INCHES", help="the width of the widest figure (default: 6.75; a column has 3.25)")
    add("--leave-one-out", action="store_true", help="on domains, select by runs that each leave out a training domain")
    add("--oracle", action="store_true", help="on domains, select on the test domains, and label the results so")
    add("--no-baselines", action="store_true", help="on tables, do not fit scikit-learn's models for comparison")
    add("--jobs", metavar="N", help=f"the number of processes (default: one for each core, up to {MOST_JOBS})")
    return parser


def _report(sweep: Results, figures: str | None, jobs: int, width: float | None, with_baselines: bool) -> None:
    # After the refusals, which should not wait for matplotlib.
    from pcngd.report.figures.canvas import PAGE
    from pcngd.report.write import write_report

    problems = len(sweep.problems)
    methods = sum(len(problem.methods) for problem in sweep.problems)
    if figures is None and problems > 1 and (problems > MOST_PROBLEMS_IN_FULL or methods > MOST_METHODS_IN_FULL):
        figures = "overview"
        notice(f"with {methods} methods in {problems} problems, only the overviews are drawn; see --figures all.")
    compared = across(sweep)
    page = write_report(sweep, compared, figures or "all", jobs, width or PAGE, with_baselines)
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


def _warn_of_problems(sweep: Results) -> None:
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
