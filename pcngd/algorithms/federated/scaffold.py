from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.federated import Clients, FedAvg

if TYPE_CHECKING:
    from torch import Tensor


class Scaffold(FedAvg):
    """FedAvg, where a local step follows g + c − c_k, and after the round c_k ← c_k − c + (x − y)/Σ η.

    Here x is the common model, y the client's, c_k the client's control variate, and c the mean of all clients' c_k by
    data size. Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.

    Example:
        >>> import torch
        >>> clients = Clients(torch.tensor([[0.5]]), torch.ones(1), torch.zeros(1, 1), mean_state=torch.ones(1))
        >>> Scaffold().state_change(clients, total_rates=torch.tensor([[0.1]]))
        tensor([[4.]])
    """

    has_client_state = True

    def correct(self, clients: Clients, rate: float) -> None:
        clients.weights.sub_(clients.state_gap, alpha=rate)

    def state_change(self, clients: Clients, total_rates: Tensor) -> Tensor:
        return (clients.start - clients.weights).div_(total_rates).sub_(clients.mean_state)
