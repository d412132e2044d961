"""The small table that ends a sweep. It loads neither torch nor matplotlib."""

from pathlib import Path

from pcngd.errors import BadInput
from pcngd.report import wording
from pcngd.report.cautions import cautions
from pcngd.report.labels import counted
from pcngd.report.problems import Problem
from pcngd.report.results import CHOSEN
from pcngd.report.sweep import load

MOST_PROBLEMS = 6


def answer(folder: Path) -> str:
    """Each method's best setting and its scores, for each problem in `folder`. It is empty if no run has finished."""
    try:
        problems = [problem for problem in load(folder).problems if problem.methods]
    except BadInput:
        return ""
    parts = [_answer_to(problem) for problem in problems[:MOST_PROBLEMS]]
    if len(problems) > MOST_PROBLEMS:
        parts.append(f"The report has {counted(len(problems) - MOST_PROBLEMS, 'more problem')}.")
    return "\n\n".join(parts)


def _answer_to(problem: Problem) -> str:
    methods = problem.ranking
    columns = {
        "method": [method.label for method in methods],
        "setting": [method.best.label for method in methods],
        "replicas": [wording.replicas(method.best) for method in methods],
    }
    scores = {"valid_macro_recall": "validation"} | dict(list(problem.shown.items())[:2])
    if not problem.test_domains:
        scores["shifted_macro_recall"] = "logit-adjusted"
    for result, title in scores.items():
        cells = [wording.score(method.best_for(result), CHOSEN + result) for method in methods]
        if set(cells) != {wording.UNDEFINED}:
            columns[title] = cells
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    lines = [f"{problem.name}: test scores in percent, at each method's best setting and {problem.selection.step} step"]
    for row in (columns, *zip(*columns.values(), strict=True)):
        lines.append("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    lines += [f"  Caution: {caution}" for caution in cautions(problem)]
    return "\n".join(lines)
