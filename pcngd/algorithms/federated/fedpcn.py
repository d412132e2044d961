from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.federated import Federated

if TYPE_CHECKING:
    from torch import Tensor


class FedPCN(Federated):
    """Clients send a gradient sum for each class. The server adds them by class, and steps along Σ g_l/‖g_l‖."""

    sends_class_gradients = True

    def server_direction(self, received: Tensor, local_rate: float) -> Tensor:
        from pcngd.gradients.matrix import row_products
        from pcngd.gradients.weighting import unit_length

        norms = row_products(received, received).sqrt()
        return unit_length(norms).to(received.dtype) @ received
