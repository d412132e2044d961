"""The job in pfl, with its `FederatedAveraging` and its `SimulatedBackend`.

Its guide, "Fast distributed simulations", shares a round's clients among several processes; the benchmark tries one
for each core, and one for all. The clients are of one size, so its scheduling by size has nothing to balance. The data
are tensors in memory, with no DataLoader, and no metrics are printed. pfl always evaluates on the clients of the
first round, which is part of the start-up; there is no such evaluation later.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor

from benchmarks.clients.job import BATCH, CLIENTS, IN_A_ROUND, RATE, SEED, Job, Judge, Network


class Unmeasured(Network):
    def metrics(self, inputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return {}


class AfterRound(TrainingProcessCallback):
    """Every process tests the same weights, so all stop together."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge

    def after_central_iteration(self, metrics: Metrics, model: PyTorchModel, **_: int) -> tuple[bool, Metrics]:
        return self.judge.is_done(model.pytorch_model.state_dict()), Metrics()


def selected_clients() -> Iterator[int]:
    """pfl's own samplers draw with replacement or go round in order; FedAvg draws each round's without."""
    random = np.random.default_rng(SEED)
    while True:
        yield from random.choice(CLIENTS, IN_A_ROUND, replace=False).tolist()


def train(job: Job, judge: Judge) -> None:
    network = Unmeasured(job.network)
    network.load_state_dict(job.initial_weights())
    # A server step of 1 along the mean update gives the mean of the models.
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    clients = FederatedDataset(lambda client: Dataset(job.epoch_of(client)), partial(next, selected_clients()))
    rounds = judge.most_rounds
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=rounds, train_cohort_size=IN_A_ROUND, val_cohort_size=None),
        SimulatedBackend(clients, val_data=None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_batch_size=BATCH, local_num_epochs=1, local_learning_rate=RATE),
        callbacks=[AfterRound(judge)],
        send_metrics_to_platform=False,
    )
