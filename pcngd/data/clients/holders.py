"""Which process holds which client's files, and what the processes work out together without showing an example."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pcngd.data.source import Examples, blocks, places_by_number
from pcngd.machine import Machine

T = TypeVar("T")


@dataclass(frozen=True)
class Moments:
    """Of some columns: how many values each has, their mean, and the sum of their squared distances from it."""

    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Along the first axis. NaN is a gap."""
        count = (~np.isnan(values)).sum(0)
        mean = np.nansum(values, 0) / count.clip(min=1)
        return cls(count, mean, np.nansum(np.square(values - mean), 0))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap**2 * share * self.count)

    def deviation(self, count: Any) -> Any:
        """Over `count` values, of which any further ones lie at the mean. 1 for a column that is constant."""
        deviation = np.sqrt(self.squares / count)
        return np.where(deviation > 1e-12 * np.abs(self.mean), deviation, 1)


@dataclass(frozen=True)
class Holders:
    """Clients' parts are always combined in the clients' order, so the number of processes changes no bit."""

    ranks: np.ndarray  # of the process that holds each client
    machine: Machine

    def own(self) -> list[int]:
        clients: list[int] = np.flatnonzero(self.ranks == self.machine.rank).tolist()
        return clients

    def from_each(self, answer: Callable[[int], T]) -> list[T]:
        """Every client's answer, from the process that holds it."""
        parts = self.machine.share(lambda: {client: answer(client) for client in self.own()})
        return [parts[rank][client] for client, rank in enumerate(self.ranks.tolist())]

    def statistics(self, train: Examples) -> dict[str, list[float]]:
        """Of each channel, or each feature of a row."""

        def by_channel(block: np.ndarray) -> Moments:
            return Moments.of(np.moveaxis(block, 1, -1).reshape(-1, block.shape[1]).astype(float))

        held = self._by_client(train)
        total = sum(self.from_each(lambda client: sum(map(by_channel, blocks(held[client])), Moments())), Moments())
        return {"mean": total.mean.tolist(), "std": total.deviation(total.count).tolist()}

    def fingerprint(self, names: list[str], splits: Mapping[str, Examples]) -> str:
        held = [self._by_client(examples) for examples in splits.values()]

        def digest_of(client: int) -> str:
            digest = hashlib.sha256()
            for examples in (split[client] for split in held):
                digest.update(f"{examples.inputs.dtype}{examples.inputs.shape[1:]}{len(examples.rows)}".encode())
                digest.update(examples.labels.astype("<i8").tobytes())
                for block in blocks(examples):
                    digest.update(np.ascontiguousarray(block).data)
            return digest.hexdigest()

        return hashlib.sha256(json.dumps([names, self.from_each(digest_of)]).encode()).hexdigest()

    def _by_client(self, examples: Examples) -> list[Examples]:
        assert examples.groups is not None
        return list(map(examples.pick, places_by_number(examples.groups, len(self.ranks))))
