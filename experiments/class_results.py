"""Prints the tables of docs/results.md and draws its figures, from the scores in experiments/scores."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pcngd
from benchmarks.tables import markdown
from experiments import theory_results, variant_results
from experiments.pages import SCORES, best_runs, gain, mean_and_error, print_tables, replace_scores
from pcngd.report.figures.looks import nth_look

SET_UPS = ["horse-deer", "automobile-truck", "animals-vehicles", "ten-classes", "superclasses", "hundred-classes"]
WHOLE_SET = "automobile-truck-whole-set"
RECALLS = {
    "chosen_macro_recall": "macro recall",
    "chosen_worst_recall": "worst class",
    "chosen_shifted_macro_recall": "adjusted: macro recall",
    "chosen_shifted_worst_recall": "adjusted: worst class",
    "last_macro_recall": "last step",
}
RULE_COLUMNS = ["rule", "LR", "gain", *RECALLS.values(), "drop", "steps to goal"]
BATCH_RULES = ["SGD", "SGD+O", "PCNSGD", "PCNSGD+O"]
ON_VALIDATION = ["chosen_valid_macro_recall", "chosen_valid_worst_recall", "chosen_shifted_valid_macro_recall"]
MATCH = {  # from a row's folder to its name
    "cross-entropy": "cross-entropy",
    "oversampling": "oversampling (SGD+O)",
    "balanced-softmax": "balanced softmax",
    "ldam-drw": "LDAM-DRW",
    "mixup-drw": "mixup-DRW",
    "crt": "cRT, 400 steps more",
    "PCNSGD": "PCNSGD",
    "PCNSGD+O": "PCNSGD+O",
}
MATCH_RIVAL = "oversampling"  # the strongest baseline
WORST_RECALL_GOAL = 0.3


def collect(results: Path) -> None:
    """From the studies that have a folder there."""
    columns = ["algorithm", "LR", "shifted_LR", "replica", "chosen_step", "recall_drop", "tau"]
    columns += [*RECALLS, *ON_VALIDATION]
    for name in [*SET_UPS, WHOLE_SET]:
        if (results / name).exists():
            replace_scores(name, best_runs(results / name)[columns], "algorithm")
    if rows := [match_curves(results / "match" / name) for name in MATCH if (results / "match" / name).exists()]:
        replace_scores("match", pd.concat(rows), "row")
    variant_results.collect(results)
    theory_results.collect(results)


def match_curves(folder: Path) -> pd.DataFrame:
    """Of the winners' runs on all examples. These have no validation data, so `valid_macro` is their trials'."""
    keys = ["valid/macro_recall", "test/macro_recall", "test/recall"]
    keys += ["shifted/test_macro_recall", "shifted/test_recall"]
    rows = pcngd.load_results(folder, keys).rename(columns={"SampleIndex": "replica"})
    rows = rows.set_index(["replica", "step"])
    final = rows[rows["valid_from"] == "none"]
    plain = final[final["best"]]
    shifted = final[final["best_shifted"]]
    trials = rows[(rows["state"] == "trial") & rows["LR"].isin(plain["LR"])]
    columns = {
        "row": folder.name,
        "LR": plain["LR"],
        "shifted_LR": shifted["LR"],
        "valid_macro": trials["valid/macro_recall"].groupby(["replica", "step"]).mean().reindex(plain.index),
        "macro": plain["test/macro_recall"],
        "worst": plain["test/recall"].map(min),
        "shifted_macro": shifted["shifted/test_macro_recall"],
        "shifted_worst": shifted["shifted/test_recall"].map(min),
    }
    return pd.DataFrame(columns).reset_index()


def count_or_never(steps: float) -> str:
    return f"{steps:,.0f}" if math.isfinite(steps) else "never"


def rule_lines(name: str, rival: str) -> list[list[str]]:
    runs = pd.read_csv(SCORES / f"{name}.csv")
    macro = runs.pivot_table("chosen_macro_recall", "replica", "algorithm")
    lines = []
    for rule, rows in runs.groupby("algorithm", sort=False):
        lead = "" if rule == rival else gain(macro[rule], macro[rival])
        scores = [mean_and_error(rows[column]) for column in [*RECALLS, "recall_drop"]]
        tau = count_or_never(rows["tau"].fillna(math.inf).median())
        lines.append([str(rule), f"{rows['LR'].iloc[0]:g}", lead, *scores, tau])
    return lines


def set_ups(figure: Figure) -> str:
    lines = []
    for place, name in enumerate(SET_UPS):
        first, *others = rule_lines(name, rival="SGD+O")
        lines += [[name, *first], *(["", *line] for line in others)]
        axes = figure.add_subplot(math.ceil(len(SET_UPS) / 3), 3, place + 1)
        runs = pd.read_csv(SCORES / f"{name}.csv").set_index("algorithm").loc[BATCH_RULES]
        axes.plot(100 * runs["chosen_macro_recall"], runs.index, "o", label="as trained")
        axes.plot(100 * runs["chosen_shifted_macro_recall"], runs.index, "x", label="after logit adjustment")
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
    panels = figure.subplots(1, 2)
    lines = []
    for place, (name, title) in enumerate(MATCH.items()):
        rows = curves[curves["row"] == name]
        final = last.loc[name]
        lead = "" if name == MATCH_RIVAL else gain(final["macro"], last["macro"][MATCH_RIVAL])
        line = [title, f"{rows['LR'].iloc[0]:g}", lead]
        for macro, worst in (("macro", "worst"), ("shifted_macro", "shifted_worst")):
            reached = rows["step"].where(rows[worst] >= WORST_RECALL_GOAL, math.inf).groupby(rows["replica"]).min()
            line += [mean_and_error(final[macro]), mean_and_error(final[worst]), count_or_never(reached.median())]
        lines.append(line)
        for axes, key in zip(panels, ("macro", "worst"), strict=True):
            axes.plot(100 * rows.groupby("step")[key].mean(), label=title, **nth_look(place))
    panels[0].set(xlabel="step", ylabel="test macro recall, %")
    panels[1].set(xlabel="step", ylabel="test recall of the worst class, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    scores = ["macro recall", "worst class", "steps"]
    return markdown(["row", "LR", "gain", *scores, *(f"adjusted: {score}" for score in scores)], lines)


if __name__ == "__main__":
    illustrated = [(set_ups, "set-ups", (6.75, 3.8)), (match, "match", (6.75, 3.3))]
    print_tables(__doc__, collect, illustrated, [whole_set, variant_results.table, theory_results.claims])
