"""Each stacked client's gradient sum for each of its classes, which FedPCN sends."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.stacked_layers import Dense
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import Results


class ClassSums:
    """Keeps what passed through the linear layers, so that a class's sum over all steps is one product a layer."""

    def __init__(self, layout: Flat, labels: np.ndarray) -> None:
        self.layout, self.labels = layout, labels
        self.steps: list[list[tuple[Dense, Tensor]]] = []  # each layer, with the delta of the examples' plain losses

    def note(self, layers: Sequence[Dense], factors: Tensor) -> None:
        self.steps.append([(layer, layer.delta / factors[..., None]) for layer in layers])

    def results(self, clients: Sequence[int], rows: np.ndarray) -> Iterator[Results]:
        """`rows` go by step, client and place in the batch."""
        for place, client in enumerate(clients):
            own = rows[:, place].ravel()
            real = np.flatnonzero(own != PADDING)
            classes, sizes = (values.tolist() for values in np.unique(self.labels[own[real]], return_counts=True))
            sums = self.layout.empty.new_empty(len(classes), self.layout.size)
            by_class = torch.from_numpy(real[np.argsort(own[real])]).to(sums.device)  # the split is sorted by class
            parts = iter(self.layout.parts(sums))
            for steps in zip(*self.steps, strict=True):
                inputs = torch.cat([layer.inputs[place] for layer, _ in steps]).index_select(0, by_class).split(sizes)
                deltas = torch.cat([delta[place] for _, delta in steps]).index_select(0, by_class).split(sizes)
                for weight, delta, taken in zip(next(parts), deltas, inputs, strict=True):
                    torch.mm(delta.T, taken, out=weight)
                if steps[0][0].bias is not None:
                    next(parts).copy_(torch.stack([delta.sum(0) for delta in deltas]))
            yield Results([client] * len(classes), classes, sums, sums[:1, :0], None)
