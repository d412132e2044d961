"""Prints the tables of the results pages from the studies' run folders, and redraws their figures."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.tables import markdown
from pcngd.report import Estimate, Problem, Setting, estimate, load, paired
from pcngd.report.figures import render
from pcngd.store.dynamics import setback

RIVAL = "SGD+O"
# The start of a study's folder, and the macro recall that its τ waits for: within reach of a short run.
THRESHOLDS = {"two-classes": 0.7, "match": 0.3, "superclasses": 0.18, "resnet32": 0.6, "skewed-clients": 0.85}


def shown(value: Estimate, scale: float = 100, digits: int = 1) -> str:
    return f"{scale * value.mean:.{digits}f} ± {scale * value.error:.{digits}f}"


def shown_interval(ends: tuple[float, float]) -> str:
    return f"{100 * ends[0]:+.1f} to {100 * ends[1]:+.1f}"


def standings(problem: Problem, timed: Problem | None) -> str:
    """Each method at its best learning rate. Losses are the rarest class's, on the training set."""
    rival = next((method.best for method in problem.methods if method.label == RIVAL), problem.methods[0].best)

    # The timed runs are shorter, so only their order tells which method they are.
    seconds = dict(zip((one.label for one in problem.methods), timed.methods, strict=True)) if timed else {}

    def cells(label: str, best: Setting) -> list[str]:
        loss = best.curves("train/loss")[:, :, problem.rarest]
        gain = paired(best.by_seed("macro_recall"), rival.by_seed("macro_recall"))
        tau = f"{best.median_tau:.0f}" if math.isfinite(best.median_tau) else "–"
        return [
            *(label, f"{best.tuned['LR']:g}", shown(best.estimate("macro_recall"))),
            "" if best is rival else shown_interval(gain.interval),
            shown(best.estimate("worst_recall")),
            shown(estimate(loss.max(1) - loss[:, 0]), 1, 2),
            f"{tau} ({best.reached_tau} of {len(best.runs)})",
            f"{seconds[label].best.estimate('seconds').mean:.1f}" if timed else shown(best.estimate("recall_drop")),
        ]

    header = ["rule", "LR", "macro recall", "gain", "worst recall", "loss rise", "τ (reached)"]
    header += ["seconds for 100 steps" if timed else "recall drop"]
    return markdown(header, (cells(method.label, method.best) for method in problem.methods))


def single_steps(problem: Problem) -> Iterator[str]:
    """What each measured single step did to each class's loss, against what the theory says."""
    for method in problem.methods:
        best = method.best
        single = np.flatnonzero(np.diff(best.steps) == 1)
        fell = np.diff(best.curves("train/loss"), axis=1)[:, single] < 0
        where = f"{method.label} at LR {best.tuned['LR']:g}"
        yield f"{where}: both losses fell in {fell.all(2).sum()} of {fell[:, :, 0].size} steps."
        if method.label == "GD":
            pulls = best.curves("grad/norm")[:, single] * problem.counts
            cosine = best.curves("grad/cosine[0]")[:, single, 1:]
            predicted = pulls + pulls[:, :, ::-1] * cosine > 0  # times the norm, which can be zero
            yield (
                f"{where}: the sign of 1 + C·cos α was right in {(predicted == fell).sum()} of {fell.size} cases, "
                f"of which it foretold a rise in {(~predicted).sum()}."
            )


def projections(problem: Problem) -> str:
    best = problem.method("PCNSGD").best
    by_class = [
        f"p_l {shown(estimate(p), 1, 2)} and test recall {shown(estimate(recall))}"
        for p, recall in zip(best.curves("grad/projection").mean(1).T, best.curves("test/recall")[:, -1].T, strict=True)
    ]
    return f"PCNSGD: majority {by_class[0]}; minority {by_class[-1]}."


def recovery(problem: Problem) -> str:
    """How long the minority stays worse on the training set than at step 0. `>` marks one that had not recovered."""
    best, lines = problem.methods[0].best, []
    for key in ("train/loss", "train/recall", "test/recall"):
        curves = best.curves(key)[:, :, problem.rarest].tolist()
        found = [setback(best.steps, curve, higher_is_better=key.endswith("recall")) for curve in curves]
        lines.append(f"{key}: " + ", ".join(f"{'' if one.recovered else '>'}{one.steps}" for one in found if one))
    return "\n".join(lines)


def on_clients(problem: Problem) -> str:
    def cells(label: str, best: Setting) -> list[str]:
        gain = paired(best.by_seed("macro_recall"), problem.methods[0].best.by_seed("macro_recall"))
        return [
            *(label, f"{best.tuned['LR']:g}", shown(best.estimate("macro_recall"))),
            "" if best is problem.methods[0].best else shown_interval(gain.interval),
            shown(best.estimate("worst_recall")),
            *(f"{best.curves(f'comm/bytes_{way}')[:, -1].mean() / 1e6:,.0f}" for way in ("up", "down")),
        ]

    header = ["rule", "LR", "macro recall", "gain", "worst recall", "MB up", "MB down"]
    return markdown(header, (cells(method.label, method.best) for method in problem.methods))


def findings(folder: Path, problem: Problem) -> Iterator[str]:
    if folder.name.endswith(("small-steps", "whole-set")):
        yield from single_steps(problem)
    elif folder.name.endswith("recovery"):
        yield recovery(problem)
    elif folder.name.startswith("two-classes"):
        yield projections(problem)
    if folder.name == "skewed-clients":
        yield on_clients(problem)
    elif not folder.name.endswith(("small-steps", "recovery")):
        timed = folder.with_name(f"{folder.name}-seconds")
        yield standings(problem, load(timed).problems[0] if timed.exists() else None)


def figure_of(study: str) -> str | None:
    if study.endswith("small-steps"):
        return None
    if study == "skewed-clients":
        return "communication_recall"
    return "loss" if study.endswith(("whole-set", "recovery")) else "overview"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("Results/small"))
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
    given = parser.parse_args()
    given.figures.mkdir(parents=True, exist_ok=True)
    for study, threshold in THRESHOLDS.items():
        for folder in sorted(given.results.glob(f"{study}*")):
            if not folder.name.endswith("-seconds"):
                (problem,) = load(folder, threshold).problems
                print(f"\n## {folder.name}\n", *findings(folder, problem), sep="\n")
                if name := figure_of(folder.name):
                    (given.figures / f"{folder.name}.png").write_bytes(render(problem, name)["png"])


if __name__ == "__main__":
    main()
