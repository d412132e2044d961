"""A vector for each client that has taken part, and their mean on the server, as SCAFFOLD's control variates."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.algorithms.federated.options import ClientOptions
from pcngd.machine import Machine
from pcngd.training.clients.compression import Channel
from pcngd.training.clients.server import Downlink


class ClientStates:
    """A client moves its state by what the server decodes. So `mean` is the mean of all states, under any codec."""

    def __init__(self, options: ClientOptions, sizes: np.ndarray, weights: Tensor, machine: Machine) -> None:
        self.shares = sizes / sizes.sum()
        self.machine = machine
        self.by_client: dict[int, Tensor] = {}  # of this process's clients, in the host's memory
        self.mean = torch.zeros_like(weights)  # only the server's counts
        self.published = torch.zeros_like(weights)  # the mean, as the clients have received it
        self.uplink = Channel(options.compress, weights, tracks=True)
        self.downlink = Downlink(Channel(options.compress_down, weights, tracks=True), len(sizes), machine)

    def of(self, clients: Sequence[int]) -> Tensor:
        zeros = torch.zeros_like(self.mean, device="cpu")
        return torch.stack([self.by_client.get(client, zeros) for client in clients]).to(self.mean.device)

    def send(self, clients: Sequence[int], changes: Tensor, key: list[int]) -> Tensor:
        messages = self.uplink.send(changes, [(client,) for client in clients], key)
        for client, change in zip(clients, self.uplink.receive(messages).cpu(), strict=True):
            if client in self.by_client:
                self.by_client[client] += change
            else:
                self.by_client[client] = change.clone()
        return messages

    def receive(self, clients: Sequence[int], messages: Tensor) -> None:
        shares = self.mean.new_tensor(self.shares[list(clients)])
        self.mean.addmv_(self.uplink.receive(messages).T, shares)

    def publish(self, key: list[int]) -> None:
        self.published = self.downlink.publish(self.published, self.mean.clone(), key)

    def state(self) -> dict[str, Any]:
        return {
            "own": dict(ChainMap(*self.machine.gather(self.by_client))),
            "mean": self.mean,
            "published": self.published,
            "downlink": self.downlink.state(),
        }

    def restore(self, state: dict[str, Any], is_here: np.ndarray) -> None:
        self.by_client = {client: vector for client, vector in state["own"].items() if is_here[client]}
        self.mean = state["mean"].to(self.mean.device)
        self.published = state["published"].to(self.mean.device)
        self.downlink.restore(state["downlink"])
