"""Measures of the weights: their size, their spread, and how far they have come."""

import math
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.matrix import row_products
from pcngd.store.measures import Row

BINS = 32
# Overlaps with earlier times are taken over at most this many of the weights, evenly spaced.
MOST_REMEMBERED = 2**16


class WeightMeasures:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.initial = self.previous = self.flat()
        self.spacing = math.ceil(len(self.initial) / MOST_REMEMBERED)
        self.earlier: dict[int, Tensor] = {}  # by step: a measurement's weights, each time that the steps have doubled

    def flat(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])

    def measure(self) -> Row:
        now = self.flat()
        limit = float(now.abs().max())
        return {
            "weights/norm": length(now),
            "weights/distance": length(now - self.initial),
            "weights/overlap_initial": _cosine(now, self.initial),
            "weights/overlap_previous": _cosine(now, self.previous),
            "weights/overlap_steps": list(self.earlier),
            "weights/overlaps": [_cosine(now[:: self.spacing], then) for then in self.earlier.values()],
            "weights/histogram": (now / (limit or 1)).cpu().histc(BINS, -1, 1).long(),
            "weights/histogram_limit": limit,
        }

    def remember(self, step: int) -> None:
        self.previous = self.flat()
        if not self.earlier or step >= 2 * max(self.earlier):
            self.earlier[step] = self.previous[:: self.spacing].clone()

    def state(self) -> dict[str, Any]:
        return {"initial": self.initial, "previous": self.previous, "earlier": self.earlier}

    def restore(self, state: dict[str, Any]) -> None:
        device = self.initial.device
        self.initial, self.previous = state["initial"].to(device), state["previous"].to(device)
        earlier = state.get("earlier", {0: self.initial[:: self.spacing]})
        self.earlier = {step: weights.to(device) for step, weights in earlier.items()}


def length(vector: Tensor) -> float:
    return math.sqrt(row_products(vector[None], vector[None]))


def _cosine(first: Tensor, second: Tensor) -> float | None:
    lengths = length(first) * length(second)
    return float(row_products(first[None], second[None])) / lengths if lengths else None
