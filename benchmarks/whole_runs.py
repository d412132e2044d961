"""What whole runs cost, as commands: their peak memory, their overhead, and a sweep side by side.

python -m benchmarks.whole_runs DataFolder [memory] [whole-set] [overhead] [start-up] [jobs] [busy]
    [--against CHECKOUT]
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.contenders import Row, our_step
from benchmarks.measuring import ROOT, hardware, run_command, seconds
from benchmarks.tables import markdown
from pcngd.store.files import read_metrics

Lines = Iterator[tuple[str, str, float]]
CPU = torch.device("cpu")


def main_block(results: Path, dataset: str, architecture: str, data: Path, rest: str) -> list[str]:
    head = [sys.executable, "MainBlock.py", "1", str(results), dataset, architecture, str(data)]
    return [*head, *rest.split(), "--device", "cpu", "--seed", "0"]


def memory(scratch: Path, data: Path) -> Lines:
    for classes, size in ((100, 400), (1000, 1000)):
        # Full batches under both rules, and little else to hold.
        labels = np.arange(2 * size) % classes
        images = np.random.default_rng(0).integers(0, 256, (len(labels), 3, 32, 32), dtype=np.uint8)
        path, held_out = scratch / f"{classes}.npz", {"x": images[:classes], "y": labels[:classes]}
        others = {f"{key}_{split}": value for key, value in held_out.items() for split in ("valid", "test")}
        np.savez(path, x_train=images, y_train=labels, **others)  # type: ignore[arg-type]
        # The gradient measures use the engine under any rule, and would hide the difference.
        options = f"0.01 {size} 16 0 --steps 3 --measurements 0 --gradient-sample 0 --wandb off --algorithm"
        ours, plain = (
            run_command(main_block(scratch / "memory", "Arrays", "ResNet18", path, f"{options} {rule}"))[1]
            for rule in ("PCNSGD+O", "SGD")
        )
        what = f"peak memory, PCNSGD+O ÷ SGD: ResNet18, {classes:,} classes, BS {size:,}"
        yield what, f"{ours:,.0f} ÷ {plain:,.0f} MiB", ours / plain


def whole_set(scratch: Path, data: Path) -> Lines:
    for classes in (2, 100):
        row = Row("CNN", classes, "proportional", 400, batches_held=5)
        steps = {
            rule: our_step(row.trainer({"algorithm": rule, "device": "cpu"})) for rule in ("GD", "PCNGD", "PCNSGD+R")
        }
        rounds = [[seconds(partial(step, number), CPU) for step in steps.values()] for number in range(6)]
        plain, *others = np.median(rounds[1:], axis=0)
        for rule, ours in zip(list(steps)[1:], others, strict=True):
            what = f"a {rule} step ÷ a GD step: CNN, {classes} classes, 5 batches of 400"
            yield what, f"{1e3 * ours:.0f} ÷ {1e3 * plain:.0f} ms", ours / plain


def overhead(scratch: Path, data: Path) -> Lines:
    options = "0.01 256 0 0 --imbalance 10 --epochs 30 --algorithm PCNSGD --wandb offline"
    whole = run_command(main_block(scratch / "overhead", "CIFAR10", "CNN", data, options))[0]
    rows = read_metrics(next((scratch / "overhead").rglob("Sample1")))
    what = f"a whole run ÷ its steps: PCNSGD, CNN, CIFAR-10 at R = 10, BS 256, 30 epochs, {len(rows)} measurements"
    yield what, f"{whole:.0f} ÷ {rows[-1]['seconds']:.0f} s", whole / rows[-1]["seconds"]


def sweep_seconds(checkout: Path, results: Path, replicas: int, options: str, **variables: object) -> float:
    environment = {name: str(value) for name, value in variables.items()}
    environment |= {"FolderName": str(results), "Dataset": "Digits", "Seed": "0", "PYTHON": sys.executable}
    command = [str(checkout / "PythonRunManager.sh"), "1", str(replicas), "--device", "cpu", *options.split()]
    return run_command(command, environment)[0]


def eight_runs(checkout: Path, results: Path, **variables: object) -> float:
    """The default sweep of version 0.1.0."""
    return sweep_seconds(checkout, results, 2, "--epochs 10 --wandb offline", LR="0.3 0.1", **variables)


def start_up(scratch: Path, data: Path) -> Lines:
    tiny = {"Architecture": "Linear", "Algorithm": "PCNSGD", "LR": 0.1}
    for wandb in ("off", "offline"):
        options = f"--steps 2 --wandb {wandb}"
        one, many = (sweep_seconds(ROOT, scratch / f"{wandb}{count}", count, options, **tiny) for count in (1, 16))
        what = f"a sweep of 16 tiny runs ÷ a sweep of one: Linear, Digits, 2 steps, W&B {wandb}"
        yield what, f"{many:.1f} ÷ {one:.1f} s", many / one


def against(checkout: Path, scratch: Path) -> Lines:
    now = eight_runs(ROOT, scratch / "now")
    then = eight_runs(checkout, scratch / "then")
    yield (
        "a sweep of 8 runs (CNN, Digits, 40 steps) ÷ the same in the other checkout",
        f"{now:.1f} ÷ {then:.1f} s",
        now / then,
    )


def jobs(scratch: Path, data: Path) -> Lines:
    def sweep(jobs: int, threads: int) -> float:
        return eight_runs(ROOT, scratch / f"{jobs}-{threads}", Jobs=jobs, OMP_NUM_THREADS=threads)

    cores = os.cpu_count() or 1
    alone, threads = min((sweep(1, threads), threads) for threads in {1, cores})
    together = sweep(2, max(1, cores // 2))
    what = f"a sweep of 8 runs, `Jobs=1` at its best thread count ({threads}) ÷ `Jobs=2`"
    yield what, f"{alone:.0f} ÷ {together:.0f} s", alone / together


def busy(scratch: Path, data: Path) -> Lines:
    def steps(name: str) -> float:
        options = "0.1 128 0 0 --imbalance 10 --steps 3000 --algorithm PCNSGD --wandb off"
        run_command(main_block(scratch / name, "Digits", "MultiPerceptron", data, options))
        return float(read_metrics(next((scratch / name).rglob("Sample1")))[-1]["seconds"])

    alone = steps("alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            beside = steps("beside")
        finally:
            neighbour.kill()
    what = "a small run's steps with one core busy ÷ alone: PCNSGD, MultiPerceptron, Digits"
    yield what, f"{beside:.1f} ÷ {alone:.1f} s", beside / alone


def main() -> None:
    parts = {"memory": memory, "whole-set": whole_set, "overhead": overhead, "start-up": start_up}
    parts |= {"jobs": jobs, "busy": busy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", type=Path, help="where CIFAR-10 is, or gets downloaded to")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", type=Path, help="also time a small sweep here and in this other checkout")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        lines = [line for name in given.parts for line in parts[name](Path(scratch), given.DataFolder.absolute())]
        if given.against:
            lines += against(given.against.absolute(), Path(scratch))
    print(hardware(CPU))
    print(markdown(["what", "measured", "ratio"], ([what, values, f"{ratio:.2f}"] for what, values, ratio in lines)))


if __name__ == "__main__":
    main()
