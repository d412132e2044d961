"""The CPU time of our own rounds: what stacking gains, and what FedProx and SCAFFOLD add to FedAvg."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.clients.job import BATCH, CLIENTS, IN_A_ROUND, NETWORKS, RATE, SEED
from benchmarks.runs import trainer_for
from benchmarks.tables import markdown
from pcngd.training.clients.stacked import Stacked

USUAL = {"Dataset": "MNIST", "Architecture": "MLP:200x200", "algorithm": "FedAvg", "LR": RATE, "BS": BATCH}
USUAL |= {"clients": CLIENTS, "participation": IN_A_ROUND / CLIENTS, "seed": SEED, "device": "cpu", "local_rule": "SGD"}
STACKED: list[dict[str, Any]] = [
    {"local_steps": 10},
    {"local_steps": 10, "DP": 0.2},
    {"local_steps": 10, "Architecture": "CNN"},
    {"local_steps": 2, "Architecture": "CNN", "BS": 50},
    {"local_steps": 10, "Architecture": "CNN", "Dataset": "Digits"},
    {"local_steps": 10, "local_rule": "PCNSGD+O"},
    {"local_steps": 10, "local_rule": "PCNSGD+O", "BS": 100},
    {"algorithm": "FedPCN"},
    {"algorithm": "FedPCN", "local_steps": 10},
    {"algorithm": "FedPCN", "BS": 600},
]


def milliseconds(trainers: Sequence[Any], rounds: int) -> list[float]:
    """The median round of each, on one thread. They take turns, and the first round is a warm-up."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    laps: list[list[float]] = [[] for _ in trainers]
    for _ in range(1 + rounds):
        for trainer, own in zip(trainers, laps, strict=True):
            start = time.process_time()
            trainer.update(trainer.direction(trainer.draw_batch()))
            own.append(time.process_time() - start)
    torch.set_num_threads(threads)
    return [1e3 * median(own[1:]) for own in laps]


def stacking(data: Path, rounds: int) -> Iterator[str]:
    def line(case: dict[str, Any]) -> list[str]:
        stacked, in_turn = (trainer_for(USUAL | case | {"DataFolder": data}) for _ in range(2))
        assert isinstance(stacked.workers, Stacked)
        in_turn.workers = in_turn.workers.one_by_one
        fast, slow = milliseconds([stacked, in_turn], rounds)
        run = "{algorithm} with {local_rule}, {Architecture} on {Dataset}".format(**USUAL | case)
        counts = [case.get("DP", 0), case.get("BS", BATCH), case.get("local_steps", 1)]
        return [run, *map(str, counts), f"{fast:.1f}", f"{slow:.1f}", f"{slow / fast:.2f}"]

    yield f"CPU ms for a round of {IN_A_ROUND} clients on one thread: medians of {rounds}, taken in turns."
    yield markdown(["run", "DP", "BS", "H", "stacked", "one at a time", "gain"], map(line, STACKED))


def corrections(data: Path, rounds: int) -> Iterator[str]:
    def line(network: str) -> list[str]:
        params = USUAL | {"DataFolder": data, "Architecture": network}
        trainers = [trainer_for(params | {"algorithm": name}) for name in ("FedAvg", "FedProx", "SCAFFOLD")]
        plain, *corrected = milliseconds(trainers, rounds)
        return [network, f"{plain:.0f}", *(f"{one / plain:.2f}" for one in corrected)]

    yield f"A round of the race's job, in CPU time on one thread: medians of {rounds}, taken in turns."
    yield markdown(["network", "FedAvg, ms", "FedProx ÷ FedAvg", "SCAFFOLD ÷ FedAvg"], map(line, NETWORKS))
