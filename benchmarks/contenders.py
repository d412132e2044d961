"""A row of the step benchmark, and a whole step (batch, forward, backward, update) for each contender."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import CodeBlocks
from benchmarks import rivals
from pcngd.data.imbalance import kept_counts
from pcngd.data.prepare import Data
from pcngd.data.source import Examples
from pcngd.machine import Machine, set_up_machine
from pcngd.training.by_class import ClassTrainer
from pcngd.training.trainer import Job

# Takes the step with the given number, and returns its direction.
Step = Callable[[int], list[Tensor]]

SHAPE, RATE = (3, 32, 32), 1e-6
OURS, PLAIN, LOOP, AUTHORS = "pcngd", "plain SGD", "loop", "loop, fp64"
PEERS = ("vmap", "Opacus", "TorchJD")


@dataclass(frozen=True)
class Row:
    network: str
    classes: int
    batches: str  # proportional or oversampled
    size: int
    imbalance: float = 10
    batches_held: int = 20

    @property
    def by_jacobian(self) -> bool:
        """TorchJD's Jacobian costs a pass for each class, and its Gramian the weights for each example."""
        return self.classes <= {"MultiPerceptron": 100, "CNN": 2}.get(self.network, 10)

    def trainer(self, options: dict[str, Any], machine: Machine | None = None) -> ClassTrainer:
        """On random pixels: what a step costs does not depend on what the images show."""
        # Enough examples for every class to be in each batch.
        shares = kept_counts(np.full(self.classes, 10**6), self.imbalance, "exp", None)
        counts = shares * self.batches_held * self.size // shares.sum()
        labels = np.repeat(np.arange(self.classes), counts)
        images = np.random.default_rng(0).integers(0, 256, (len(labels), *SHAPE), dtype=np.uint8)
        names, statistics = list(map(str, range(self.classes))), {"mean": [128.0] * 3, "std": [74.0] * 3}
        data = Data(names, counts.tolist(), SHAPE, {"train": Examples.of(images, labels)}, statistics, "")
        algorithm = "PCNSGD" if self.batches == "proportional" else "PCNSGD+O"
        params = {"Architecture": self.network, "algorithm": algorithm, "BS": self.size, "LR": RATE, "GF": 16}
        settings = CodeBlocks.checked(params | options)
        torch.manual_seed(0)
        model = CodeBlocks.new_net(settings.values(), SHAPE, self.classes)
        machine = machine or set_up_machine(settings.machine)
        return ClassTrainer(
            Job(model, self.network, data, settings.algorithms, settings.family, settings.training, machine, 0)
        )


def our_step(trainer: ClassTrainer) -> Step:
    def step(number: int) -> list[Tensor]:
        trainer.step = number
        direction = trainer.direction(trainer.draw_batch())
        trainer.update(direction)
        return [direction[parameter] for parameter in trainer.parameters]

    return step


def rival_step(name: str, trainer: ClassTrainer, initial: nn.Module, channels_last: bool, by_jacobian: bool) -> Step:
    """On the same batches as ours, from the same weights."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    dtype = torch.float64 if name == AUTHORS else trainer.machine.dtype
    model: Any = deepcopy(initial).to(dtype).to(memory_format=layout)  # type: ignore[call-overload]
    ways = {PLAIN: rivals.plain_sgd, LOOP: rivals.loop, AUTHORS: rivals.loop, "vmap": rivals.vmap}
    ways["Opacus"] = rivals.opacus
    ways["TorchJD"] = rivals.torchjd_jacobian if by_jacobian else rivals.torchjd_gramian
    direction_of, parameters = ways[name](model), list(model.parameters())

    def step(number: int) -> list[Tensor]:
        batch = trainer.batches.at(number)
        inputs, targets = batch.fetch(range(sum(batch.sizes)))
        with trainer.machine.autocast():
            direction = direction_of(inputs.to(dtype).contiguous(memory_format=layout), targets, batch.sizes)
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=-RATE)
        return direction

    return step
