"""The tables for a paper. They need only booktabs, and are as wide as the column or the page that inputs them."""

import re
import unicodedata
from collections.abc import Sequence

from pcngd.report import page_tables
from pcngd.report.comparisons import Across
from pcngd.report.labels import counted
from pcngd.report.page_tables import UNDEFINED, Row, Table, percent
from pcngd.report.problems import Problem, Sweep
from pcngd.report.selection import CHOSEN

SPECIAL = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": r"\`{}",
    "[": "{[}",  # at a row's start, \\ would take these two for its own
    "*": "{*}",
    UNDEFINED: "--",
}
# What pdflatex sets without a further package.
ACCENTED = set("áàâäãåçéèêëíìîïñóòôöõøúùûüýÿæœßčšžřěńłőű")
HEADS = {
    "macro_recall": "Macro",
    "worst_recall": "Worst",
    "mean_domain_accuracy": "Mean",
    "worst_domain_accuracy": "Worst",
}
LONGEST_UNWRAPPED = 14


def latex_tables(sweep: Sweep, across: Across) -> dict[str, bytes | None]:
    """None for a file that does not apply."""
    summary = [_summary(problem) for problem in sweep.problems if problem.methods]
    ratios = [
        _tabular(study.name, Table.of(page_tables.ratios(study)), f"In percent: {study.score}.")
        for study in across.ratios
    ]
    joined = {"summary.tex": summary, "imbalance.tex": ratios}
    return {name: "\\par\\medskip\n".join(tabulars).encode() or None for name, tabulars in joined.items()}


def escaped(text: str) -> str:
    """A character that pdflatex may lack is given by its code point."""

    def spelled(character: str) -> str:
        if " " <= character <= "~" or character in SPECIAL or character.lower() in ACCENTED:
            return SPECIAL.get(character, character)
        return " " if character.isspace() else f"(U+{ord(character):04X})"

    return "-{}".join("".join(map(spelled, part)) for part in re.split("-(?=-)", unicodedata.normalize("NFC", text)))


def _summary(problem: Problem) -> str:
    chooses, (lead, second, _) = problem.selection.chooses_step, problem.compared
    step = f"{problem.selection.step} step"
    scores = {(step, HEADS[result]): CHOSEN + result for result in (lead, second)}
    for result in page_tables.shot_groups(problem):
        scores[step, result.partition("_")[0].title()] = CHOSEN + result
    if not problem.test_domains:
        scores["Shifted", "Macro"] = "chosen_shifted_macro_recall"
    if chooses:
        scores["Last step", HEADS[lead]] = lead
    rows = []
    for method in problem.methods:
        row: Row = {"method": method.label + (" (survivors only)" if method.best.diverged else "")}
        rows.append(row | {head: percent(method.best.estimate(result)) for head, result in scores.items()})
    replicas = sorted({len(method.best.runs) for method in problem.methods})
    chosen = f"chosen by {problem.selection.score}" if problem.selection.score else "nothing was chosen"
    comment = (
        f"In percent, on the test split: {problem.compared[lead]} and {problem.compared[second]}; {chosen}. "
        f"Mean and standard error over {' or '.join(counted(count, 'replica') for count in replicas)}."
    )
    return _tabular(problem.name, Table.of(rows), comment)


def _tabular(title: str, table: Table, comment: str) -> str:
    width = len(table.columns)
    wraps = max(len(row[0]) for row in table.rows) > LONGEST_UNWRAPPED
    first = f"p{{{1.4 / (width + 0.4):.2f}\\linewidth}}" if wraps else "l"
    lines = [
        f"% {comment}",
        r"{\footnotesize\setlength{\tabcolsep}{2pt}\noindent",
        rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{first}{'c' * (width - 1)}@{{}}}}",
        r"\toprule",
        rf"\multicolumn{{{width}}}{{@{{}}p{{\linewidth}}@{{}}}}{{\itshape {escaped(title)}}} \\",
        r"\midrule",
        *_groups(table),
        _row([escaped(name[:1].upper() + name[1:]) for _, name in table.columns]),
        r"\midrule",
        *(_row([r"\raggedright " * wraps + escaped(name), *map(_score, scores)]) for name, *scores in table.rows),
        r"\bottomrule",
        r"\end{tabular*}\par}",
    ]
    return "\n".join(lines) + "\n"


def _groups(table: Table) -> list[str]:
    cells, rules, start = [], "", 1
    for group, span in table.groups:
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escaped(group.capitalize())}}}")
        rules += rf"\cmidrule{{{start}-{start + span - 1}}}" if group else ""
        start += span
    return [_row(cells), rules]


def _score(text: str) -> str:
    mean, _, error = text.partition(" ± ")
    return escaped(mean) + (rf"\,{{\tiny$\pm${error}}}" if error else "")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
