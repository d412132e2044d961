"""Prints the tables of docs/results-domains.md and redraws its figures, after `irm_recipe` and `domains` have run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.tables import markdown
from experiments import irm_recipe
from experiments.domains import HARSH, REPLICAS, STRONG, TRIALS, DomainStudy, Side, Training
from experiments.results import shown
from pcngd.report import estimate
from pcngd.report.figures.looks import COLOURS, MARKERS
from pcngd.store.measures import Row

FIGURES = Path(__file__).resolve().parent.parent / "docs" / "figures"
TEST = "test/domain_accuracy"


@dataclass(frozen=True)
class Result:
    train: Side
    test: Side
    shift: dict[str, Any]
    accuracies: dict[str, np.ndarray]  # by rule: (replica, test domain)


def results_of(study: DomainStudy, trainings: Sequence[Training]) -> list[Result]:
    results = []
    for training in trainings:
        tested = {rule: np.array([row[TEST] for row in study.tuned(training, rule)]) for rule in TRIALS}
        for side in training.test_sides():
            places = [training.tested.index(name) for name in side]
            own = {rule: values[:, places] for rule, values in tested.items()}
            results.append(Result(training.train, side, study.shift(training, training.train, side), own))
    return results


def named(side: Side) -> str:
    return ", ".join(name.removesuffix("_painting") for name in side)


def by_split(results: Sequence[Result]) -> str:
    def cell(values: np.ndarray) -> str:
        worst = f" ({100 * values.min(1).mean():.1f})" if values.shape[1] > 1 else ""
        return shown(estimate(values.mean(1))) + worst

    rows = [
        [
            *(named(one.train), named(one.test), f"{one.shift['diversity']:.2f}", f"{one.shift['correlation']:.2f}"),
            *map(cell, one.accuracies.values()),
        ]
        for one in results
    ]
    return markdown(["train", "test", "div.", "corr.", *TRIALS], rows)


def gains(bands: dict[str, list[Result]]) -> str:
    """Each rule minus ERM on paired seeds. The error is over replicas, after averaging the band's splits."""

    def means(results: list[Result], rule: str) -> np.ndarray:
        return np.array([one.accuracies[rule].mean(1) for one in results]).mean(0)

    rows = []
    for name, results in bands.items():
        erm, others = means(results, "ERM"), [rule for rule in TRIALS if rule != "ERM"]
        differences = [estimate(means(results, rule) - erm) for rule in others]
        cells = [f"{100 * d.mean:+.1f} ± {100 * d.error:.1f}" for d in differences]
        rows.append([name, str(len(results)), f"{100 * erm.mean():.1f}", *cells])
    return markdown(["splits", "count", *TRIALS], rows)


def bands_of(results: list[Result], kind: str, edges: Sequence[float]) -> dict[str, list[Result]]:
    bands: dict[str, list[Result]] = {}
    for one in sorted(results, key=lambda one: (len(one.train), one.shift[kind])):
        place = int(np.searchsorted(edges, one.shift[kind]))
        low, high = [0, *edges, 1][place : place + 2]
        bands.setdefault(f"{len(one.train)} against {len(one.test)}, {kind} {low:g}–{high:g}", []).append(one)
    return bands


def choices(study: DomainStudy, trainings: Sequence[Training]) -> str:
    """What validation chose for IRM, and what the oracle would have, on the tuning replica."""
    rows = []
    for training in trainings:
        tried = list(study.trials(training, "IRM"))
        chosen = study.chosen(training, "IRM")
        picks = [next(one for one in tried if one[0] == chosen), max(tried, key=lambda one: one[1][TEST][-1])]
        rows.append(
            [named(training.train), *(f"{100 * row[TEST][-1]:.1f} (λ = {p['irm_weight']})" for p, row in picks)]
        )
    return markdown(["train", "chosen by validation", "chosen on the test domain (oracle)"], rows)


