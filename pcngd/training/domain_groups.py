"""The training set by domain, or by class and domain; and what runs on domains add to their folders."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.domains import groups_of
from pcngd.data.on_device import Split
from pcngd.data.prepare import Data


class Regrouped(Split):
    """A split in the order of other groups than its classes. It copies no input."""

    def __init__(self, split: Split, groups: np.ndarray) -> None:
        order = np.argsort(groups, kind="stable")
        self.split = split
        self.order = torch.from_numpy(order).to(split.targets.device)
        self.examples = split.examples.pick(order)
        self.targets = split.targets[self.order]
        self.counts = np.bincount(groups).tolist()

    def take(self, rows: Tensor | range) -> tuple[Tensor, Tensor]:
        if isinstance(rows, range):
            return self.split.take(self.order[rows.start : rows.stop])
        return self.split.take(self.order[rows])


def domain_names(data: Data, split: str) -> list[str]:
    return [data.group_names[number] for number in data.domains[split]]


def training_domains(data: Data) -> np.ndarray:
    """Each training example's domain, by its place in --train-domains."""
    places = np.zeros(len(data.group_names), np.int64)
    places[data.domains["train"]] = np.arange(len(data.domains["train"]))
    return places[groups_of(data.splits["train"])]


def training_groups(data: Data, by_class_too: bool) -> tuple[np.ndarray, list[str]]:
    """Each training example's group, and their names. The largest comes first; empty ones are left out."""
    groups = training_domains(data)
    names = domain_names(data, "train")
    if by_class_too:
        groups = data.splits["train"].labels * len(names) + groups
        names = [f"{label} in {domain}" for label in data.names for domain in names]
    counts = np.bincount(groups)
    order = np.argsort(-counts, kind="stable")
    return np.argsort(order)[groups], [names[number] for number in order if counts[number]]


def domain_config(data: Data) -> dict[str, Any]:
    return {
        "train_domain_names": domain_names(data, "train"),
        "test_domain_names": domain_names(data, "test"),
        "train_domain_counts": np.bincount(training_domains(data)).tolist(),
    }


def domain_accuracies(data: Data, correct: dict[str, Tensor]) -> dict[str, Tensor]:
    """NaN for a domain that has no example in a split."""
    accuracies = {}
    for split, listed in data.domains.items():
        domains = torch.from_numpy(groups_of(data.splits[split]))
        by_domain = [correct[split][domains == domain].double().mean() for domain in listed]
        accuracies[f"{split}/domain_accuracy"] = torch.stack(by_domain)
    return accuracies
