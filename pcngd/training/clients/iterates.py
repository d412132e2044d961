"""The weighted mean of all iterates, which the theory of Local SGD is about (Stich, 2019)."""

from typing import Any

from torch import Tensor


class IterateAverage:
    """Σ (a + t)² x̄_t / Σ (a + t)² over t < T, where x̄_t is the clients' mean. The network shows this mean."""

    def __init__(self, weights: Tensor, shift: int) -> None:
        self.common, self.mean = weights, weights  # `common` is what the clients go on from
        self.shift, self.total = shift, 0.0

    def weights_of(self, steps: range) -> list[float]:
        """The steps' shares of the mean, once they are in it."""
        total = self._total_after(steps)
        return [(self.shift + step) ** 2 / total for step in steps]

    def advance(self, steps: range, weighted_iterates: Tensor | None, common: Tensor) -> None:
        """`weighted_iterates` is None where no client answered, and the weights stood still."""
        total = self._total_after(steps)
        new = self.common * (1 - self.total / total) if weighted_iterates is None else weighted_iterates
        self.mean, self.common, self.total = self.mean * (self.total / total) + new, common, total

    def state(self) -> dict[str, Any]:
        return {"common": self.common, "mean": self.mean, "total": self.total}

    def restore(self, state: dict[str, Any]) -> None:
        self.common, self.mean = (state[key].to(self.mean.device) for key in ("common", "mean"))
        self.total = state["total"]

    def _total_after(self, steps: range) -> float:
        return self.total + sum((self.shift + step) ** 2 for step in steps)
