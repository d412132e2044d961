"""Prints the tables of docs/results.md and draws its figure, from the scores in experiments/scores."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.tables import markdown
from experiments.pages import SCORES, mean_and_error, print_tables
from pcngd.report.statistics import paired

SET_UPS = ["horse-deer", "automobile-truck", "animals-vehicles", "ten-classes", "superclasses", "hundred-classes"]
RECALLS = {
    "chosen_macro_recall": "macro recall",
    "chosen_worst_recall": "worst class",
    "chosen_shifted_macro_recall": "shifted logits",
    "last_macro_recall": "last step",
}
RIVAL = "SGD+O"


def collect(results: Path) -> None:
    """From the set-ups that have a report there."""
    for name in SET_UPS:
        if (path := results / name / "report" / "runs.csv").exists():
            runs = pd.read_csv(path).query("best == 1")
            kept = runs[["algorithm", "LR", "replica", "chosen_step", *RECALLS, "recall_drop", "tau"]]
            kept.to_csv(SCORES / f"{name}.csv", index=False, float_format="%.5g")


def set_ups(figure: Figure) -> str:
    names, lines = [name for name in SET_UPS if (SCORES / f"{name}.csv").exists()], []
    for name, axes in zip(names, figure.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True):
        runs = pd.read_csv(SCORES / f"{name}.csv")
        macro = runs.pivot_table("chosen_macro_recall", "replica", "algorithm")
        for rule, own in runs.groupby("algorithm", sort=False):
            low, high = paired(macro[rule].to_dict(), macro[RIVAL].to_dict()).interval
            gain = "" if rule == RIVAL else f"{100 * low:+.1f} to {100 * high:+.1f}"
            scores = [mean_and_error(own[column]) for column in [*RECALLS, "recall_drop"]]
            tau = own["tau"].fillna(float("inf")).median()
            lines.append([name, str(rule), f"{own['LR'].iloc[0]:g}", gain, *scores, f"{tau:,.0f}"])
        axes.plot(100 * runs["chosen_macro_recall"], runs["algorithm"], "o", label="as trained")
        axes.plot(100 * runs["chosen_shifted_macro_recall"], runs["algorithm"], "x", label="shifted logits")
        axes.set(title=name, xlabel="test macro recall, %")
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return markdown(["set-up", "rule", "LR", "gain", *RECALLS.values(), "drop", "τ"], lines)


if __name__ == "__main__":
    print_tables(__doc__, collect, [(set_ups, "set-ups", (6.75, 2.4))], [])
