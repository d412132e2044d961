from pcngd.algorithms.federated import Clients, FedAvg
from pcngd.config.checks import not_negative
from pcngd.config.options import option


class FedProx(FedAvg):
    """FedAvg, with (μ/2)·‖y − x‖² added to each client's loss. Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, 2020."""

    prox_mu: float = option(0.01, "FedProx: μ, the pull towards the common model", not_negative, tuned=True)

    def correct(self, clients: Clients, rate: float) -> None:
        # torch refuses a share beyond fp32. Any above 2 diverges.
        clients.weights.lerp_(clients.start, min(rate * self.prox_mu, 1e38))
