"""Checks a GPU: every algorithm and the library against the CPU, and then the speed of a step.

python -m benchmarks.gpu [--device cuda:1]

It needs only torch and numpy, and also checks the trainers of transformers and Lightning where they are installed.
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
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

import CodeBlocks
import pcngd
from benchmarks import gpu_trainers, models
from benchmarks.contenders import LOOP, PLAIN, our_step, rival_step
from benchmarks.measuring import hardware, seconds
from benchmarks.runs import trainer_for
from benchmarks.step import GRID
from benchmarks.tables import markdown
from pcngd.config.machine import MachineOptions
from pcngd.errors import exit_status
from pcngd.machine import Machine, set_up_machine
from pcngd.measures.class_gradients import ClassGradients
from pcngd.networks.anatomy import evaluating

# Relative to the CPU's fp64. In fp32, a few ReLUs and pools that are nearly tied fall the other way.
TOLERANCES = {"fp64": 1e-7, "fp32": 0.03, "bf16": 0.5}
ROUNDS = 7
OF_KIND: dict[str, dict[str, Any]] = {"classes": {}, "clients": {"clients": 3}, "domains": {"test_domains": "2"}}
NETWORKS = ("MultiPerceptron", "VGG16", "ResNet18", "CifarResNet32")
SEQUENCE_MODELS = ("TransformerEncoder", "LSTM")  # those that torch itself has
DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}

Compute = Callable[[str, str], Tensor]  # from a device and a precision to a result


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


class Recurrent(nn.Module):
    """Reads an image row by row. Its dropout takes cuDNN's path for dropout, and is too rare to change a result."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], classes: int) -> None:
        super().__init__()
        self.body = kind(96, 32, 2, batch_first=True, dropout=1e-9)
        self.head = nn.Linear(32, classes)

    def forward(self, images: Tensor) -> Tensor:
        states, _ = self.body(images.transpose(1, 2).flatten(2))
        logits: Tensor = self.head(states[:, -1])
        return logits


def recurrent_run(params: dict[str, Any], device: str, precision: str) -> Tensor:
    """Starting a run tries the network without dropout, and the measures differentiate it in evaluation mode."""
    with patch.dict(CodeBlocks.NETS, Recurrent=lambda spec: Recurrent(nn.LSTM, spec.classes)):
        trainer = trainer_for(params | {"Architecture": "Recurrent", "device": device, "precision": precision})
    with evaluating(trainer.model), trainer.machine.autocast():
        return flat([ClassGradients(trainer, None).measure()["grad/norm"]])


def library_direction(spec: models.Model, per_class: int, device: str, precision: str, **options: Any) -> Tensor:
    """In bf16 the weights are bf16 too, while the runner's cases use autocast."""
    torch.manual_seed(0)
    model = models.without_dropout(spec.build(5)).to(device, DTYPES[precision])
    inputs, targets = spec.batch(5, per_class, torch.device(device))
    if inputs.is_floating_point():
        inputs = inputs.to(DTYPES[precision])
    pcngd.backward(model, inputs, targets, **options)
    return flat(parameter.grad for parameter in model.parameters())


def from_gram(groups: pcngd.GroupStatistics) -> Tensor:
    return groups.gram.abs().sum(1).rsqrt()


def library_cases(networks: list[str]) -> Iterator[tuple[str, Compute]]:
    convolutional = models.Model(lambda k: CodeBlocks.ResNet18(CodeBlocks.NetSpec("", (3, 32, 32), k, GF=16)), 32)
    specs = {
        "MultiPerceptron": models.Model(lambda k: nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, k)), 4),
        "ResNet18": convolutional,
        "TransformerEncoder": models.MODELS["TransformerEncoder"],
        "LSTM": models.Model(partial(Recurrent, nn.LSTM), 32),
        "GRU": models.Model(partial(Recurrent, nn.GRU), 32),
    }
    for name in filter(networks.__contains__, specs):
        label = f"`pcngd.backward`, {name}"
        yield label, partial(library_direction, specs[name], 3)
        yield f"{label}, one example in a class", partial(library_direction, specs[name], 1)
        yield f"{label}, `chunk_size`", partial(library_direction, specs[name], 3, chunk_size=2)
        yield f"{label}, `gram`", partial(library_direction, specs[name], 3, weights=from_gram)


def cases(data: Path, networks: list[str]) -> Iterator[tuple[str, Compute]]:
    common = {"Dataset": "Arrays", "DataFolder": data, "Architecture": "CNN", "BS": 18, "LR": 1e-3, "seed": 0}
    for name, algorithm in CodeBlocks.RULES.items() if "CNN" in networks else ():
        yield f"{name}, CNN", partial(movement, common | OF_KIND[algorithm.kind] | {"algorithm": name})
    common["algorithm"] = "PCNSGD"
    for name in filter(networks.__contains__, NETWORKS):
        grouped = {"GF": 16} if name in ("VGG16", "ResNet18") else {}
        yield f"PCNSGD, {name}", partial(movement, common | grouped | {"Architecture": name})
    if "LSTM" in networks:
        yield "the gradient measures, LSTM", partial(recurrent_run, common)
    yield from library_cases(networks)
    for package, compute in gpu_trainers.BY_PACKAGE.items():
        if package in networks and find_spec(package):
            yield f"the trainer of {package}", compute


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


def time_steps(device: torch.device, precision: str, networks: list[str], deadline: float) -> None:
    rows = []
    for row in (row for row in GRID if row.network in networks):
        label = f"{row.network}, {row.classes} classes, {row.batches}, BS {row.size}"
        if time.monotonic() > deadline:
            rows.append([label, "out of time", "", ""])
            continue
        trainer = row.trainer({"device": str(device), "precision": precision})
        initial = deepcopy(trainer.model)
        # The plain step gets whichever memory format suits it.
        ways = ((PLAIN, False), (PLAIN, True), (LOOP, False))
        steps = [our_step(trainer), *(rival_step(name, trainer, initial, last, False) for name, last in ways)]
        rounds = [[seconds(partial(step, number), device) for step in steps] for number in range(ROUNDS + 2)]
        ours, *plain, loop = np.median(rounds[2:], axis=0)
        rows.append([label, f"{1e3 * min(plain):.1f}", f"**{ours / min(plain):.2f}**", f"{loop / min(plain):.2f}"])
    for name in (name for name in SEQUENCE_MODELS if name in networks and time.monotonic() < deadline):
        spec = models.MODELS[name]
        with Machine(device, precision).autocast():
            plain_seconds, ratio, loop = models.time_ratio(spec, device)
        rows.append([name, f"{1e3 * plain_seconds:.1f}", f"**{ratio:.2f}**", f"{loop:.2f}"])
    header = [f"a step in {precision}", "plain, ms", "ours ÷ plain", "a pass for each class ÷ plain"]
    print(markdown(header, rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the check itself")
    parser.add_argument(
        "--networks", default=",".join(["CNN", *NETWORKS, *SEQUENCE_MODELS, "GRU", *gpu_trainers.BY_PACKAGE])
    )
    parser.add_argument("--minutes", type=float, default=7, help="after which no further row is timed")
    given = parser.parse_args()
    deadline, networks = time.monotonic() + 60 * given.minutes, given.networks.split(",")
    warnings.simplefilter("ignore")
    device = set_up_machine(MachineOptions(device=given.device)).device
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    print(hardware(device), end="\n\n")
    precisions = [name for name in TOLERANCES if has_bf16 or name != "bf16"]
    all_right = check(str(device), precisions, networks)
    for precision in reversed(precisions[1:]):
        time_steps(device, precision, networks, deadline)
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    sys.exit(exit_status(main))
