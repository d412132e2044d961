"""Times a whole training step, ours against every rival's, and writes the table for docs/speed.md.

python -m benchmarks.step [--networks CNN,VGG16] [--device cuda] [--precision bf16]
"""

import argparse
import json
import warnings
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.contenders import AUTHORS, LOOP, OURS, PEERS, PLAIN, Row, Step, our_step, rival_step
from benchmarks.measuring import CutOff, PeakMemory, hardware, seconds, time_limit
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
TIMED_ONCE = 2  # seconds: a rival whose step takes longer is timed on the step that checks it
CUT_OFF = 5  # seconds: vmap, Opacus and TorchJD are stopped there, and shown as a bound
# Against the fp64 loop. In fp32, a few ReLUs and pools that are nearly tied fall the other way.
TOLERANCE = {"fp32": 0.1, "bf16": 0.5}


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    mebibytes: float = float("nan")
    error: float | None = None  # of its direction
    cut_off: bool = False

    @property
    def typical(self) -> float:
        return median(self.seconds) if self.seconds else float("inf")


def checked(name: str, found: list[torch.Tensor], exact: list[torch.Tensor], precision: str) -> float | None:
    if name == PLAIN:
        return None
    direction, wanted = (torch.cat([part.reshape(-1) for part in parts]).double() for parts in (found, exact))
    error = float((direction - wanted).norm() / wanted.norm())
    if not error < TOLERANCE[precision]:
        raise SystemExit(f"{name}'s direction is off by {error:.1e}")
    return error


@cache
def channels_last_is_faster(name: str, network: str, by_jacobian: bool, **options: Any) -> bool:
    """Tried on a small batch, which also checks the rival and gets its imports out of the way."""
    small = Row(network, 2, "oversampled", 100 if network == "CNN" else 40 if name == PLAIN else 4).trainer(options)
    exact = rival_step(AUTHORS, small, small.model, False, by_jacobian)(0) if name != PLAIN else []
    spent = []
    # In channels-last, Opacus gives wrong gradients for convolutions.
    for layout in (False,) if name == "Opacus" or network == "MultiPerceptron" else (False, True):
        step = rival_step(name, small, small.model, layout, by_jacobian)
        checked(name, step(0), exact, options["precision"])
        spent.append(seconds(partial(step, 1), small.machine.device))
    return spent[-1] < spent[0]


def measure(row: Row, options: dict[str, Any], allowance: float, has_rivals: bool) -> dict[str, Timing]:
    trainer = row.trainer(options)
    device, initial = trainer.machine.device, deepcopy(trainer.model)
    # torch has no channels-last kernels in fp64.
    steps: dict[str, Step] = {AUTHORS: rival_step(AUTHORS, trainer, initial, False, False)} if has_rivals else {}
    for name in (LOOP, PLAIN, *PEERS) if has_rivals else (LOOP, PLAIN):
        layout = channels_last_is_faster(name, row.network, name == "TorchJD" and row.by_jacobian, **options)
        steps[name] = rival_step(name, trainer, initial, layout, row.by_jacobian)
    steps[OURS] = our_step(trainer)
    timings = {name: Timing() for name in steps}
    directions: dict[str, list[torch.Tensor]] = {}
    spent: dict[str, float] = {}

    def first_step(name: str) -> None:
        directions[name] = steps[name](0)

    for name in list(steps):
        limit = CUT_OFF if name in PEERS else 0
        try:
            with PeakMemory(device) as memory, time_limit(limit):
                spent[name] = seconds(partial(first_step, name), device)
        except (CutOff, torch.OutOfMemoryError) as reason:
            timings[name].cut_off = isinstance(reason, CutOff)
            timings[name].seconds += [limit] if timings[name].cut_off else []
            del steps[name]
            continue
        timings[name].mebibytes = memory.mebibytes
        timings[name].error = checked(
            name, directions[name], directions.get(AUTHORS) or directions[LOOP], options["precision"]
        )
        if name not in (OURS, PLAIN) and spent[name] > TIMED_ONCE:
            timings[name].seconds.append(spent[name])
            del steps[name]

    def is_near(name: str) -> bool:
        return name == LOOP and spent[LOOP] < 1.5 * spent[OURS]

    for number in range(1, 1 + MOST_ROUNDS):
        ours_go_on = number <= 3 or sum(timings[OURS].seconds) + spent[OURS] < 2 * allowance
        for name, step in steps.items():
            within_allowance = number == 1 or sum(timings[name].seconds) + spent[name] < allowance
            if ours_go_on if name in (OURS, PLAIN) or is_near(name) else within_allowance:
                timings[name].seconds.append(seconds(partial(step, number), device))
    return timings


