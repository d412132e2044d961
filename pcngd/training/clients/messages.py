"""What travels from the clients to the server, in one process or between several."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from pcngd.machine import Machine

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

    def on_host(self) -> "Upload":
        buffers = self.buffers.cpu().clone()  # a view would travel with all of its storage
        return Upload(self.clients, self.labels, self.messages.cpu(), buffers, self.state_messages.cpu())


def to_server(uploads: Iterable[Upload], machine: Machine) -> Iterable[Upload]:
    """The first process is the server. It reads the processes in their order, however they arrive."""
    if machine.processes == 1:
        return uploads  # one at a time, so that memory does not grow with the clients
    return chain.from_iterable(machine.gather([upload.on_host() for upload in uploads]))
