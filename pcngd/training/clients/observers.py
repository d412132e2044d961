"""What is noted about the clients for the record. It is no part of the protocol, and counts as no traffic."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.prepare import Data
from pcngd.machine import Machine
from pcngd.training.clients.population import Population
from pcngd.training.clients.work import ClientUpdates

MOST_RECALLS = 4096  # clients times classes


class Spread:
    """How far the clients' models lie from their mean just before they are averaged, and their iterates' sum."""

    def __init__(self, weights: Tensor, shares: dict[int, float], with_iterates: bool) -> None:
        self.shares = shares
        self.squares = weights.new_zeros((), dtype=torch.float64)
        self.total = torch.zeros_like(weights)
        self.iterates = torch.zeros_like(weights) if with_iterates else None

    def watch(self, results: ClientUpdates) -> None:
        self.squares += torch.linalg.vector_norm(results.vectors, dim=1).double().square().sum()
        if results.classes is None:
            self.total += results.vectors.sum(0)
        if self.iterates is not None and results.iterates is not None:
            shares = self.total.new_tensor([self.shares[client] for client in results.clients])
            self.iterates += shares @ results.iterates

    def add_up_over_processes(self, machine: Machine) -> None:
        machine.all_reduce(self.squares, self.total)
        if self.iterates is not None:
            machine.all_reduce(self.iterates)

    def drift(self) -> Tensor:
        """(1/K) Σ ‖x̄ − x_k‖²"""
        count = len(self.shares)
        length_of_mean = torch.linalg.vector_norm(self.total).double() / count
        return (self.squares / count - length_of_mean**2).clamp(min=0)


def client_measures(
    clients: Population, data: Data, correct: dict[str, Tensor], tests_have_clients: bool
) -> dict[str, Any]:
    """Each client's accuracy, and its recall of each class. They are NaN where it has no example."""
    hits = np.zeros(clients.counts.shape)
    np.add.at(hits, (clients.owners, data.splits["train"].labels), correct["train"].numpy())
    accuracy = _ratio(hits.sum(1), clients.sizes)
    measures = {
        "clients/accuracy": accuracy,
        "clients/worst_accuracy": accuracy.nan_to_num(1).min(),
        "clients/recall": _ratio(hits, clients.counts) if hits.size <= MOST_RECALLS else None,
    }
    test_owners = data.splits["test"].groups
    if tests_have_clients and test_owners is not None:
        test_hits = np.bincount(test_owners, correct["test"].numpy(), minlength=len(hits))
        measures["clients/test_accuracy"] = _ratio(test_hits, np.bincount(test_owners, minlength=len(hits)))
    return measures


def _ratio(hits: np.ndarray, examples: np.ndarray) -> Tensor:
    """In torch, which takes 0/0 without a warning."""
    return torch.from_numpy(hits).double() / torch.from_numpy(examples)
