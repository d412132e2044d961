"""Algorithms for data split over clients: what a client does in a round, and what the server makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pcngd.algorithms import Algorithm
from pcngd.algorithms.federated.options import ClientOptions, no_epsilon
from pcngd.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor

# How long a client works, unless an option says otherwise.
ONE_STEP = "one step"
STEPS = "steps"
EPOCHS = "epochs"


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

    kind = "clients"
    family = ClientOptions
    works_for = STEPS
    by_size = False  # the clients count by their examples, not equally
    sends_class_gradients = False  # in place of their change of the weights
    has_client_state = False  # a vector like the weights, for each client that has taken part

    def correct(self, clients: Clients, rate: float) -> None:
        """Adds its own term to a local step, in place and entry by entry. The batch's gradient has been taken."""

    def state_change(self, clients: Clients, total_rates: Tensor) -> Tensor:
        """What each client adds to its state after its steps, whose rates add up to `total_rates`."""
        raise NotImplementedError

    def server_direction(self, received: Tensor, local_rate: float) -> Tensor:
        """The server's direction. `received` has one row, which is the clients' mean change x − y."""
        return received[0] / local_rate

    def direction_from_classes(self, sums: Tensor, sizes: Tensor) -> Tensor:
        """The server's direction with `sends_class_gradients`, from each class's gradient sum and examples."""
        raise NotImplementedError

    def local_epochs(self, options: Mapping[str, Any]) -> int | None:
        """None where a round is counted in steps."""
        epochs: int | None = options["local_epochs"]
        if self.works_for == EPOCHS and not (epochs or options["local_steps"] or options["sync_steps"]):
            return 1
        return epochs

    def check(self, others: Mapping[str, Any]) -> None:
        if others["average_iterates"] and (self.sends_class_gradients or self.local_epochs(others)):
            raise BadInput("--average-iterates averages clients that step together; use LocalSGD.")
        if others["noise"] and self.has_client_state:
            raise BadInput(f"--noise would not hide the states that {self.name}'s clients send; use FedAvg or FedProx.")
        if others["private"] and not self.local_epochs(others):
            cause = "the steps in an epoch depend on the clients' sizes"
            if others["rounds"] is None and others["steps"] is None and not others["sync_steps"]:
                raise no_epsilon(cause, "give the budget as --rounds")
            if others["schedule"] == "decades":
                raise no_epsilon(cause, "choose another --schedule than decades")


class MinibatchSGD(Federated):
    """x ← x − η·(1/K) Σ_k g_k, where g_k is client k's gradient on one batch. It is LocalSGD with one local step."""

    works_for = ONE_STEP


class LocalSGD(Federated):
    """x ← (1/K) Σ_k y_k, where y_k is client k's model after `--local-steps` steps from the common model x.

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.
    """


class FedAvg(Federated):
    """x ← Σ_k n_k·y_k / Σ_k n_k, where client k has n_k examples, and y_k is its model after `--local-epochs` from x.

    McMahan, Moore, Ramage, Hampson and Agüera y Arcas, "Communication-Efficient Learning of Deep Networks from
    Decentralized Data", 2017.

    Subclass it for an algorithm of your own, and put the class in `CodeBlocks.RULES`. Declare its options with
    `CodeBlocks.option`. What it keeps in its attributes is saved with each checkpoint. You can override:

    - `correct(clients, rate)`, to add a term to each local step. It changes `clients.weights` in place, and
      `clients.start` is the common model. They hold one parameter at a time, so it must work entry by entry.
    - `server_direction(received, local_rate)`, to change how the server steps along the clients' mean change.
    - `state_change(clients, total_rates)`, with `has_client_state = True`, to keep a vector for each client.

    Example:
        A server that steps along the sign of the mean change:

        >>> import torch
        >>> class SignAvg(FedAvg):
        ...     def server_direction(self, received, local_rate):
        ...         return received[0].sign()
        >>> SignAvg().server_direction(torch.tensor([[0.3, -0.02]]), local_rate=0.1)
        tensor([ 1., -1.])
    """

    works_for = EPOCHS
    by_size = True
