"""The tables of the studies that search each rule's rate on one problem: the set-ups, whole-set.sh and own-data.sh."""

import math
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.tables import markdown
from experiments.pages import (
    NEAR_BEST,
    SCORES,
    best_runs,
    count_or_never,
    gain,
    mean_and_error,
    replace_scores,
)
from pcngd.report.wording import rate_range

TWO_CLASSES = ["horse-deer", "animals-vehicles", "automobile-truck"]
SET_UPS = [*TWO_CLASSES, "ten-classes", "superclasses", "hundred-classes"]
OWN_DATA = ["own-data-photos", "own-data-table"]
STUDIES = [*SET_UPS, "whole-set", "whole-set-rescaled", *OWN_DATA]
RECALLS = {
    "chosen_macro_recall": "macro recall",
    "chosen_worst_recall": "worst class",
    "last_macro_recall": "last step",
    "chosen_shifted_macro_recall": "adjusted: macro recall",
    "chosen_shifted_worst_recall": "adjusted: worst class",
}
STORED = ["method", "LR", "shifted_LR", *NEAR_BEST, "replica", "chosen_step", "recall_drop", "loss_rise", "tau"]
STORED += [*RECALLS, "chosen_valid_macro_recall", "chosen_valid_worst_recall", "chosen_shifted_valid_macro_recall"]
# The macro recall whose first step is stored. On the smallest images, few runs reach the usual goal.
GOALS = dict.fromkeys(TWO_CLASSES, 0.7) | {"whole-set": 0.65, "whole-set-rescaled": 0.65}
BASELINES = ["SGD", "SGD+O"]
# The prefixes of a run's scores, without and with post-hoc logit adjustment, and what they add to the rule's name.
SCORINGS = {"chosen_": "", "chosen_shifted_": ", adjusted"}


def collect(results: Path) -> None:
    for name in STUDIES:
        if (results / name).exists():
            replace_scores(name, best_runs(results / name, GOALS.get(name))[STORED], "method")


def stored(names: Iterable[str]) -> dict[str, pd.DataFrame]:
    """Those of these studies that have been run, each indexed by replica."""
    paths = {name: SCORES / f"{name}.csv" for name in names}
    return {name: pd.read_csv(path, index_col="replica") for name, path in paths.items() if path.exists()}


def by_rule(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(rule): replicas for rule, replicas in runs.groupby("method", sort=False)}


def table(header: list[str], lines_by_study: dict[str, list[list[str]]]) -> str:
    """If there are several studies, each one's name stands before its first line."""
    if len(lines_by_study) == 1:
        return markdown(header, *lines_by_study.values())
    lines = []
    for name, (first, *others) in lines_by_study.items():
        lines += [[name.removeprefix("own-data-"), *first], *(["", *line] for line in others)]
    return markdown(["data", *header], lines)


def scores_table(names: Iterable[str], rival: str = "SGD+O") -> str:
    lines_by_study: dict[str, list[list[str]]] = {}
    for name, runs in stored(names).items():
        rules = by_rule(runs)
        lines = lines_by_study[name] = []
        for rule, replicas in rules.items():
            lead = "" if rule == rival else gain(replicas["chosen_macro_recall"], rules[rival]["chosen_macro_recall"])
            recalls = [mean_and_error(replicas[column]) for column in RECALLS]
            lines.append([rule, f"{replicas['LR'].iloc[0]:g}", lead, *recalls])
    return table(["rule", "LR", f"gain over {rival}", *RECALLS.values()], lines_by_study)


def best_on_validation(runs: pd.DataFrame) -> tuple[str, pd.Series]:
    """The name and the test scores of the best of these rules, with logit adjustment or without."""
    shared = runs[runs.groupby("replica")["method"].transform("size") == runs["method"].nunique()]
    on_validation = {
        (rule, scoring): replicas[f"{scoring}valid_macro_recall"].mean()
        for rule, replicas in by_rule(shared).items()
        for scoring in SCORINGS
    }
    rule, scoring = max(on_validation, key=on_validation.__getitem__)
    return rule + SCORINGS[scoring], by_rule(runs)[rule][f"{scoring}macro_recall"]


def best_against_best() -> str:
    lines = []
    for name, runs in stored(SET_UPS).items():
        is_baseline = runs["method"].isin(BASELINES)
        baseline, baseline_scores = best_on_validation(runs[is_baseline])
        normalised, normalised_scores = best_on_validation(runs[~is_baseline])
        line = [name, baseline, mean_and_error(baseline_scores), normalised, mean_and_error(normalised_scores)]
        lines.append([*line, gain(normalised_scores, baseline_scores)])
    return markdown(["data", "best baseline", "macro recall", "best normalised rule", "macro recall", "gain"], lines)


def early_steps() -> str:
    lines_by_study: dict[str, list[list[str]]] = {}
    for name, runs in stored(GOALS).items():
        lines = lines_by_study[name] = []
        for rule, replicas in by_rule(runs).items():
            drops = ", ".join(f"{100 * drop:.0f}" for drop in replicas["recall_drop"])
            rises = ", ".join(f"{rise:.1f}" for rise in replicas["loss_rise"])
            lines.append([rule, drops, rises, count_or_never(replicas["tau"].fillna(math.inf).median())])
    return table(["rule", "drop in recall", "rise in loss", "steps to the goal"], lines_by_study)


def sensitivity() -> str:
    rules = [*BASELINES, "PCNSGD", "PCNSGD+O"]
    lines = []
    for name, runs in stored([*SET_UPS, *OWN_DATA]).items():
        ranges = {rule: rate_range(*replicas[NEAR_BEST].iloc[0]) for rule, replicas in by_rule(runs).items()}
        lines.append([name.removeprefix("own-data-"), *(ranges.get(rule, "") for rule in rules)])
    return markdown(["data", *rules], lines)


def set_ups(figure: Figure) -> str:
    studies = stored(SET_UPS)
    for place, (name, runs) in enumerate(studies.items()):
        axes = figure.add_subplot(math.ceil(len(studies) / 2), 2, place + 1)
        axes.plot(100 * runs["chosen_macro_recall"], runs["method"], "o", label="as trained")
        axes.plot(100 * runs["chosen_shifted_macro_recall"], runs["method"], "x", label="after logit adjustment")
        axes.set(title=name, xlabel="test macro recall, %", ylim=(runs["method"].nunique() - 0.5, -0.5))
        axes.tick_params(labelleft=place % 2 == 0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return scores_table(SET_UPS)
