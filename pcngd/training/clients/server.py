"""The server: it combines what the clients sent, and sends out what that changed."""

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
        self.vectors, self.buffers = weights.new_zeros(rows, len(weights)), torch.zeros_like(buffers)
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

    def __init__(self, channel: Channel, buffer_bytes: int, clients: int, machine: Machine) -> None:
        self.channel, self.machine = channel, machine
        self.whole, self.buffer_bytes = channel.length * channel.dtype.itemsize, buffer_bytes
        self.sent = 0  # all messages so far, in bytes
        self.known = np.full(clients, -self.whole)  # `sent` when each client last heard from the server

    def bytes_for(self, clients: np.ndarray) -> np.ndarray:
        missed = self.sent - self.known[clients] if self.channel.codec else np.full(len(clients), self.whole)
        return missed.clip(max=self.whole) + self.buffer_bytes

    def delivered(self, clients: np.ndarray) -> None:
        self.known[clients] = self.sent

    def publish(self, old: Tensor, new: Tensor, buffers: Tensor, key: list[int]) -> tuple[Tensor, Tensor]:
        """The weights and the buffers that all processes go on with. Only the server's arguments count."""

        def encode() -> tuple[Tensor, Tensor]:
            message = self.channel.send((new - old if self.channel.codec else new)[None], [()], key)
            return (message.cpu(), buffers.cpu()) if self.machine.processes > 1 else (message, buffers)

        message, buffers = self.machine.broadcast(encode)
        self.sent += message.nbytes
        received = self.channel.receive(message)[0]
        return old + received if self.channel.codec else received, buffers

    def state(self) -> dict[str, Any]:
        return {"sent": self.sent, "known": torch.from_numpy(self.known), "unsent": self.channel.unsent}

    def restore(self, state: dict[str, Any]) -> None:
        self.sent, self.known, self.channel.unsent = state["sent"], state["known"].numpy(), state["unsent"]
