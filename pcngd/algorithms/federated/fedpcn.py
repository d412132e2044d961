from __future__ import annotations

from typing import TYPE_CHECKING

from pcngd.algorithms.federated import Federated

if TYPE_CHECKING:
    from torch import Tensor

    from pcngd.gradients.weighting import Weighting


class FedPCN(Federated):
    """Per-class normalisation across clients: d = Σ_l g_l / ‖g_l‖, where g_l is summed over all clients that answer.

    Each client sends the sum of its gradients for each class that it trained on. With one local step on all of each
    client's examples, this is PCNGD (Francazi, Baity-Jesi and Lucchi, 2023), however the classes are spread.

    Args:
        weights: The formula for each class's weight. `CodeBlocks.RULES` gives it `unit_norm`.

    Example:
        >>> import torch
        >>> server = FedPCN(lambda groups: 1 / groups.norms)
        >>> server.direction_from_classes(torch.tensor([[30.0, 0.0], [0.0, 0.5]]), torch.tensor([90, 2]))
        tensor([1., 1.])
    """

    sends_class_gradients = True

    def __init__(self, weights: Weighting) -> None:
        super().__init__()
        self.weights = weights

    def direction_from_classes(self, sums: Tensor, sizes: Tensor) -> Tensor:
        from pcngd.gradients.matrix import GradientMatrix
        from pcngd.gradients.weighting import weights_from

        present = sizes.nonzero().flatten()  # on the host, which then does not wait for the device
        present_sizes = sizes[present].to(sums.device, non_blocking=True)
        present = present.to(sums.device, non_blocking=True)
        weights = weights_from(self.weights, GradientMatrix(sums, []), present, present, present_sizes, sums.dtype)
        return weights.to(sums.dtype) @ sums
