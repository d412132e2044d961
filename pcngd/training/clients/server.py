"""The server: it combines what the clients sent, and sends out what that changed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.machine import Machine
from pcngd.training.clients.compression import Channel
from pcngd.training.clients.messages import Upload


class Totals:
    """The weighted sums of a round's uploads. `vectors` has one row, or one for each class."""

    def __init__(self, rows: int, weights: Tensor, buffers: Tensor) -> None:
        self.vectors = weights.new_zeros(rows, len(weights))
        self.buffers = torch.zeros_like(buffers)
        self.bytes = 0

    def add(self, upload: Upload, channel: Channel, shares: dict[int, float]) -> None:
        factors = self.vectors.new_tensor([shares[client] for client in upload.clients])
        vectors = channel.receive(upload.messages)
        if len(upload.labels):  # from one client
            labels = torch.from_numpy(upload.labels).to(vectors.device)
            self.vectors.index_add_(0, labels, vectors, alpha=shares[upload.clients[0]])
        else:
            self.vectors[0].addmv_(vectors.T, factors)
        self.buffers += factors[: len(upload.buffers)] @ upload.buffers.to(vectors.device)
        self.bytes += upload.size


class Downlink:
    """With a codec, the server sends the change of the weights, and itself keeps to what was decoded.

    A client that has missed rounds gets their messages, or the whole model if that is shorter.
    """

    def __init__(self, channel: Channel, clients: int, machine: Machine) -> None:
        self.channel = channel
        self.machine = machine
        self.whole_bytes = channel.length * channel.dtype.itemsize  # of the vector without a codec
        self.sent = 0  # all messages so far, in bytes
        self.known = np.full(clients, -self.whole_bytes)  # `sent` when each client last heard from the server

    def bytes_for(self, clients: np.ndarray) -> np.ndarray:
        if self.channel.codec is None:
            return np.full(len(clients), self.whole_bytes)
        missed: np.ndarray = self.sent - self.known[clients]
        return missed.clip(max=self.whole_bytes)

    def delivered(self, clients: np.ndarray) -> None:
        if self.channel.codec:  # otherwise a private run's checkpoint would say, for no use, who was drawn
            self.known[clients] = self.sent

    def publish(self, old: Tensor, new: Tensor, key: list[int]) -> Tensor:
        """The vector that all processes go on with. Only the server's `new` counts."""
        if self.channel.codec is None:
            return self._sent(new, key)
        return old + self._sent(new - old, key)

    def state(self) -> dict[str, Any]:
        return {"sent": self.sent, "known": torch.from_numpy(self.known), "unsent": self.channel.unsent}

    def restore(self, state: dict[str, Any]) -> None:
        self.sent = state["sent"]
        self.known = state["known"].numpy()
        self.channel.unsent = state["unsent"]

    def _sent(self, vector: Tensor, key: list[int]) -> Tensor:
        """The vector as it is received."""
        message = from_server(lambda: self.channel.send(vector[None], [()], key), self.machine)
        self.sent += message.nbytes
        return self.channel.receive(message)[0]


def from_server(make: Callable[[], Tensor], machine: Machine) -> Tensor:
    """Only the first process calls `make`. Between processes, its tensor travels in the host's memory."""
    if machine.processes == 1:
        return make()
    return machine.broadcast(lambda: make().cpu())
