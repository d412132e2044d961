"""Prints the tables of docs/results-clients.md and draws its figures, from the scores in experiments/scores."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, all_runs, best_runs, gain, mean_and_error, print_tables, replace_scores

EPSILON = 0.005  # how near to its optimum the objective on w8a must come
RUN = ["LR", "replica", "state"]
SKEWED = ["method", "prox_mu", "best", *RUN, "shifted_LR", "chosen_rounds", "last_bytes_up", "last_bytes_down"]
SKEWED += ["chosen_valid_macro_recall", "chosen_macro_recall", "chosen_worst_recall"]
SKEWED += ["chosen_shifted_valid_macro_recall", "chosen_shifted_macro_recall", "chosen_shifted_worst_recall"]
FEDAVG = ["method", "partition", "BS", *RUN, "tau_rounds", "tau_bytes", "last_rounds", "last_bytes_up"]
FEDAVG += ["last_valid_accuracy", "last_accuracy"]


def collect(results: Path) -> None:
    """From the studies that have a folder there."""
    if (results / "skewed_clients").exists():
        replace_scores("skewed_clients", best_runs(results / "skewed_clients").reindex(columns=SKEWED), "method")
    if (results / "fedavg").exists():
        all_runs(results / "fedavg")[FEDAVG].to_csv(SCORES / "fedavg.csv", index=False)
    if (results / "local_sgd").exists():  # the report has no column for a study's own measure
        rows = pcngd.load_results(results / "local_sgd", ["objective/gap"]).rename(columns={"SampleIndex": "replica"})
        rows["steps_to_goal"] = rows["step"].where(rows["objective/gap"] <= EPSILON)
        runs = rows.groupby(["clients", "local_steps", *RUN])
        runs.agg(steps_to_goal=("steps_to_goal", "min"), budget=("step", "max")).to_csv(SCORES / "local_sgd.csv")


def skewed_clients(figure: Figure) -> str:
    runs = pd.read_csv(SCORES / "skewed_clients.csv").query("best == 1")
    runs["method"] = runs["method"].str.replace(", (local steps|participation) [0-9.]+", "", regex=True)
    runs["method"] = runs["method"].str.replace("-softmax", " softmax")
    plain = runs.query("method == 'FedAvg'").set_index("replica")["chosen_macro_recall"]
    panels = figure.subplots(1, 2, sharey=True)
    lines = []
    for method, replicas in runs.groupby("method", sort=False):
        first = replicas.iloc[0]
        recalls = [replicas[f"chosen_{key}_recall"] for key in ("macro", "worst", "shifted_macro", "shifted_worst")]
        macro, *others = map(mean_and_error, recalls)
        rate = f"{first['LR']:g}" + ("" if math.isnan(first["prox_mu"]) else f", μ {first['prox_mu']:g}")
        lead = "" if method == "FedAvg" else gain(replicas.set_index("replica")["chosen_macro_recall"], plain)
        lines.append([str(method), rate, macro, lead, *others, f"{replicas['last_bytes_up'].mean() / 1e6:,.0f}"])
        for axes, values in zip(panels, recalls, strict=False):
            axes.plot(100 * values, [method] * len(values), "o", color="C0", alpha=0.7)
    panels[0].invert_yaxis()
    panels[0].set_xlabel("test macro recall, %")
    panels[1].set_xlabel("test recall of the worst class, %")
    adjusted = ["adjusted: macro recall", "adjusted: worst class"]
    return markdown(["rule", "LR", "macro recall", "gain", "worst class", *adjusted, "MB up"], lines)


def fedavg() -> str:
    runs = pd.read_csv(SCORES / "fedavg.csv")
    lines = []
    runs["method"] = runs["method"].str.replace("FedAvg|, participation [0-9.]+", "", regex=True).str.strip(", ")
    runs["up"] = runs["tau_rounds"] * runs["last_bytes_up"] / runs["last_rounds"]  # every round's upload is the same
    runs["down"] = runs["tau_bytes"] - runs["up"]
    for setting, replicas in runs.groupby(["method", "partition", "BS", "LR"]):
        rounds = ", ".join(f"{count:.0f}" for count in replicas["tau_rounds"])
        traffic = (f"{replicas[way].fillna(math.inf).median() / 1e6:,.0f}" for way in ("up", "down"))
        lines.append([*map(str, setting), rounds.replace("nan", f"over {replicas['last_rounds'].max():.0f}"), *traffic])
    return markdown(["compression", "partition", "BS", "LR", "rounds, by replica", "MB up", "MB down"], lines)


def local_sgd(figure: Figure) -> str:
    cells = pd.read_csv(SCORES / "local_sgd.csv").fillna(math.inf).groupby(["clients", "local_steps"])
    steps = cells["steps_to_goal"].median().unstack()
    rates = cells["LR"].median().unstack()
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="clients K", ylabel="speed-up in steps")
    axes.plot(steps.index, steps.index, ":", color="grey", label="linear")
    alone = steps.loc[1].min()
    for gap in steps:
        axes.plot(steps.index, alone / steps[gap].fillna(alone), "o-", label=f"H = {gap}")
    axes.set_xticks(steps.index, map(str, steps.index))
    axes.set_yticks(steps.index, map(str, steps.index))
    axes.minorticks_off()
    axes.legend()
    shown = (steps.map("{:,.0f}".format) + (2 * rates).map(" ({:g})".format)).where(steps.notna(), "")
    return markdown(["K", *(f"H = {gap}" for gap in steps)], ([str(k), *row] for k, row in shown.iterrows()))


if __name__ == "__main__":
    figures = [(skewed_clients, "skewed-clients", (6.75, 2.8)), (local_sgd, "clients-w8a", (5, 3.3))]
    print_tables(__doc__, collect, figures, [fedavg])
