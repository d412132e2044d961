"""Which examples of a batch belong to which group, arranged for batched matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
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
            if taken > threads:  # a batched product gives each thread whole matrices, so none may be left over
                taken -= taken % threads
            rows = slice(first * self.size, (first + taken) * self.size)
            filled = None if self.filled is None else self.filled[rows]
            yield Block(self.groups[first : first + taken], self.size, self.rows[rows], filled)
            first += taken


@dataclass(frozen=True, eq=False)
class Groups:
    """The engine numbers the groups by falling size, so that groups of like size are neighbours."""

    ids: Tensor  # each example's group, in the engine's numbering
    ids_on_host: np.ndarray
    count: int
    sizes: tuple[int, ...]
    places: Tensor | None  # the caller's number for each group; None: the same
    can_branch: bool  # a value can be looked at without making the host wait for a device
    _blocks: dict[tuple[range, int], list[Block]] = field(default_factory=dict)

    @cached_property
    def order(self) -> np.ndarray | None:
        """The examples, group after group, or None if they stand so already."""
        ids = self.ids_on_host
        return None if (ids[1:] >= ids[:-1]).all() else ids.argsort(kind="stable")

    def add_up(self, rows: Tensor) -> Tensor:
        """The sum of each group's rows."""
        return rows.new_zeros(self.count, *rows.shape[1:]).index_add_(0, self.ids, rows)

    def in_callers_order(self, values: Tensor) -> Tensor:
        return values if self.places is None else values.index_copy(0, self.places, values)

    def in_engines_order(self, values: Tensor) -> Tensor:
        return values if self.places is None else values.index_select(0, self.places)

    def from_group(self, first: int, values: Tensor) -> Tensor:
        """The rows of `values` that belong to this group and the later ones."""
        start = sum(self.sizes[:first])
        if self.order is None:
            return values[start:]
        return values.index_select(0, _to_device(self.order[start:], values.device))

    def blocks(self, groups: range, max_padding: int) -> list[Block]:
        """Groups join the block of larger ones where that takes at most `max_padding` more rows.

        Without padding, B examples give at most √(2B) blocks, whatever the number of groups.
        """
        if (groups, max_padding) not in self._blocks:
            self._blocks[groups, max_padding] = list(map(self._block, self._spans(groups, max_padding)))
        return self._blocks[groups, max_padding]

    def _spans(self, groups: range, max_padding: int) -> list[range]:
        spans: list[range] = []
        for size, run in groupby(groups, self.sizes.__getitem__):
            members = list(run)
            if spans and (self.sizes[spans[-1].start] - size) * len(members) <= max_padding:
                spans[-1] = range(spans[-1].start, members[-1] + 1)
            else:
                spans.append(range(members[0], members[-1] + 1))
        return spans

    def _block(self, groups: range) -> Block:
        start = sum(self.sizes[: groups.start])
        size = self.sizes[groups.start]
        device = self.ids.device
        if self.sizes[groups.stop - 1] == size:
            rows = range(start, start + size * len(groups))
            if self.order is None:
                return Block(groups, size, rows)
            return Block(groups, size, _to_device(self.order[rows.start : rows.stop], device))
        sizes = np.array(self.sizes[groups.start : groups.stop])
        filled = np.arange(size) < sizes[:, None]
        first_places = start + sizes.cumsum() - sizes
        places = (first_places[:, None] + np.arange(size) * filled).ravel()
        examples = places if self.order is None else self.order[places]
        return Block(groups, size, _to_device(examples, device), _to_device(filled.ravel(), device))


def groups_on_host(ids: np.ndarray, device: torch.device) -> Groups:
    """From each example's group, in any order. Every number up to the highest must occur."""
    sizes = np.bincount(ids)
    # Groups of one example are numbered as they stand, so that no layer's rows have to be sorted.
    places = ids.astype(np.int64) if len(sizes) == len(ids) else (-sizes).argsort(kind="stable")
    renumbered = places.argsort()[ids]
    is_same_order = places.tolist() == list(range(len(places)))
    return Groups(
        ids=_to_device(renumbered, device),
        ids_on_host=renumbered,
        count=len(sizes),
        sizes=tuple(sizes[places].tolist()),
        places=None if is_same_order else _to_device(places, device),
        can_branch=device.type == "cpu",
    )


@lru_cache(maxsize=256)
def consecutive_groups(sizes: Sequence[int], device: torch.device) -> Groups:
    """Groups that follow one another in the batch."""
    return groups_on_host(np.repeat(np.arange(len(sizes)), sizes), device)


def _to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
