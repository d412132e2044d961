"""Prints the tables of docs/results.md and draws its figures, from the scores in experiments/scores."""

import math
from pathlib import Path
from statistics import mean

import pandas as pd
from matplotlib.figure import Figure

import pcngd
from benchmarks.tables import markdown
from experiments import theory_results, variant_results
from experiments.pages import SCORES, gain, mean_and_error, print_tables, replace_scores
from pcngd.report.figures.looks import nth_look

SET_UPS = ["horse-deer", "automobile-truck", "animals-vehicles", "ten-classes", "superclasses", "hundred-classes"]
WHOLE_SET = "automobile-truck-whole-set"
RECALLS = {
    "chosen_macro_recall": "macro recall",
    "chosen_worst_recall": "worst class",
    "chosen_shifted_macro_recall": "shifted: macro recall",
    "chosen_shifted_worst_recall": "shifted: worst class",
    "last_macro_recall": "last step",
}
RULE_COLUMNS = ["rule", "LR", "gain", *RECALLS.values(), "drop", "τ"]
BATCH_RULES = ["SGD", "SGD+O", "PCNSGD", "PCNSGD+O"]
MATCH = ["cross-entropy", "oversampling", "balanced-softmax", "ldam-drw", "mixup-drw", "crt", "PCNSGD", "PCNSGD+O"]
MATCH_RIVAL = "oversampling"  # the strongest baseline
WORST_RECALL_GOAL = 0.3


def collect(results: Path) -> None:
    """From the set-ups that have a report there, and from the other studies."""
    for name in [*SET_UPS, WHOLE_SET]:
        if (results / name / "report" / "runs.csv").exists():
            replace_scores(name, set_up_scores(results / name), "algorithm")
    if rows := [match_curves(results / "match" / name) for name in MATCH if (results / "match" / name).exists()]:
        replace_scores("match", pd.concat(rows), "row")
    variant_results.collect(results)
    theory_results.collect(results)


def set_up_scores(folder: Path) -> pd.DataFrame:
    """The report's scores at each rule's chosen rate."""
    runs = pd.read_csv(folder / "report" / "runs.csv").query("best == 1")
    return runs[["algorithm", "LR", "replica", "chosen_step", *RECALLS, "recall_drop", "tau"]]


def match_curves(folder: Path) -> pd.DataFrame:
    """Of the winner's runs on all examples, without the search."""
    recalls = {"": "test/recall", "shifted_": "shifted/test_recall"}
    rows = pcngd.load_results(folder, list(recalls.values())).query("valid_from == 'none' and state == 'finished'")
    curves = pd.DataFrame({"row": folder.name, "LR": rows["LR"], "replica": rows["SampleIndex"], "step": rows["step"]})
    for prefix, key in recalls.items():
        curves[f"{prefix}macro"], curves[f"{prefix}worst"] = rows[key].map(mean), rows[key].map(min)
    return curves


def count_or_never(steps: float) -> str:
    return f"{steps:,.0f}" if math.isfinite(steps) else "never"


def rule_lines(name: str, rival: str) -> list[list[str]]:
    runs = pd.read_csv(SCORES / f"{name}.csv")
    macro = runs.pivot_table("chosen_macro_recall", "replica", "algorithm")
    lines = []
    for rule, own in runs.groupby("algorithm", sort=False):
        lead = "" if rule == rival else gain(macro[rule], macro[rival])
        scores = [mean_and_error(own[column]) for column in [*RECALLS, "recall_drop"]]
        tau = count_or_never(own["tau"].fillna(math.inf).median())
        lines.append([str(rule), f"{own['LR'].iloc[0]:g}", lead, *scores, tau])
    return lines


def set_ups(figure: Figure) -> str:
    lines = []
    for place, name in enumerate(SET_UPS):
        first, *others = rule_lines(name, rival="SGD+O")
        lines += [[name, *first], *(["", *line] for line in others)]
        axes = figure.add_subplot(math.ceil(len(SET_UPS) / 3), 3, place + 1)
        runs = pd.read_csv(SCORES / f"{name}.csv").set_index("algorithm").loc[BATCH_RULES]
        axes.plot(100 * runs["chosen_macro_recall"], runs.index, "o", label="as trained")
        axes.plot(100 * runs["chosen_shifted_macro_recall"], runs.index, "x", label="shifted logits")
        axes.set(title=name, xlabel="test macro recall, %", ylim=(len(BATCH_RULES) - 0.5, -0.5))
        axes.tick_params(labelleft=place % 3 == 0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return markdown(["set-up", *RULE_COLUMNS], lines)


def whole_set() -> str:
    return markdown(RULE_COLUMNS, rule_lines(WHOLE_SET, rival="GD"))


def match(figure: Figure) -> str:
    curves = pd.read_csv(SCORES / "match.csv")
    curves.loc[curves["row"] == "crt", "step"] += curves["step"].max()  # it starts where cross-entropy ends
    last = curves.groupby(["row", "replica"]).last()
    panels, lines = figure.subplots(1, 2), []
    for place, name in enumerate(MATCH):
        own, final = curves[curves["row"] == name], last.loc[name]
        lead = "" if name == MATCH_RIVAL else gain(final["macro"], last["macro"][MATCH_RIVAL])
        line = [name, f"{own['LR'].iloc[0]:g}", lead]
        for macro, worst in (("macro", "worst"), ("shifted_macro", "shifted_worst")):
            reached = own["step"].where(own[worst] >= WORST_RECALL_GOAL, math.inf).groupby(own["replica"]).min()
            line += [mean_and_error(final[macro]), mean_and_error(final[worst]), count_or_never(reached.median())]
        lines.append(line)
        for axes, key in zip(panels, ("macro", "worst"), strict=True):
            axes.plot(100 * own.groupby("step")[key].mean(), label=name, **nth_look(place))
    panels[0].set(xlabel="step", ylabel="test macro recall, %")
    panels[1].set(xlabel="step", ylabel="test recall of the worst class, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    scores = ["macro recall", "worst class", "steps"]
    return markdown(["row", "LR", "gain", *scores, *(f"shifted: {score}" for score in scores)], lines)


if __name__ == "__main__":
    illustrated = [(set_ups, "set-ups", (6.75, 3.8)), (match, "match", (6.75, 3.3))]
    print_tables(__doc__, collect, illustrated, [whole_set, variant_results.table, theory_results.claims])
