"""LR=auto against a full grid: what it finds, and for what share of the grid's steps.

python -m benchmarks.search DataFolder [--set-up horse-deer] [--results Results/search]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import stdev
from typing import Any

from benchmarks.measuring import ROOT
from benchmarks.tables import markdown
from pcngd.cli.search import search
from pcngd.cli.tuning import measurements_until
from pcngd.store import files
from pcngd.store.measures import SELECTED_BY, Row
from pcngd.store.plan import Plan

GRID = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)


def score(folder: Path) -> float:
    rows = measurements_until(folder, 1)
    return 0 if rows is None else max(row[SELECTED_BY] for row in rows)


def compared(root: Path, key: str, found: dict[str, Any]) -> list[str]:
    def folder(rate: float, replica: int = found["replica"]) -> Path:
        return root / key.replace("_LRauto_", f"_LR{rate:g}_") / f"Sample{replica}"

    spent: dict[float, int] = {}

    def replayed(rate: float, share: float) -> list[Row] | None:
        """The grid has since run the search's trials to their ends."""
        rows = measurements_until(folder(rate), share)
        spent[rate] = max(spent.get(rate, 0), rows[-1]["step"] if rows else files.read_status(folder(rate))["step"])
        return rows

    winner, best = search(replayed).rate, max(GRID, key=lambda rate: score(folder(rate)))
    assert winner is not None and winner == found["winner"]
    replicas = [score(run) for run in folder(winner).parent.glob("Sample*")]
    error, gap = stdev(replicas) / len(replicas) ** 0.5, score(folder(best)) - score(folder(winner))
    share = sum(spent.values()) / sum(files.read_status(folder(rate))["step"] for rate in GRID)
    rule = files.read_config(folder(winner))["algorithm"]
    return [rule, f"{winner:g}", f"{best:g}", f"{100 * gap:.1f}", f"{100 * error:.1f}", f"{share:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", help="where CIFAR-10 is, or gets downloaded to")
    parser.add_argument("--set-up", default="horse-deer", help="a name in experiments/set-ups")
    parser.add_argument("--results", type=Path, default=Path("Results/search"))
    given = parser.parse_args()
    study = [str(ROOT / f"experiments/set-ups/{given.set_up}.sh"), given.DataFolder]
    common = {**os.environ, "FolderName": str(given.results), "PYTHON": sys.executable}
    for variables in ({"LR": "auto"}, {"LR": " ".join(map(str, GRID)), "Replicas": "1 1"}):
        if subprocess.run(study, env=common | variables, stdout=sys.stderr, check=False).returncode > 1:
            sys.exit("the sweep did not run; its message is above.")
    rows = (compared(given.results, *search) for search in Plan(given.results).searches.items())
    print(markdown(["rule", "found", "the grid's best", "points lost", "standard error", "steps ÷ the grid's"], rows))


if __name__ == "__main__":
    main()
