"""The table and the figure of match.sh."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, count_or_never, gain, mean_and_error, replace_scores
from pcngd.report.figures.looks import nth_look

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
    if rows := [match_curves(results / "match" / name) for name in MATCH if (results / "match" / name).exists()]:
        replace_scores("match", pd.concat(rows), "row")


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
