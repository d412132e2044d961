"""Counts how often the theory's statements come true in the runs of theory.sh."""

from pathlib import Path

import pandas as pd

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, mean_and_error, store

RUN = ["imbalance", "algorithm", "SampleIndex"]
CLASSES = ["majority", "minority"]


def collect(results: Path) -> None:
    studies = {"small-steps": small_steps, "projections": projections, "recovery": recovery}
    for name, scores in studies.items():
        if (folder := results / f"theory-{name}").exists():
            store(folder.name, scores(pcngd.load_results(folder).query("state == 'finished'")))


def small_steps(rows: pd.DataFrame) -> pd.DataFrame:
    """For each class and step: 1 + C·cos α before it, and what it then did to the class's training loss."""
    found = []
    for place, name in enumerate(CLASSES):
        norms = rows["grad/norm"].str[place] * rows["class_counts"].str[place]
        others = rows["grad/norm"].str[1 - place] * rows["class_counts"].str[1 - place]
        steps = rows[[*RUN, "step"]].assign(**{"class": name}, loss=rows["train/loss"].str[place])
        steps["criterion"] = 1 + others / norms * rows["grad/cosine"].str[0].str[1]
        steps["change"] = steps.groupby(RUN)["loss"].shift(-1) - steps["loss"]
        found.append(steps.dropna())
    return pd.concat(found)


def projections(rows: pd.DataFrame) -> pd.DataFrame:
    by_class = {name: rows["grad/projection"].str[place] for place, name in enumerate(CLASSES)}
    return rows[[*RUN, "step"]].assign(**by_class)


def recovery(rows: pd.DataFrame) -> pd.DataFrame:
    last = rows.groupby(RUN).tail(1)
    return last[[*RUN, "train/minority_loss_rise", "train/minority_loss_rise_steps"]]


def count(came_true: pd.Series) -> str:
    return f"{came_true.sum()} of {len(came_true)}"


def claims() -> str:
    steps, cosines, setbacks = (
        pd.read_csv(SCORES / f"theory-{name}.csv") for name in ("small-steps", "projections", "recovery")
    )
    steps["fell"] = steps["change"] < 0
    columns = {}
    for ratio, at_ratio in steps.groupby("imbalance"):
        both_fell = at_ratio.groupby(["algorithm", "SampleIndex", "step"])["fell"].all()
        plain = at_ratio[at_ratio["algorithm"] == "GD"]
        projected = cosines[cosines["imbalance"] == ratio].groupby("SampleIndex")[CLASSES].mean()
        lengths = setbacks.loc[setbacks["imbalance"] == ratio, "train/minority_loss_rise_steps"]
        columns[f"{ratio:g}:1"] = {
            "small steps that lower both losses: GD": count(both_fell["GD"]),
            "small steps that lower both losses: PCNGD": count(both_fell["PCNGD"]),
            "GD's changes of loss whose sign 1 + C·cos α predicts": count((plain["criterion"] > 0) == plain["fell"]),
            "PCNSGD's p_l, in percent: majority": mean_and_error(projected["majority"]),
            "PCNSGD's p_l, in percent: minority": mean_and_error(projected["minority"]),
            "steps for which SGD raises the minority's loss": "; ".join(f"{length:,.0f}" for length in sorted(lengths)),
        }
    table = pd.DataFrame(columns).reset_index(names="measure")
    return markdown(list(table.columns), table.to_numpy().tolist())