def table(results: dict[Row, dict[str, Timing]]) -> str:
    def cells(row: Row, timings: dict[str, Timing]) -> list[str]:
        plain = timings[PLAIN]
        ours = timings[OURS]
        return [
            *(row.network, str(row.classes), row.batches, f"{1e3 * plain.typical:,.1f}"),
            f"**{ours.typical / plain.typical:.2f}**",
            *(_rival_cell(timings.get(name), plain) for name in (LOOP, AUTHORS, *PEERS)),
            f"{ours.mebibytes:.0f} / {plain.mebibytes:.0f}",
        ]

    header = ["network", "classes", "batches", "plain, ms", "ours", LOOP, AUTHORS, *PEERS, "peak MiB, ours / plain"]
    return markdown(header, (cells(*entry) for entry in results.items()))


def _rival_cell(rival: Timing | None, plain: Timing) -> str:
    if rival is None:
        return ""
    if not rival.seconds:
        return "does not fit"
    return f"{'> ' * rival.cut_off}{rival.typical / plain.typical:.2f}"


def largest_error(results: dict[Row, dict[str, Timing]]) -> str:
    worst = max(timing.error or 0 for timings in results.values() for timing in timings.values())
    return f"Every direction is within {worst:.0e} (relative) of the loop's."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", default=",".join(SIZES))
    parser.add_argument("--classes", type=int, nargs="+", default=[2, 10, 100, 1000])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", choices=list(TOLERANCE))
    parser.add_argument(
        "--seconds", type=float, default=1.5, help="of rounds for each rival in a row; we get twice that"
    )
    parser.add_argument("--rivals", default=True, action=argparse.BooleanOptionalAction, help="beside the fp32 loop")
    parser.add_argument("--output", type=Path, default=Path("Results/benchmarks/step.md"))
    parser.add_argument("--resume", action="store_true", help="keep the rows that --output already has")
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus, about its own hooks
    options = {"device": given.device, "precision": given.precision}
    given.output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[Row, dict[str, Timing]] = {}
    for saved in json.loads(given.output.with_suffix(".json").read_text()) if given.resume else []:
        row = Row(**{key: saved.pop(key) for key in asdict(GRID[0])})
        results[row] = {name: Timing(**timing) for name, timing in saved.items()}
    wanted = [row for row in GRID if row.network in given.networks.split(",") and row.classes in given.classes]
    for row in (row for row in wanted if row not in results):
        results[row] = measure(row, options, given.seconds, given.rivals)
        print(table(results).splitlines()[-1], flush=True)
        raw = [{**asdict(row), **{name: asdict(t) for name, t in timings.items()}} for row, timings in results.items()]
        given.output.with_suffix(".json").write_text(json.dumps(raw))
    results = {row: results[row] for row in GRID if row in results}
    setting = f"{hardware(torch.device(given.device))}, {given.precision}."
    given.output.write_text(f"{setting}\n\n{largest_error(results)}\n\n{table(results)}\n", encoding="utf-8")
    print(f"\n{largest_error(results)}\n\nWritten to {given.output}")


if __name__ == "__main__":
    main()
