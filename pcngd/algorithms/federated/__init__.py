"""Algorithms for data split over clients: what a client does in a round, and what the server makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pcngd.algorithms import Algorithm
from pcngd.algorithms.federated.options import ClientOptions
from pcngd.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor

ONE_STEP, STEPS, EPOCHS = "one step", "steps", "epochs"


@dataclass(frozen=True)
class Clients:
    """One client at work, or many side by side. The tensors hold all their weights, or those of one parameter."""

    weights: Tensor  # y_k, as they stand, by client first
    start: Tensor  # x, the common model that the round began with
    own_state: Any = None  # with `has_client_state`: c_k, which starts at 0,
    mean_state: Any = None  # and c, the mean of all clients' by data size

    @cached_property
    def state_gap(self) -> Tensor:
        """c − c_k"""
        gap: Tensor = self.mean_state - self.own_state
        return gap


class Federated(Algorithm):
    """Clients step from the common model by --local-rule, and the server steps along their mean change."""

    kind, family = "clients", ClientOptions
    works_for = STEPS  # how long a client works, unless an option says otherwise
    by_size = False  # the clients count by their examples, not equally
    sends_class_gradients = False  # in place of their change of the weights
    has_client_state = False  # a vector like the weights, for each client that has taken part

    def correct(self, clients: Clients, rate: float) -> None:
        """Adds its own term to a local step, in place and entry by entry. The batch's gradient has been taken."""

    def state_change(self, clients: Clients, total_rates: Tensor) -> Tensor:
        """What each client adds to its state after its steps, whose rates add up to `total_rates`."""
        raise NotImplementedError

    def server_direction(self, received: Tensor, local_rate: float) -> Tensor:
        """`received` has the clients' mean change x − y as its one row, or the sum for each class."""
        return received[0] / local_rate

    def local_epochs(self, options: Mapping[str, Any]) -> int | None:
        """None where a round is counted in steps."""
        by_default = self.works_for == EPOCHS and not (options["local_steps"] or options["sync_steps"])
        return options["local_epochs"] or (1 if by_default else None)

    def check(self, others: Mapping[str, Any]) -> None:
        if others["average_iterates"] and (self.sends_class_gradients or self.local_epochs(others)):
            raise BadInput("--average-iterates averages clients that step together; use LocalSGD.")
        if others["noise"] and self.has_client_state:
            raise BadInput(f"--noise would not hide the states that {self.name}'s clients send; use FedAvg or FedProx.")


class MinibatchSGD(Federated):
    """Each client takes one step, and the server takes their plain mean."""

    works_for = ONE_STEP


class LocalSGD(Federated):
    """Each client takes H steps, and the server takes their plain mean. Stich, 2019."""


class FedAvg(Federated):
    """Each client runs E epochs, and the server takes their mean by data size. McMahan et al., 2017."""

    works_for, by_size = EPOCHS, True
