"""Times a whole training step, ours against every rival's, and writes the table for docs/speed.md.

python -m benchmarks.step [--networks CNN,VGG16] [--device cuda] [--precision bf16] [--compile]
"""

import argparse
import json
import warnings
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import AUTHORS, LOOP, OURS, PEERS, PLAIN, Row, Step, our_step, rival_step
from benchmarks.measuring import PeakMemory, hardware, seconds
from benchmarks.tables import markdown

SIZES = {"MultiPerceptron": 400, "CNN": 400, "ResNet18": 400, "VGG16": 200}
# A proportional batch of 200 holds all of 100 classes only up to a mild imbalance.
GRID = [
    Row(network, classes, batches, size, imbalance=3 if size < 400 else 10)
    for network, size in SIZES.items()
    for batches in ("proportional", "oversampled")
    for classes in (2, 10, 100)
] + [Row("ResNet18", 1000, "oversampled", 1000)]
MOST_ROUNDS = 40
TIMED_ONCE = 5  # seconds: a rival whose step takes longer is timed on the step that checks it
# Against the fp64 loop. In fp32, a few ReLUs and pools that are nearly tied fall the other way.
TOLERANCE = {"fp32": 0.1, "bf16": 0.5}


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    mebibytes: float = float("nan")
    error: float | None = None  # of its direction

    @property
    def typical(self) -> float:
        return median(self.seconds) if self.seconds else float("inf")


def measure(row: Row, options: dict[str, Any], allowance: float, layouts: dict[Any, bool]) -> dict[str, Timing]:
    trainer = row.trainer(options)
    device, initial = trainer.machine.device, deepcopy(trainer.model)

    def channels_last_is_faster(name: str) -> bool:
        """Tried on a small batch, which also gets the rival's imports out of the way."""
        key = row.network, name, name == "TorchJD" and row.classes == 2
        if key not in layouts:
            small = Row(
                row.network, 2 if key[2] else 10, "oversampled", 100 if name == PLAIN or row.network == "CNN" else 20
            )
            trial = small.trainer(options)
            tried = [rival_step(name, trial, trial.model, layout) for layout in (False, True)]
            first, last = (min(seconds(partial(step, number), device) for number in range(2)) for step in tried)
            # In channels-last, Opacus gives wrong gradients for convolutions.
            layouts[key] = last < first and row.network != "MultiPerceptron" and name != "Opacus"
        return layouts[key]

    # torch has no channels-last kernels in fp64.
    steps: dict[str, Step] = {AUTHORS: rival_step(AUTHORS, trainer, initial, False), OURS: our_step(trainer)}
    steps |= {name: rival_step(name, trainer, initial, channels_last_is_faster(name)) for name in (PLAIN, LOOP, *PEERS)}
    timings = {name: Timing() for name in steps}
    exact, spent = None, {}
    for name, step in list(steps.items()):
        # The first step is checked and weighed.
        found: list[torch.Tensor] = []
        try:
            with PeakMemory(device) as memory:
                spent[name] = seconds(lambda step=step, found=found: found.extend(step(0)), device)  # type: ignore[misc]
        except torch.OutOfMemoryError:
            del steps[name]
            continue
        timings[name].mebibytes = memory.mebibytes
        direction = torch.cat([part.reshape(-1) for part in found]).double()
        exact = direction if exact is None else exact
        if name != PLAIN:
            error = timings[name].error = float((direction - exact).norm() / exact.norm())
            if not error < TOLERANCE[options["precision"]]:
                raise SystemExit(f"{name} is off by {error:.1e} on {row}")
        if name not in (OURS, PLAIN) and spent[name] > TIMED_ONCE:
            timings[name].seconds.append(spent[name])
            del steps[name]

    for name in (OURS, PLAIN):  # grows the heap back, and compiles the other shapes
        for number in range(1, trainer.batches.steps if options["compile"] else 2):
            steps[name](number)
    for number in range(2, 2 + MOST_ROUNDS):
        for name, step in steps.items():
            least, most = (3, 2 * allowance) if name in (OURS, PLAIN) else (1, allowance)
            leader = timings[OURS if name == PLAIN else name].seconds  # plain SGD runs in every round that we do
            if (name == PLAIN and len(timings[name].seconds) < len(leader)) or (
                name != PLAIN and (len(leader) < least or sum(leader) + spent[name] < most)
            ):
                timings[name].seconds.append(seconds(partial(step, number), device))
    return timings


