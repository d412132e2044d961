"""What is noted about the clients for the record. It is no part of the protocol, and counts as no traffic."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.source import Examples
from pcngd.machine import Machine
from pcngd.training.clients.work import Results

MOST_RECALLS = 4096  # clients times classes


class Spread:
    """How far the clients' models lie from their mean just before they are averaged, and their iterates' sum."""

    def __init__(self, weights: Tensor, shares: dict[int, float], with_iterates: bool) -> None:
        self.shares = shares
        self.squares, self.total = weights.new_zeros((), dtype=torch.float64), torch.zeros_like(weights)
        self.iterates = torch.zeros_like(weights) if with_iterates else weights.new_zeros(0)

    def watch(self, results: Results) -> Results:
        self.squares += torch.linalg.vector_norm(results.vectors, dim=1).double().square().sum()
        if results.classes is None:
            self.total += results.vectors.sum(0)
        if results.iterates is not None:
            self.iterates += self.total.new_tensor([self.shares[one] for one in results.clients]) @ results.iterates
        return results

    def finish(self, machine: Machine) -> None:
        machine.all_reduce(self.squares, self.total, *([self.iterates] if len(self.iterates) else []))

    def drift(self) -> Tensor:
        """(1/K) Σ ‖x̄ − x_k‖²"""
        count = len(self.shares)
        return (self.squares / count - (torch.linalg.vector_norm(self.total).double() / count) ** 2).clamp(min=0)


def by_client(owners: np.ndarray, labels: np.ndarray, correct: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Each client's accuracy, and its recall of each class. NaN where it has no example."""
    cells = owners * shape[1] + labels
    held, hits = (
        torch.from_numpy(np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)).double()
        for weights in (None, correct.numpy())
    )
    return hits.sum(1) / held.sum(1), hits / held


def client_measures(
    owners: np.ndarray, train: Examples, test: Examples | None, correct: dict[str, Tensor], shape: tuple[int, ...]
) -> dict[str, Any]:
    """`test` is given where its examples have clients too."""
    accuracy, recall = by_client(owners, train.labels, correct["train"], shape)
    measures = {
        "clients/accuracy": accuracy,
        "clients/worst_accuracy": accuracy.nan_to_num(1).min(),
        "clients/recall": recall if recall.numel() <= MOST_RECALLS else None,
    }
    if test is not None and test.groups is not None:
        measures["clients/test_accuracy"] = by_client(test.groups, test.labels, correct["test"], shape)[0]
    return measures
