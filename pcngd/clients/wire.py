"""What travels from the clients to the server, in one process or between several."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pcngd.clients.compression import Channel
from pcngd.clients.privacy import clipped
from pcngd.clients.work import Results
from pcngd.runs.machine import Machine

LABEL = np.dtype(np.int32)


@dataclass(frozen=True)
class Upload:
    clients: list[int]  # of each message
    labels: np.ndarray  # of each message, where they go by class
    messages: Tensor
    buffers: Tensor  # by client, never compressed

    @property
    def size(self) -> int:
        return self.labels.nbytes + self.messages.nbytes + self.buffers.nbytes


def upload(results: Results, channel: Channel, clip: float | None, key: list[int]) -> Upload:
    vectors = results.vectors
    if clip:
        senders = torch.from_numpy(np.unique(results.clients, return_inverse=True)[1]).to(vectors.device)
        vectors = clipped(vectors, senders, clip)
    streams = list(zip(results.clients, results.classes or [0] * len(vectors), strict=True))
    labels = np.array(results.classes or [], LABEL)
    return Upload(results.clients, labels, channel.send(vectors, streams, key), results.buffers)


def to_server(uploads: Iterable[Upload], machine: Machine) -> Iterable[Upload]:
    """The first process is the server. It reads the processes in their order, however they arrive."""
    if machine.processes == 1:
        return uploads  # one at a time, so that memory does not grow with the clients
    own = [replace(one, messages=one.messages.cpu(), buffers=one.buffers.cpu().clone()) for one in uploads]
    return chain.from_iterable(machine.to_first(own))
