"""Which examples of a batch belong to which group, arranged for batched matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """Consecutive groups with `size` rows each, which one batched product serves."""

    groups: range
    size: int
    rows: range | Tensor  # the examples, group after group
    filled: Tensor | None = None  # False where a row only pads a smaller group

    def take(self, values: Tensor) -> Tensor:
        if isinstance(self.rows, range):
            return values[self.rows.start : self.rows.stop]
        return values.index_select(0, self.rows)

    def take_without_padding(self, values: Tensor) -> Tensor:
        """With zeros in the rows that pad."""
        taken = self.take(values)
        return taken if self.filled is None else taken.mul_(self.filled.view(-1, *[1] * (values.ndim - 1)))

    def split(self, max_rows: int, threads: int) -> Iterator["Block"]:
        count = max(1, max_rows // self.size)
        if count >= len(self.groups) and len(self.groups) % threads == 0:
            yield self
            return
        first = 0
        while first < len(self.groups):
            taken = min(count, len(self.groups) - first)
            # A batched product gives each thread whole matrices, so an odd one would leave the others idle.
            taken -= taken % threads if taken > threads else 0
            rows = slice(first * self.size, (first + taken) * self.size)
            filled = None if self.filled is None else self.filled[rows]
            yield Block(self.groups[first : first + taken], self.size, self.rows[rows], filled)
            first += taken


@dataclass(frozen=True)
class Groups:
    """The engine numbers the groups by falling size, so that groups of like size are neighbours."""

    ids: Tensor  # each example's group, in the engine's numbering
    count: int
    sizes: tuple[int, ...] | None = None  # None: only the device knows them
    order: np.ndarray | None = None  # the examples, group after group; None: as they stand
    places: Tensor | None = None  # the caller's number for each group; None: the same
    can_branch: bool = False  # a value can be looked at without making the host wait for a device
    _blocks: dict[tuple[range, int], list[Block]] = field(default_factory=dict, compare=False)

    def add_up(self, rows: Tensor) -> Tensor:
        """The sum of each group's rows."""
        return rows.new_zeros(self.count, *rows.shape[1:]).index_add_(0, self.ids, rows)

    def in_callers_order(self, values: Tensor) -> Tensor:
        return values if self.places is None else torch.empty_like(values).index_copy_(0, self.places, values)

    def in_engines_order(self, values: Tensor) -> Tensor:
        return values if self.places is None else values.index_select(0, self.places)

    def from_group(self, first: int, values: Tensor) -> Tensor:
        """The rows of `values` that belong to this group and the later ones."""
        assert self.sizes is not None
        start = sum(self.sizes[:first])
        return (
            values[start:]
            if self.order is None
            else values.index_select(0, _to_device(self.order[start:], values.device))
        )

    def blocks(self, groups: range, max_padding: int) -> list[Block]:
        """Groups join the block of larger ones where that takes at most `max_padding` more rows.

        Without padding, B examples give at most √(2B) blocks, whatever the number of groups.
        """
        if (groups, max_padding) not in self._blocks:
            self._blocks[groups, max_padding] = list(map(self._block, self._spans(groups, max_padding)))
        return self._blocks[groups, max_padding]

    def _spans(self, groups: range, max_padding: int) -> list[range]:
        assert self.sizes is not None
        spans: list[range] = []
        for size, run in groupby(groups, self.sizes.__getitem__):
            members = list(run)
            if spans and (self.sizes[spans[-1].start] - size) * len(members) <= max_padding:
                spans[-1] = range(spans[-1].start, members[-1] + 1)
            else:
                spans.append(range(members[0], members[-1] + 1))
        return spans

    def _block(self, groups: range) -> Block:
        assert self.sizes is not None
        sizes = np.array(self.sizes[groups.start : groups.stop])
        start, size = sum(self.sizes[: groups.start]), int(sizes[0])
        is_padded = sizes[-1] < size
        if self.order is None and not is_padded:
            return Block(groups, size, range(start, start + size * len(groups)))
        filled = np.arange(size) < sizes[:, None]
        places = ((start + sizes.cumsum() - sizes)[:, None] + np.arange(size) * filled).ravel()
        rows = _to_device(places if self.order is None else self.order[places], self.ids.device)
        return Block(groups, size, rows, _to_device(filled.ravel(), self.ids.device) if is_padded else None)


def groups_on_host(ids: np.ndarray, device: torch.device) -> Groups:
    """From each example's group, in any order. Every number up to the highest must occur."""
    sizes = np.bincount(ids)
    places = np.argsort(-sizes, kind="stable")
    renumbered = np.argsort(places)[ids]
    return Groups(
        _to_device(renumbered, device),
        len(sizes),
        tuple(sizes[places].tolist()),
        None if _is_sorted(renumbered) else np.argsort(renumbered, kind="stable"),
        None if _is_sorted(places) else _to_device(places, device),
        can_branch=device.type == "cpu",
    )


@lru_cache(maxsize=256)
def consecutive_groups(sizes: Sequence[int], device: torch.device) -> Groups:
    """Groups that follow one another in the batch."""
    return groups_on_host(np.repeat(np.arange(len(sizes)), sizes), device)


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
