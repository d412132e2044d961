"""The job in Flower's simulation engine, with its Message API and its own FedAvg strategy.

Its guide, "Run simulations", sets the speed through the CPUs that a client gets, and so the number of Ray workers;
the benchmark tries both ends. Each worker keeps the data as tensors, and one network, from one message to the next.
There is no DataLoader and no evaluation on clients, and logging is down to errors. The engine's polling, every 0.1 s
for messages and again for replies, is as shipped.

`run_simulation` is deprecated in favour of `flwr run`, which starts the same engine behind a SuperLink that stays in
the background. That would only add to the start-up.

Start this through `contender.py`, which keeps Flower and Ray off the network before they are imported.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.clients.job import BATCH, CLIENTS, IN_A_ROUND, RATE, Job, Judge, Network

workers_model = cache(Network)


class Done(Exception):
    """A strategy has no other way to stop early."""


def local_epoch(message: Message, context: Context) -> Message:
    job = Job(message.content["config"]["job"], message.content["config"]["network"])
    model = workers_model(job.network)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, targets = job.epoch_of(context.node_config["partition-id"])
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    for batch in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        optimiser.zero_grad()
        model.loss(*batch).backward()
        optimiser.step()
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(targets)})}
    return Message(RecordDict(reply), reply_to=message)


class CheckedFedAvg(FedAvg):
    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Flower goes on without a client that failed, and such a round would look fast."""
        replies = list(replies)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        if errors or len(replies) != IN_A_ROUND:
            raise RuntimeError(f"only {len(replies) - len(errors)} of {IN_A_ROUND} clients answered: {errors[:1]}")
        return super().aggregate_train(server_round, replies)


def train(job: Job, judge: Judge, processes: int, threads: int) -> None:
    def after_round(number: int, arrays: ArrayRecord) -> None:
        if number and judge.is_done(arrays.to_torch_state_dict()):
            raise Done

    def serve(grid: Grid, context: Context) -> None:
        strategy = CheckedFedAvg(
            fraction_train=IN_A_ROUND / CLIENTS,
            fraction_evaluate=0.0,
            min_train_nodes=IN_A_ROUND,
            min_available_nodes=CLIENTS,
        )
        weights, config = ArrayRecord(job.initial_weights()), ConfigRecord({"job": job.path, "network": job.network})
        with suppress(Done):
            strategy.start(grid, weights, judge.most_rounds, train_config=config, evaluate_fn=after_round)

    logging.getLogger("flwr").setLevel(logging.ERROR)
    server, client = ServerApp(), ClientApp()
    server.main()(serve)
    client.train()(local_epoch)
    ray_options = {
        "address": "local",  # never join a cluster that is running
        "include_dashboard": False,
        "log_to_driver": False,
        "num_cpus": processes * threads,
        "num_gpus": 0,
        "resources": {"TPU": 0},  # on finding one, Ray asks Google's metadata server about it
    }
    backend = {"init_args": ray_options, "client_resources": {"num_cpus": threads, "num_gpus": 0}}
    run_simulation(server, client, CLIENTS, backend_config=backend)
