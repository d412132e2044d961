from pcngd.algorithms.federated import Clients, FedAvg
from pcngd.config.checks import not_negative
from pcngd.config.options import option


class FedProx(FedAvg):
    """FedAvg, with (μ/2)·‖y − x‖² added to each client's loss, where x is the common model and y the client's.

    Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, "Federated Optimization in Heterogeneous Networks", 2020.

    Args:
        prox_mu: μ. At 0 it is FedAvg.

    Example:
        >>> import torch
        >>> clients = Clients(weights=torch.tensor([[1.0]]), start=torch.tensor([0.0]))
        >>> FedProx(prox_mu=2).correct(clients, rate=0.1)
        >>> clients.weights
        tensor([[0.8000]])
    """

    prox_mu: float = option(
        0.01, "the strength μ with which FedProx pulls a client towards the common model", not_negative, tuned=True
    )

    def correct(self, clients: Clients, rate: float) -> None:
        # torch refuses a share beyond fp32. Any above 2 diverges.
        clients.weights.lerp_(clients.start, min(rate * self.prox_mu, 1e38))
