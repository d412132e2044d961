"""What a round asks of the clients, and what they come back with."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pcngd.training.clients.states import ClientStates


@dataclass(frozen=True)
class Task:
    client: int
    rows: np.ndarray  # of the training split, by local step; see `ClientBatches`


@dataclass(frozen=True)
class RoundConfig:
    """The same for all clients. The lists go by local step."""

    round: int
    start: Tensor  # the common weights
    rates: list[float]
    iterate_weights: list[float] | None  # with --average-iterates
    states: ClientStates | None = None


@dataclass(frozen=True)
class Results:
    """Of one client or several. A vector is a client's change of the weights, or its gradient sum for one class."""

    clients: list[int]  # of each vector
    classes: list[int] | None  # of each vector, where they go by class
    vectors: Tensor
    buffers: Tensor  # by client
    iterates: Tensor | None  # by client: the weighted sum of the weights that it stepped from
    state_changes: Tensor | None = None  # by client
