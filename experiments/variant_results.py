"""The tables of variants.sh: each variant on validation data, and the best one's test on fresh seeds."""

from pathlib import Path
from statistics import mean

import pandas as pd

import pcngd
from benchmarks.tables import markdown
from experiments.pages import SCORES, gain, mean_and_error, store

EXPLORING_REPLICA = 1
RIVAL = "SGD+O"


def collect(results: Path) -> None:
    """At the last step, as in the match."""
    if not (results / "variants").exists():
        return
    last = pcngd.load_results(results / "variants").query("best").groupby("folder").tail(1)
    rule = last["algorithm"].mask(last["first_rule"].notna(), last["algorithm"] + " after " + last["first_rule"])
    scores = pd.DataFrame({"rule": rule, "LR": last["LR"], "replica": last["SampleIndex"]})
    for split in ("valid", "test"):
        recalls = last[f"{split}/recall"]
        scores[f"{split}_macro"], scores[f"{split}_worst"] = recalls.map(mean), recalls.map(min)
    store("variants", scores)


def table() -> str:
    runs = pd.read_csv(SCORES / "variants.csv")
    explored = runs[runs["replica"] == EXPLORING_REPLICA].sort_values("valid_macro", ascending=False)
    fresh = runs[runs["replica"] != EXPLORING_REPLICA].set_index(["rule", "replica"])
    lines = []
    for run in explored.to_dict("records"):
        rule, confirmed = run["rule"], ["", "", ""]
        if rule in fresh.index:
            own = fresh.loc[rule]
            lead = "" if rule == RIVAL else gain(own["test_macro"], fresh["test_macro"][RIVAL])
            confirmed = [lead, mean_and_error(own["test_macro"]), mean_and_error(own["test_worst"])]
        on_validation = [f"{100 * run[score]:.1f}" for score in ("valid_macro", "valid_worst")]
        lines.append([rule, f"{run['LR']:g}", *on_validation, *confirmed])
    explored_columns = ["validation: macro recall", "worst class"]
    return markdown(["variant", "LR", *explored_columns, "fresh seeds: gain", "macro recall", "worst class"], lines)
