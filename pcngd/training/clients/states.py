"""A vector for each client that has taken part, and their mean on the server, as SCAFFOLD's control variates."""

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
        self.shares, self.machine = sizes / sizes.sum(), machine
        self.own: dict[int, Tensor] = {}  # of this process's clients, in the host's memory
        self.mean = torch.zeros_like(weights)  # only the server's counts
        self.published = torch.zeros_like(weights)  # as the clients have received it
        self.uplink = Channel(options.compress, weights, tracks=True)
        self.downlink = Downlink(Channel(options.compress_down, weights, tracks=True), 0, len(sizes), machine)

    def of(self, clients: Sequence[int]) -> Tensor:
        zeros = torch.zeros_like(self.mean, device="cpu")
        return torch.stack([self.own.get(client, zeros) for client in clients]).to(self.mean.device)

    def send(self, clients: Sequence[int], changes: Tensor, key: list[int]) -> Tensor:
        messages = self.uplink.send(changes, [(client,) for client in clients], key)
        for client, change in zip(clients, self.uplink.receive(messages).cpu(), strict=True):
            self.own[client] = self.own[client].add_(change) if client in self.own else change.clone()
        return messages

    def receive(self, clients: Sequence[int], messages: Tensor) -> None:
        self.mean.addmv_(self.uplink.receive(messages).T, self.mean.new_tensor(self.shares[list(clients)]))

    def publish(self, key: list[int]) -> None:
        self.published, _ = self.downlink.publish(self.published, self.mean.clone(), self.mean[:0], key)

    def state(self) -> dict[str, Any]:
        own = {client: state for part in self.machine.gather(self.own) for client, state in part.items()}
        return {"own": own, "mean": self.mean, "published": self.published, "downlink": self.downlink.state()}

    def restore(self, state: dict[str, Any], is_here: np.ndarray) -> None:
        self.own = {client: vector for client, vector in state["own"].items() if is_here[client]}
        self.mean, self.published = (state[key].to(self.mean.device) for key in ("mean", "published"))
        self.downlink.restore(state["downlink"])
