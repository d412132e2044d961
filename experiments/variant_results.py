"""The tables of variants.sh: each variant on validation data, and the best one's test on fresh seeds."""

from pathlib import Path

import pandas as pd

from benchmarks.tables import markdown
from experiments.pages import SCORES, best_runs, gain, mean_and_error, store

EXPLORING_REPLICA = 1
RIVAL = "SGD+O"


def collect(results: Path) -> None:
    """At the last step, as in the match."""
    if not (results / "variants").exists():
        return
    runs = best_runs(results / "variants")
    first_rule = runs["method"].str.extract(r"after \d+ steps of (\S+)", expand=False)
    rule = runs["algorithm"] + first_rule.map(" after {}".format, na_action="ignore").fillna("")
    scores = {"rule": rule, "LR": runs["LR"], "replica": runs["replica"]}
    for split, prefix in (("valid", "last_valid"), ("test", "last")):
        scores[f"{split}_macro"] = runs[f"{prefix}_macro_recall"]
        scores[f"{split}_worst"] = runs[f"{prefix}_worst_recall"]
    store("variants", pd.DataFrame(scores))


def table() -> str:
    runs = pd.read_csv(SCORES / "variants.csv")
    explored = runs[runs["replica"] == EXPLORING_REPLICA].sort_values("valid_macro", ascending=False)
    fresh = runs[runs["replica"] != EXPLORING_REPLICA].set_index(["rule", "replica"])
    lines = []
    for run in explored.to_dict("records"):
        rule = run["rule"]
        confirmed = ["", "", ""]
        if rule in fresh.index:
            replicas = fresh.loc[rule]
            lead = "" if rule == RIVAL else gain(replicas["test_macro"], fresh["test_macro"][RIVAL])
            confirmed = [lead, mean_and_error(replicas["test_macro"]), mean_and_error(replicas["test_worst"])]
        on_validation = [f"{100 * run[score]:.1f}" for score in ("valid_macro", "valid_worst")]
        lines.append([rule, f"{run['LR']:g}", *on_validation, *confirmed])
    explored_columns = ["validation: macro recall", "worst class"]
    return markdown(["variant", "LR", *explored_columns, "fresh seeds: gain", "macro recall", "worst class"], lines)