def recipe(study: DomainStudy) -> str:
    figure, rows = Figure((6, 3.4), layout="constrained"), []
    axes = figure.subplots()
    for arm in irm_recipe.arms(study.small):
        rule = arm.params["algorithm"]
        runs = [study.measurements(study.params(arm, SampleIndex=replica)) for replica in REPLICAS]
        for split, dashes in (("train", "--"), ("test", "-")):
            curve = 100 * np.mean([[row[f"{split}/accuracy"] for row in run] for run in runs], axis=0)
            colour = COLOURS[list(TRIALS).index(rule)]
            axes.plot([row["step"] for row in runs[0]], curve, dashes, color=colour, label=f"{rule}, {split}")
        finals = {split: [run[-1][f"{split}/accuracy"] for run in runs] for split in ("train", "valid", "test")}
        each = ", ".join(f"{100 * value:.1f}" for value in finals["test"])
        rows.append([rule, *(shown(estimate(values)) for values in finals.values()), each])
    axes.set(xlabel="step", ylabel="accuracy (%)", ylim=(0, 100), title="The IRM recipe (tuned on the test domain)")
    axes.legend(frameon=False, ncols=4, fontsize="small", loc="upper center", columnspacing=1)
    figure.savefig(FIGURES / "domains-irm-recipe.png", dpi=110)
    return markdown(["rule", "train", "valid", "test (0.9)", "each replica"], rows)


def spread(study: DomainStudy) -> str:
    rows = []
    for training in study.spreads():
        train = training.train
        within = f"{study.shift(training, train[:1], train[1:])['correlation']:.2f}" if len(train) == 2 else "–"
        between = f"{study.shift(training, train, training.tested)['correlation']:.2f}"
        tested = (estimate(row[TEST][0] for row in study.strong(training, rule)) for rule in STRONG)
        rows.append([named(train), between, within, *map(shown, tested)])
    return markdown(["train", "shift to 0.9", "shift within training", *STRONG], rows)


def harsh(study: DomainStudy) -> str:
    def summary(rows: list[Row], key: str) -> str:
        values = [100 * fmean(row[key]) for row in rows]
        return f"{fmean(values):.1f} ({min(values):.1f}–{max(values):.1f})"

    rows = []
    for rule in HARSH:
        options = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in rule.items() if key != "algorithm")
        scores = (summary(study.harsh(rule), key) for key in ("valid/domain_accuracy", TEST))
        rows.append([rule["algorithm"], options and f"`{options}`", *scores])
    return markdown(["rule", "settings", "valid", "test"], rows)


def draw(results: list[Result], kind: str, title: str, path: Path) -> None:
    """The rules lie close together, so the second row shows their distance from ERM."""
    figure = Figure((11, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey="row")
    views: list[tuple[str, int, Callable[..., Any]]] = [
        ("one against one", 1, np.mean),
        ("two against two: mean", 2, np.mean),
        ("two against two: worst domain", 2, np.min),
    ]
    for column, (name, size, reduce) in enumerate(views):
        own = [one for one in results if len(one.train) == size]
        shifts = [one.shift[kind] for one in own]
        scores = {rule: np.array([100 * reduce(one.accuracies[rule], axis=1) for one in own]) for rule in TRIALS}
        for rule, values in scores.items():
            _points(panels[0, column], shifts, values, rule)
            if rule != "ERM":
                _points(panels[1, column], shifts, values - scores["ERM"], rule)
        panels[0, column].set_title(name)
        panels[1, column].axhline(0, color=COLOURS[0], linewidth=0.8)
        panels[1, column].set_xlabel(f"{kind} shift")
    panels[0, 0].set_ylabel("test accuracy (%)")
    panels[1, 0].set_ylabel("minus ERM (points)")
    figure.suptitle(f"{title}: chosen on the training domains; mean and standard error of {len(REPLICAS)} replicas")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def _points(axes: Axes, shifts: list[float], values: np.ndarray, rule: str) -> None:
    place, errors = list(TRIALS).index(rule), [estimate(row).error for row in values]
    look: dict[str, Any] = {"color": COLOURS[place], "fillstyle": "none", "elinewidth": 0.8}
    axes.errorbar(shifts, values.mean(1), errors, fmt=MARKERS[place], label=rule, **look)


def main() -> None:
    study = DomainStudy()
    coloured, pacs = results_of(study, study.coloured()), results_of(study, study.pacs(1) + study.pacs(2))
    draw(coloured, "correlation", "Colored MNIST", FIGURES / "domains-colored-mnist.png")
    draw(pacs, "diversity", "PACS, frozen features", FIGURES / "domains-pacs.png")
    tables = {
        "The IRM recipe": recipe(study),
        "Colored MNIST": gains(bands_of(coloured, "correlation", (0.1, 0.5))),
        "PACS": gains(bands_of(pacs, "diversity", (0.9,))),
        "IRM's choices": choices(study, study.coloured()),
        "The spread": spread(study),
        "Harsh settings": harsh(study),
        "Colored MNIST, by split": by_split(coloured),
        "PACS, by split": by_split(pacs),
    }
    for title, table in tables.items():
        print(f"\n## {title}\n\n{table}")


if __name__ == "__main__":
    main()
