"""The job that every contender does, and the one clock and test that judge them all. It needs only torch and NumPy."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

CLIENTS, IN_A_ROUND, BATCH, RATE, TARGET, SEED = 100, 10, 10, 0.1, 0.97, 0

Weights = Mapping[str, Tensor]


def perceptron() -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]


def cnn() -> list[nn.Module]:
    return [
        *(nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    ]


NETWORKS = {"MLP:200x200": perceptron, "CNN": cnn}


class Network(nn.Module):
    """Ours of that name, in plain torch. Like ours, it keeps its channels last, which is faster on a CPU."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.layers = nn.Sequential(*NETWORKS[name]())
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.layers(inputs)
        return logits

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(inputs), targets)


class Job:
    """The exported arrays. Each is read once, when it is first needed."""

    def __init__(self, path: str, network: str) -> None:
        self.path, self.network = path, network

    def initial_weights(self) -> dict[str, Tensor]:
        return {name: _array(self.path, name) for name in Network(self.network).state_dict()}

    def examples(self, split: str) -> tuple[Tensor, Tensor]:
        return _array(self.path, f"{split}_inputs"), _array(self.path, f"{split}_targets")

    def epoch_of(self, client: int) -> tuple[Tensor, Tensor]:
        """Its examples, in a new order."""
        start, stop = _array(self.path, "client_starts")[client : client + 2].tolist()
        rows = start + torch.randperm(stop - start)
        inputs, targets = self.examples("train")
        return inputs.index_select(0, rows), targets.index_select(0, rows)


@cache
def _array(path: str, name: str) -> Tensor:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays[name])


@dataclass
class Laps:
    """The first round is part of the start-up: it pays for lazy imports, and for starting Ray's workers."""

    start_up: float = 0.0
    rounds: list[float] = field(default_factory=list)  # the seconds of each later one
    evaluation: float = 0.0
    accuracies: list[float] = field(default_factory=list)
    versions: str = ""

    @property
    def rounds_a_second(self) -> float:
        return len(self.rounds) / sum(self.rounds)

    @property
    def total(self) -> float:
        return self.start_up + sum(self.rounds) + self.evaluation

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Laps":
        return cls(**json.loads(path.read_text()))


class Judge:
    """Tests the common model after each round. All the time between two tests counts as training."""

    def __init__(self, job: Job, most_rounds: int, launched: float) -> None:
        self.most_rounds, self.launched = most_rounds, launched
        self.inputs, self.targets = job.examples("test")
        self.model, self.laps = Network(job.network), Laps()
        self.resumed = 0.0

    def is_done(self, weights: Weights) -> bool:
        stopped = time.perf_counter()
        if self.laps.accuracies:
            self.laps.rounds.append(stopped - self.resumed)
        else:
            self.laps.start_up = time.time() - self.launched  # the only clock that processes share
        self.model.load_state_dict(weights)
        with torch.no_grad():
            predicted = torch.cat([self.model(piece).argmax(1) for piece in self.inputs.split(250)])
        right = int((predicted == self.targets).sum())
        self.laps.accuracies.append(right / len(self.targets))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # or a slower process's test would count as training
        self.resumed = time.perf_counter()
        self.laps.evaluation += self.resumed - stopped
        return self.laps.accuracies[-1] >= TARGET or len(self.laps.accuracies) >= self.most_rounds