def table(results: dict[Row, dict[str, Timing]]) -> str:
    def cells(row: Row, timings: dict[str, Timing]) -> list[str]:
        ours = timings[OURS]
        rivals = (timings[name] for name in (LOOP, AUTHORS, *PEERS))
        return [
            *(row.network, str(row.classes), row.batches[:4] + ".", str(row.size)),
            *(_milliseconds(timings[name]) for name in (OURS, PLAIN)),
            f"**{ours.typical / timings[PLAIN].typical:.2f}**",
            *(f"{rival.typical / ours.typical:.1f}×" if rival.seconds else "does not fit" for rival in rivals),
            " / ".join(f"{timings[name].mebibytes:.0f}" for name in (OURS, PLAIN, LOOP, AUTHORS, *PEERS)),
        ]

    header = ["network", "classes", "batches", "BS", "ours, ms", "plain SGD, ms", "ours ÷ plain", LOOP, AUTHORS, *PEERS]
    return markdown([*header, "peak MiB, in the same order"], (cells(*entry) for entry in results.items()))


def _milliseconds(timing: Timing) -> str:
    low, high = np.percentile(timing.seconds, [25, 75])
    return f"{1e3 * timing.typical:,.{int(timing.typical < 0.1)}f} ± {(high - low) / 2 / timing.typical:.0%}"


def summary(results: dict[Row, dict[str, Timing]]) -> str:
    def ratio(row: Row, *rivals: str) -> float:
        return min(results[row][name].typical for name in rivals) / results[row][OURS].typical

    # Rows run minutes apart, so each is taken against its own plain SGD step, which cancels the machine's drift.
    growth = {r: ratio(replace(r, classes=2), PLAIN) / ratio(r, PLAIN) for r in results if r.classes == 100}
    convolutional = [row for row in results if row.network != "MultiPerceptron"]
    spans = {
        "ours ÷ plain SGD, convolutional rows": [1 / ratio(row, PLAIN) for row in convolutional],
        "ours with 100 classes ÷ with 2, convolutional rows": [v for r, v in growth.items() if r in convolutional],
        "the same, MultiPerceptron": [v for r, v in growth.items() if r not in convolutional],
        "the authors' method (loop, fp64) ÷ ours": [ratio(row, AUTHORS) for row in results],
        "the best of vmap, Opacus and TorchJD ÷ ours": [ratio(row, *PEERS) for row in results],
    }
    rows = ([name, *(f"{pick(v):.2f}" for pick in (min, geometric_mean, max))] for name, v in spans.items() if v)
    worst = max(timing.error or 0 for timings in results.values() for timing in timings.values())
    note = f"Every direction is within {worst:.0e} (relative) of the fp64 loop's."
    return f"{markdown(['ratio', 'lowest', 'geometric mean', 'highest'], rows)}\n\n{note}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", default=",".join(SIZES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", choices=list(TOLERANCE))
    parser.add_argument("--compile", action="store_true", help="for ours and for plain SGD")
    parser.add_argument(
        "--seconds", type=float, default=1.5, help="of rounds for each rival in a row; we get twice that"
    )
    parser.add_argument("--output", type=Path, default=Path("Results/benchmarks/step.md"))
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus, about its own hooks
    options = {"device": given.device, "precision": given.precision, "compile": given.compile}
    given.output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[Row, dict[str, Timing]] = {}
    layouts: dict[Any, bool] = {}
    for row in (row for row in GRID if row.network in given.networks.split(",")):
        results[row] = measure(row, options, given.seconds, layouts)
        print(table(results).splitlines()[-1], flush=True)
        raw = [{**asdict(row), **{name: asdict(t) for name, t in timings.items()}} for row, timings in results.items()]
        given.output.with_suffix(".json").write_text(json.dumps(raw))
    setting = f"{hardware(torch.device(given.device))}, {given.precision}{', compiled' * given.compile}."
    given.output.write_text(f"{setting}\n\n{summary(results)}\n\n{table(results)}\n", encoding="utf-8")
    print(f"\n{summary(results)}\n\nWritten to {given.output}")


if __name__ == "__main__":
    main()
