from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.federated import Clients, FedAvg

if TYPE_CHECKING:
    from torch import Tensor


class Scaffold(FedAvg):
    """A local step follows g + c − c_k, and then c_k ← c_k − c + (x − y)/Σ η. Karimireddy et al., 2020."""

    has_client_state = True

    def correct(self, clients: Clients, rate: float) -> None:
        clients.weights.sub_(clients.state_gap, alpha=rate)

    def state_change(self, clients: Clients, total_rates: Tensor) -> Tensor:
        return (clients.start - clients.weights).div_(total_rates).sub_(clients.mean_state)
