"""Each stacked client's gradient sum for each of its classes, which FedPCN sends."""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np
import torch

from pcngd.training.clients.batches import PADDING
from pcngd.training.clients.stacked_layers import Dense
from pcngd.training.clients.weights import Flat
from pcngd.training.clients.work import ClientUpdates


class ClassSums:
    """Keeps what passed through the linear layers, so that a class's sum over all steps is one product a layer."""

    def __init__(self, layout: Flat, labels: np.ndarray) -> None:
        self.layout = layout
        self.labels = labels
        self.steps: list[list[Dense]] = []

    def note(self, layers: Sequence[Dense]) -> None:
        """Their deltas must be those of the examples' plain losses."""
        self.steps.append([copy(layer) for layer in layers])

    def results(self, clients: Sequence[int], rows: np.ndarray) -> Iterator[ClientUpdates]:
        """`rows` go by step, client and place in the batch."""
        for place, client in enumerate(clients):
            client_rows = rows[:, place].ravel()
            real = np.flatnonzero(client_rows != PADDING)
            classes, counts = np.unique(self.labels[client_rows[real]], return_counts=True)
            sums = self.layout.empty.new_empty(len(classes), sum(self.layout.sizes))
            by_class = torch.from_numpy(real[np.argsort(client_rows[real])]).to(sums.device)  # as the split is sorted
            parts = iter(self.layout.parts(sums))
            for layer_by_step in zip(*self.steps, strict=True):
                inputs = torch.cat([layer.inputs[place] for layer in layer_by_step]).index_select(0, by_class)
                deltas = torch.cat([layer.delta[place] for layer in layer_by_step]).index_select(0, by_class)
                class_inputs = inputs.split(counts.tolist())
                class_deltas = deltas.split(counts.tolist())
                for weight_sum, delta, taken in zip(next(parts), class_deltas, class_inputs, strict=True):
                    torch.mm(delta.T, taken, out=weight_sum)
                if layer_by_step[0].bias is not None:
                    next(parts).copy_(torch.stack([delta.sum(0) for delta in class_deltas]))
            yield ClientUpdates([client] * len(classes), sums, buffers=sums[:1, :0], classes=classes.tolist())
