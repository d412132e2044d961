"""The weighted mean of all iterates, which the theory of Local SGD is about (Stich, 2019)."""

from typing import Any

from torch import Tensor


class IterateAverage:
    """Σ (a + t)² x̄_t / Σ (a + t)² over t < T, where x̄_t is the clients' mean. The network shows this mean."""

    def __init__(self, weights: Tensor, shift: int) -> None:
        self.common = weights  # what the clients go on from
        self.mean = weights
        self.shift = shift  # a
        self.total = 0.0  # the denominator

    def weights_of(self, steps: range) -> list[float]:
        """The steps' shares of the mean, once they are in it."""
        total = self._total_after(steps)
        return [(self.shift + step) ** 2 / total for step in steps]

    def advance(self, steps: range, weighted_iterates: Tensor | None, common: Tensor) -> None:
        """`weighted_iterates` is None where no client answered, and the weights stood still."""
        total = self._total_after(steps)
        old_share = self.total / total
        if weighted_iterates is None:
            weighted_iterates = self.common * (1 - old_share)
        self.mean = self.mean * old_share + weighted_iterates
        self.common = common
        self.total = total

    def state(self) -> dict[str, Any]:
        return {"common": self.common, "mean": self.mean, "total": self.total}

    def restore(self, state: dict[str, Any]) -> None:
        self.common = state["common"].to(self.mean.device)
        self.mean = state["mean"].to(self.mean.device)
        self.total = state["total"]

    def _total_after(self, steps: range) -> float:
        return self.total + sum((self.shift + step) ** 2 for step in steps)
