"""What travels from the clients to the server, in one process or between several."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pcngd.machine import Machine
from pcngd.training.clients.compression import Channel
from pcngd.training.clients.privacy import clipped

LABEL = np.dtype(np.int32)


@dataclass(frozen=True)
class Upload:
    clients: list[int]  # of each message
    labels: np.ndarray  # of each message, where they go by class
    messages: Tensor
    buffers: Tensor  # by client, never compressed
    state_messages: Tensor  # by client; empty unless the algorithm has client states

    @property
    def size(self) -> int:
        return self.labels.nbytes + self.messages.nbytes + self.buffers.nbytes + self.state_messages.nbytes


def encoded(
    clients: list[int], classes: list[int] | None, vectors: Tensor, channel: Channel, clip: float | None, key: list[int]
) -> Tensor:
    if clip:
        senders = torch.from_numpy(np.unique(clients, return_inverse=True)[1]).to(vectors.device)
        vectors = clipped(vectors, senders, clip)
    return channel.send(vectors, list(zip(clients, classes or [0] * len(vectors), strict=True)), key)


def to_server(uploads: Iterable[Upload], machine: Machine) -> Iterable[Upload]:
    """The first process is the server. It reads the processes in their order, however they arrive."""
    if machine.processes == 1:
        return uploads  # one at a time, so that memory does not grow with the clients
    own = [
        replace(
            one, messages=one.messages.cpu(), buffers=one.buffers.cpu().clone(), state_messages=one.state_messages.cpu()
        )
        for one in uploads
    ]
    return chain.from_iterable(machine.gather(own))
