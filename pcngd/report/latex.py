"""The tables for a paper. They need only booktabs, and are as wide as the column or the page that inputs them."""

import re
import unicodedata
from collections.abc import Sequence

from pcngd.report import page_tables
from pcngd.report.comparisons import Across
from pcngd.report.labels import counted, in_full, in_words, varying
from pcngd.report.page_tables import Row, Table
from pcngd.report.problems import ComparedMethod, Problem, Setting
from pcngd.report.results import CHOSEN
from pcngd.report.sweep import Results
from pcngd.report.wording import UNDEFINED, percent

SPECIAL = {character: f"\\{character}" for character in "&%$#{}"} | {
    "_": r"\_\allowbreak{}",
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
HEADS = {  # each in two lines, so that the table fits a column
    "macro_recall": "macro\nrecall",
    "worst_recall": "worst\nclass",
    "mean_domain_accuracy": "mean\naccuracy",
    "worst_domain_accuracy": "worst\ndomain",
}
LONGEST_UNWRAPPED = 14
BETWEEN = "\\bigskip\n"


def latex_tables(sweep: Results, across: Across) -> dict[str, bytes | None]:
    """None for a file that does not apply."""
    summary = [_summary(problem) for problem in sweep.problems if problem.methods]
    ratios = [
        _tabular(f"{study.name}: {study.score} (%)", Table.of(page_tables.ratios(study)), "Mean and standard error.")
        for study in across.ratios
    ]
    joined = {"summary.tex": summary, "imbalance.tex": ratios}
    return {name: BETWEEN.join(tabulars).encode() or None for name, tabulars in joined.items()}


def escaped(text: str) -> str:
    """A character that pdflatex may lack is given by its code point."""

    def spelled(character: str) -> str:
        if " " <= character <= "~" or character in SPECIAL or character.lower() in ACCENTED:
            return SPECIAL.get(character, character)
        return " " if character.isspace() else f"(U+{ord(character):04X})"

    return "-{}".join("".join(map(spelled, part)) for part in re.split("-(?=-)", unicodedata.normalize("NFC", text)))


def _summary(problem: Problem) -> str:
    """The scores after logit adjustment and the shot groups have tables of their own, so that each fits a column."""
    results = [result for result in list(problem.compared)[:2] if result in problem.shown]
    step = f"{problem.selection.step} step"
    scores = {(step, HEADS[result]): CHOSEN + result for result in results}
    if problem.selection.chooses_step:
        scores["last step", HEADS[results[0]]] = results[0]
    replicas = sorted({len(method.best.runs) for method in problem.methods})
    chosen = f"chosen by {problem.selection.score}" if problem.selection.score else "nothing was chosen"
    comment = (
        f"In percent, on the test split: {' and '.join(problem.shown[result] for result in results)}; {chosen}. "
        f"Mean and standard error over {' or '.join(counted(count, 'replica') for count in replicas)}."
    )
    title = f"{problem.name}: test {'accuracy' if problem.test_domains else 'recall'} (%)"
    tabulars = [_tabular(title, _scores(problem, scores), comment)]
    is_adjusted = any(method.best_shifted.estimate("chosen_shifted_macro_recall").count for method in problem.methods)
    if is_adjusted and not problem.test_domains:
        adjusted = {(step, HEADS[result]): f"{CHOSEN}shifted_{result}" for result in results}
        comment = "A multiple of the log class frequencies is subtracted from the logits."
        tabulars.append(_tabular("The same, after post-hoc logit adjustment", _scores(problem, adjusted), comment))
    if shots := {(step, name): CHOSEN + result for result, name in page_tables.shot_groups(problem).items()}:
        comment = "Mean recall of the classes with over 100 training examples, 20 to 100, and under 20."
        tabulars.append(_tabular("The same, by class size", _scores(problem, shots, with_rate=False), comment))
    return BETWEEN.join(tabulars)


def _scores(problem: Problem, results: dict[tuple[str, str], str], with_rate: bool = True) -> Table:
    rows = []
    for method in problem.methods:
        setting = method.best_for(next(iter(results.values())))
        row: Row = {"method": _name(method, setting)}
        if with_rate:
            row["LR"] = f"{setting.tuned['LR']:g}"
        rows.append(row | {head: percent(setting.estimate(result)) for head, result in results.items()})
    return Table.of(rows)


def _name(method: ComparedMethod, setting: Setting) -> str:
    """In brackets: what else was tuned besides the rate, and what makes the row less sure."""
    names = varying(tried.tuned for tried in method.settings)
    notes = in_words({name: value for name, value in setting.tuned.items() if name in names and name != "LR"})
    if setting.diverged:
        notes.append("survivors only")
    elif method.best.has_fewer_replicas:
        notes.append(f"only {counted(len(setting.runs), 'replica')}")
    name = in_full(method.label, method.config)
    return f"{name} ({', '.join(notes)})" if notes else name


def _tabular(title: str, table: Table, comment: str) -> str:
    width = len(table.columns)
    wraps = max(len(row[0]) for row in table.rows) > LONGEST_UNWRAPPED
    first = f"p{{{1.5 / (width + 0.2):.2f}\\linewidth}}" if wraps else "l"
    lines = [
        f"% {comment}",
        r"{\footnotesize\setlength{\tabcolsep}{2pt}",
        rf"\noindent\parbox{{\linewidth}}{{\raggedright\itshape {escaped(title)}}}\par\nobreak\smallskip\noindent",
        rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{first}{'c' * (width - 1)}@{{}}}}",
        r"\toprule",
        *_groups(table),
        _row([_head(name) for _, name in table.columns]),
        r"\midrule",
        *(_row([r"\raggedright " * wraps + escaped(name), *map(_score, scores)]) for name, *scores in table.rows),
        r"\bottomrule",
        r"\end{tabular*}\par}",
    ]
    return "\n".join(lines) + "\n"


def _groups(table: Table) -> list[str]:
    cells = []
    rules = ""
    start = 1
    for group, span in table.groups:
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escaped(group.capitalize())}}}")
        if group:
            rules += rf"\cmidrule{{{start}-{start + span - 1}}}"
        start += span
    return [_row(cells), rules]


def _head(name: str) -> str:
    lines = [escaped(line) for line in (name[:1].upper() + name[1:]).splitlines()]
    return lines[0] if len(lines) == 1 else r"\shortstack{" + r"\\".join(lines) + "}"


def _score(text: str) -> str:
    mean, _, error = text.partition(" ± ")
    return escaped(mean) + (rf"\,{{\tiny$\pm${error}}}" if error else "")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
