"""Times `python -m pcngd report` on made-up sweeps: python -m benchmarks.report [--classes 100] [--runs 200 2000]."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import numpy as np

from CodeBlocks import LOSSES
from pcngd.measures.measurer import MOST, log_spaced
from pcngd.store.files import METRICS
from pcngd.store.migrations import ALGORITHMS
from tests.synthetic_runs import write_run

STEPS = 2000
REPLICAS = 5
MOST_SECONDS = 30
MOST_GROWTH = 12


def write_sweep(root: Path, runs: int, classes: int, problems: int, methods: int) -> int:
    """More runs mean a finer grid of learning rates. Returns the bytes of measurements that the report must read."""
    names = [f"kind {number}" for number in range(classes)]
    measured = sorted({0, STEPS} | log_spaced(MOST, STEPS))
    kinds = list(islice(product(LOSSES, ALGORITHMS["classes"]), methods))
    rates = np.geomspace(0.001, 1, math.ceil(runs / (problems * methods * REPLICAS))).tolist()
    grid = product(rates, range(1, REPLICAS + 1), range(problems), kinds)
    originals: list[Path] = []
    size = 0
    for index, (rate, replica, problem, (loss, rule)) in enumerate(islice(grid, runs)):
        # A few different files, linked many times: 2,000 runs of 100 classes would fill 30 GB.
        score = 0.6 + index % 11 / 40
        linked = index >= 11
        folder = write_run(
            root, replica, valid=score, test=score, names=names, measured=measured, metrics=b"" if linked else None,
            algorithm=rule, loss=loss, LR=rate, imbalance=10 + problem,
        )  # fmt: skip
        if linked:
            (folder / METRICS).unlink()
            os.link(originals[index % 11], folder / METRICS)
        else:
            originals.append(folder / METRICS)
        size += (folder / METRICS).stat().st_size
    return size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--problems", type=int, default=2)
    parser.add_argument("--methods", type=int, default=7)
    given = parser.parse_args()
    seconds = {}
    for runs in given.runs:
        with tempfile.TemporaryDirectory() as folder:
            size = write_sweep(Path(folder), runs, given.classes, given.problems, given.methods)
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "pcngd", "report", folder], check=True, capture_output=True)
            seconds[runs] = time.perf_counter() - start
            figures = len(list(Path(folder).glob("report/figures/*/*.pdf")))
        print(
            f"{runs} runs, {given.classes} classes, {given.problems} problems, {given.methods} methods: "
            f"{size / 1e6:,.0f} MB, {figures} figures, {seconds[runs]:.1f} s",
            flush=True,
        )
    missed = seconds.get(200, 0) >= MOST_SECONDS or seconds.get(2000, 0) > MOST_GROWTH * seconds.get(200, math.inf)
    if missed:
        print(f"Missed the target: under {MOST_SECONDS} s for 200 runs, at most {MOST_GROWTH} times that for 2,000.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
