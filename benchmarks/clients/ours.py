"""Our side: the rounds of `MainBlock.py`, and the export of its weights, inputs and partition for the peers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import CodeBlocks
import MainBlock
from benchmarks.clients.job import BATCH, CLIENTS, IN_A_ROUND, RATE, SEED, Job, Judge
from benchmarks.runs import trainer_for
from pcngd.runner.command_line import read_command_line


def params(job: Job, data_folder: Path, rounds: int) -> dict[str, Any]:
    head = ["1", str(Path(job.path).parent / "results"), "MNIST", job.network, str(data_folder)]
    rest = (
        f"{RATE} {BATCH} 0 0 --algorithm FedAvg --clients {CLIENTS} --participation {IN_A_ROUND / CLIENTS} "
        f"--rounds {rounds} --seed {SEED} --device cpu --wandb off"
    )
    return read_command_line([*head, *rest.split()], MainBlock.DEFAULTS)


def export(job: Job, data_folder: Path) -> None:
    trainer = trainer_for(params(job, data_folder, rounds=1))
    held = trainer.clients.rows
    arrays = dict(trainer.model.state_dict()) | {"client_starts": torch.tensor([0, *map(len, held)]).cumsum(0)}
    for name, rows in (("train", np.concatenate(held)), ("test", np.arange(len(trainer.splits["test"])))):
        inputs, targets = trainer.splits[name].take(torch.from_numpy(rows))
        arrays |= {f"{name}_inputs": inputs, f"{name}_targets": targets}
    np.savez(job.path, **{name: tensor.numpy() for name, tensor in arrays.items()})  # type: ignore[arg-type]


def train(job: Job, judge: Judge, data_folder: Path) -> None:
    """Like the peers, it writes no run folder and takes no measurements of its own."""
    bricks = CodeBlocks.Bricks(params(job, data_folder, judge.most_rounds))
    torch.testing.assert_close(dict(bricks.model.state_dict()), job.initial_weights(), rtol=0, atol=0)
    done = False
    while not done:
        bricks.update(bricks.direction(bricks.draw_batch()))
        done = judge.is_done(bricks.model.state_dict())
