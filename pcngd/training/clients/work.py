"""What a round asks of the clients, and what they come back with."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.states import ClientStates


@dataclass(frozen=True)
class Task:
    """One client's work in a round."""

    client: int
    key: int  # of its random numbers
    batches: np.ndarray  # a row for each local step: rows of the training split, and then PADDING

    def examples(self) -> np.ndarray:
        """The rows of all its batches, repeats included."""
        examples: np.ndarray = self.batches[self.batches != PADDING]
        return examples


@dataclass(frozen=True)
class RoundConfig:
    """What all clients are told. The lists go by local step."""

    round: int
    start: Tensor  # the common weights
    rates: list[float]
    iterate_weights: list[float] | None  # with --average-iterates
    states: ClientStates | None


@dataclass(frozen=True)
class ClientUpdates:
    """Of one client or several. A vector is a client's change of the weights, or its gradient sum for one class."""

    clients: list[int]  # of each vector
    vectors: Tensor
    buffers: Tensor  # by client
    classes: list[int] | None = None  # of each vector, where they go by class
    iterates: Tensor | None = None  # by client: the weighted sum of the weights that it stepped from
    state_changes: Tensor | None = None  # by client
