"""Checks a GPU with nothing but torch and numpy: every algorithm against the CPU, then the speed of a step.

python -m benchmarks.gpu [--device cuda:1]

It prints its tables in Markdown, and exits with 1 if any result is off.
"""

import argparse
import io
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import CodeBlocks
import pcngd
from benchmarks import models, rivals
from benchmarks.contenders import LOOP, PLAIN, our_step, rival_step
from benchmarks.measuring import hardware, seconds
from benchmarks.runs import trainer_for
from benchmarks.step import GRID
from benchmarks.tables import markdown
from pcngd.config.machine import MachineOptions
from pcngd.errors import exit_status
from pcngd.machine import set_up_machine

# Relative to the CPU's fp64. In fp32, a few ReLUs and pools that are nearly tied fall the other way.
TOLERANCES = {"fp64": 1e-7, "fp32": 0.03, "bf16": 0.5}
ROUNDS = 7
OF_KIND: dict[str, dict[str, Any]] = {"classes": {}, "clients": {"clients": 3}, "domains": {"test_domains": "2"}}
NETWORKS = ("MultiPerceptron", "VGG16", "ResNet18", "CifarResNet32")
SEQUENCE_MODELS = ("TransformerEncoder", "LSTM")  # those that torch itself has


def flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def write_images(path: Path) -> Path:
    rng, labels = np.random.default_rng(0), np.tile([0, 0, 0, 1, 1, 2], 9)
    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        arrays[f"x_{split}"] = rng.integers(0, 256, (len(labels), 3, 32, 32), dtype=np.uint8)
        arrays[f"y_{split}"], arrays[f"domain_{split}"] = labels, np.arange(len(labels)) // 18
    np.savez(path, **arrays)
    return path


def movement(params: dict[str, Any], device: str, precision: str) -> Tensor:
    """Of the weights, in two steps."""
    trainer = trainer_for(params | {"device": device, "precision": precision})
    before = flat(trainer.parameters)
    for _ in range(2):
        trainer.update(trainer.direction(trainer.draw_batch()))
    return flat(trainer.parameters) - before


def library_direction(name: str, device: str, precision: str) -> Tensor:
    torch.manual_seed(0)
    spec, dtype = models.MODELS[name], torch.float64 if precision == "fp64" else torch.float32
    model: nn.Module = models.without_dropout(spec.build(5)).to(device, dtype)
    inputs, targets = spec.batch(5, 3, torch.device(device))
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=precision == "bf16"):
        pcngd.backward(model, inputs, targets)
    return flat(parameter.grad for parameter in model.parameters())


def cases(data: Path, networks: list[str]) -> Iterator[tuple[str, Callable[[str, str], Tensor]]]:
    common = {"Dataset": "Arrays", "DataFolder": data, "Architecture": "CNN", "BS": 18, "LR": 1e-3, "seed": 0}
    for name, algorithm in CodeBlocks.RULES.items():
        yield f"{name}, CNN", partial(movement, common | OF_KIND[algorithm.kind] | {"algorithm": name})
    for name in (name for name in NETWORKS if name in networks):
        grouped = {"GF": 16} if name in ("VGG16", "ResNet18") else {}
        yield f"PCNSGD, {name}", partial(movement, common | grouped | {"algorithm": "PCNSGD", "Architecture": name})
    for name in (name for name in SEQUENCE_MODELS if name in networks):
        yield f"`pcngd.backward`, {name}", partial(library_direction, name)


def check(device: str, precisions: list[str], networks: list[str]) -> bool:
    rows, all_right = [], True
    with TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):  # notices about such tiny data
        for label, compute in cases(write_images(Path(scratch, "images.npz")), networks):
            exact, cells = compute("cpu", "fp64"), []
            for precision in precisions:
                try:
                    error = float((compute(device, precision) - exact).norm() / exact.norm())
                    is_right, cell = error < TOLERANCES[precision], f"{error:.0e}"
                except (RuntimeError, ValueError) as fault:  # the other cases still say something
                    is_right, cell = False, str(fault).splitlines()[0]
                cells.append(cell if is_right else f"**WRONG**: {cell}")
                all_right &= is_right
            rows.append([label, *cells])
    print(markdown(["relative error against the CPU's fp64", *precisions], rows), end="\n\n", flush=True)
    return all_right


def time_steps(device: torch.device, networks: list[str], deadline: float) -> None:
    rows = []
    for row in (row for row in GRID if row.network in networks):
        label = f"{row.network}, {row.classes} classes, {row.batches}, BS {row.size}"
        if time.monotonic() > deadline:
            rows.append([label, "out of time", "", ""])
            continue
        trainer = row.trainer({"device": str(device)})
        initial = deepcopy(trainer.model)
        # The plain step gets whichever memory format suits it.
        ways = ((PLAIN, False), (PLAIN, True), (LOOP, False))
        steps = [our_step(trainer), *(rival_step(name, trainer, initial, last, False) for name, last in ways)]
        rounds = [[seconds(partial(step, number), device) for step in steps] for number in range(ROUNDS + 2)]
        ours, *plain, loop = np.median(rounds[2:], axis=0)
        rows.append([label, f"{1e3 * min(plain):.1f}", f"**{ours / min(plain):.2f}**", f"{loop / min(plain):.2f}"])
    for name in (name for name in SEQUENCE_MODELS if name in networks):
        spec = models.MODELS[name]
        plain_seconds, ratio = models.time_ratio(spec, device)
        inputs, targets = spec.batch(models.CLASSES, models.PER_CLASS, device)
        looped = partial(rivals.loop(spec.build(models.CLASSES).to(device)), inputs, targets)
        loop = median(seconds(partial(looped, [models.PER_CLASS] * models.CLASSES), device) for _ in range(ROUNDS))
        rows.append([name, f"{1e3 * plain_seconds:.1f}", f"**{ratio:.2f}**", f"{loop / plain_seconds:.2f}"])
    print(markdown(["a step in fp32", "plain, ms", "ours ÷ plain", "a pass for each class ÷ plain"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the check itself")
    parser.add_argument("--networks", default=",".join(["CNN", *NETWORKS, *SEQUENCE_MODELS]))
    parser.add_argument("--minutes", type=float, default=7, help="after which no further row is timed")
    given = parser.parse_args()
    deadline, networks = time.monotonic() + 60 * given.minutes, given.networks.split(",")
    warnings.simplefilter("ignore")
    device = set_up_machine(MachineOptions(device=given.device)).device
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    print(hardware(device), end="\n\n")
    all_right = check(str(device), [name for name in TOLERANCES if has_bf16 or name != "bf16"], networks)
    time_steps(device, networks, deadline)
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    sys.exit(exit_status(main))
