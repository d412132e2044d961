"""What the scripts behind the results pages share."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pcngd.report import load
from pcngd.report.figures.canvas import house_style
from pcngd.report.statistics import estimate, paired
from pcngd.report.tables import runs_table

SCORES = Path(__file__).parent / "scores"
NEAR_BEST = ["near_best_lr_low", "near_best_lr_high"]
# Draws on a figure and returns its table; the file's name; its size in inches.
Illustrated = tuple[Callable[[Figure], str], str, tuple[float, float]]


def all_runs(folder: Path) -> pd.DataFrame:
    """The report's runs.csv: a row for each run that counts."""
    return runs_table(load(folder))


def best_runs(folder: Path, threshold: float | None = None) -> pd.DataFrame:
    """The replicas of each method's best setting. The scores after logit adjustment are those of `shifted_LR`."""
    results = load(folder, threshold)
    runs = runs_table(results)
    adjusted = list(runs.filter(regex="^(chosen|last)_shifted_"))
    shifted = runs.loc[runs["best_shifted"] == 1, ["problem", "method", "replica", "LR", *adjusted]]
    plain = runs[runs["best"] == 1].drop(columns=adjusted)
    best = plain.merge(shifted.rename(columns={"LR": "shifted_LR"}), how="left", on=["problem", "method", "replica"])
    ranges = [
        (problem.name, method.name, *method.rates_near_best)
        for problem in results.problems
        for method in problem.methods
    ]
    return best.merge(pd.DataFrame(ranges, columns=["problem", "method", *NEAR_BEST]), on=["problem", "method"])


def count_or_never(steps: float) -> str:
    return f"{steps:,.0f}" if math.isfinite(steps) else "never"


def mean_and_error(shares: Iterable[float]) -> str:
    found = estimate(shares)
    return f"{100 * found.mean:.1f} ± {100 * found.error:.1f}"


def gain(ours: pd.Series, rival: pd.Series) -> str:
    """The 95% interval of the difference, between scores that are indexed by replica."""
    low, high = paired(ours.to_dict(), rival.to_dict()).interval
    return f"{100 * low:+.1f} to {100 * high:+.1f}".replace("-", "−")


def store(name: str, scores: pd.DataFrame) -> None:
    scores.to_csv(SCORES / f"{name}.csv", index=False, float_format="%.5g")


def replace_scores(name: str, scores: pd.DataFrame, part: str) -> None:
    """A study can be run in parts, so the stored scores of its other parts stay, and all keep their places."""
    path = SCORES / f"{name}.csv"
    tables = [pd.read_csv(path), scores] if path.exists() else [scores]
    newest = {value: rows for table in tables for value, rows in table.groupby(part, sort=False, dropna=False)}
    store(name, pd.concat(newest.values()))


def print_tables(
    about: str | None,
    collect: Callable[[Path], None],
    illustrated: Iterable[Illustrated],
    plain: Iterable[Callable[[], str]],
) -> None:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("results", type=Path, nargs="?", help="first take the scores from the studies in this folder")
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"), help="default: docs/figures")
    given = parser.parse_args()
    if given.results:
        collect(given.results)
    given.figures.mkdir(parents=True, exist_ok=True)
    with house_style():
        for draw, name, size in illustrated:
            figure = Figure(size, layout="constrained")
            print(draw(figure), end="\n\n")
            figure.savefig(given.figures / f"{name}.png")
    for table in plain:
        print(table(), end="\n\n")
