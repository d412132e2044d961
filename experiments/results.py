"""Prints the tables of docs/results.md from the studies' run folders, and redraws its figures."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.tables import markdown
from pcngd.report import Estimate, Problem, Setting, estimate, load, paired
from pcngd.report.figures import render

RIVAL = "SGD+O"


def shown(value: Estimate, scale: float = 100, digits: int = 1) -> str:
    return f"{scale * value.mean:.{digits}f} ± {scale * value.error:.{digits}f}"


def standings(problem: Problem) -> str:
    """Each method at its best learning rate. Losses are the rarest class's, on the training set."""
    rival = next((method.best for method in problem.methods if method.label == RIVAL), problem.methods[0].best)

    def cells(label: str, best: Setting) -> list[str]:
        loss = best.curves("train/loss")[:, :, problem.rarest]
        gain = paired(best.by_seed("macro_recall"), rival.by_seed("macro_recall"))
        tau = f"{best.median_tau:.0f}" if math.isfinite(best.median_tau) else "–"
        return [
            *(label, f"{best.tuned['LR']:g}", shown(best.estimate("macro_recall"))),
            "" if best is rival else "{:+.1f} to {:+.1f}".format(*(100 * end for end in gain.interval)),
            *(shown(best.estimate(result)) for result in ("worst_recall", "recall_drop")),
            shown(estimate(loss.max(1) - loss[:, 0]), 1, 2),
            f"{tau} ({best.reached_tau} of {len(best.runs)})",
        ]

    header = ["rule", "LR", "macro recall", "gain", "worst recall", "recall drop", "loss rise", "τ (reached)"]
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
            predicted = 1 + pulls[:, :, ::-1] / pulls * cosine > 0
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("Results/small"))
    parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
    given = parser.parse_args()
    for folder in sorted(path for path in given.results.iterdir() if path.is_dir()):
        (problem,) = load(folder).problems
        print(f"\n## {folder.name}\n")
        if folder.name.endswith(("small-steps", "whole-set")):
            print(*single_steps(problem), sep="\n")
        elif folder.name.startswith("two-classes"):
            print(projections(problem))
        if not folder.name.endswith("small-steps"):
            print(f"\n{standings(problem)}")
            name = "loss" if folder.name.endswith("whole-set") else "overview"
            given.figures.mkdir(parents=True, exist_ok=True)
            (given.figures / f"{folder.name}.png").write_bytes(render(problem, name)["png"])


if __name__ == "__main__":
    main()
