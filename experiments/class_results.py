"""Prints the tables of docs/results.md and draws its figures, from the scores in experiments/scores."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from experiments import match_results, photo_results, rule_results, theory_results
from experiments.pages import print_tables


def collect(results: Path) -> None:
    """From the studies that have a folder there."""
    for study in (rule_results, photo_results, theory_results, match_results):
        study.collect(results)


if __name__ == "__main__":
    illustrated = [(rule_results.set_ups, "set-ups", (6.75, 5.4)), (match_results.match, "match", (6.75, 3.3))]
    tables: list[Callable[[], str]] = [
        rule_results.best_against_best,
        rule_results.early_steps,
        rule_results.sensitivity,
        partial(rule_results.scores_table, ["whole-set"], rival="GD"),
        partial(rule_results.scores_table, ["whole-set-rescaled"]),
        partial(rule_results.scores_table, rule_results.OWN_DATA),
        photo_results.table,
        theory_results.claims,
    ]
    print_tables(__doc__, collect, illustrated, tables)
