"""Which rows of a batch belong to which group, arranged for batched matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """Consecutive tiles of `size` rows each. All the rows of a tile are of one group."""

    start: int
    size: int
    groups: Tensor  # the group of each tile

    @property
    def stop(self) -> int:
        return self.start + self.size * len(self.groups)

    def split(self, most_rows: int) -> Iterator["Block"]:
        # A batched product gives each thread whole tiles, so an odd one would leave the others idle.
        first, threads = 0, torch.get_num_threads() if self.groups.is_cpu else 1
        while first < len(self.groups):
            tiles = max(1, min(most_rows // self.size, len(self.groups) - first))
            tiles -= tiles % threads if tiles > threads else 0
            yield Block(self.start + first * self.size, self.size, self.groups[first : first + tiles])
            first += tiles


@dataclass(frozen=True)
class Groups:
    """A batch cut into tiles.

    Where the host knows the groups' sizes, a tile is a whole group and a block holds all the
    groups of one size, largest first. B rows give at most √(2B) blocks, whatever the number of
    groups. Where only the device knows them, there is one block of padded tiles, and a group may
    own several.
    """

    ids: Tensor  # the group of each row
    count: int
    blocks: tuple[Block, ...]
    order: Tensor | None = None  # the batch's row at each place in the tiles; None: as they stand
    filled: Tensor | None = None  # False at the places that are padding; None: tiles are whole groups
    can_branch: bool = False  # a value can be looked at without making the host wait for a device

    def take(self, rows: Tensor, start: int, stop: int) -> Tensor:
        """The rows that stand at places `start` to `stop` of the tiles."""
        if self.order is None:
            return rows[start:stop]
        taken = rows.index_select(0, self.order[start:stop])
        if self.filled is None:
            return taken
        return taken * self.filled[start:stop].view(-1, *[1] * (rows.ndim - 1))

    def add_up(self, rows: Tensor) -> Tensor:
        """The sum of each group's rows."""
        return rows.new_zeros(self.count, *rows.shape[1:]).index_add_(0, self.ids, rows)


def groups_on_host(ids: Tensor, count: int, device: torch.device) -> Groups:
    """Groups from a CPU tensor of group numbers, in any order."""
    sizes = torch.bincount(ids, minlength=count)
    order = torch.argsort(ids - count * sizes[ids], stable=True)
    by_size = torch.argsort(-sizes, stable=True)
    blocks, start, first = [], 0, 0
    for size, run in groupby(sizes[by_size].tolist()):
        tiles = len(list(run))
        if size:
            blocks.append(Block(start, size, by_size[first : first + tiles].to(device, non_blocking=True)))
        start, first = start + size * tiles, first + tiles
    in_place = torch.equal(order, torch.arange(len(ids)))
    return Groups(
        ids.to(device, non_blocking=True),
        count,
        tuple(blocks),
        None if in_place else order.to(device, non_blocking=True),
        can_branch=device.type == "cpu",
    )


@lru_cache(maxsize=256)
def consecutive_groups(sizes: Sequence[int], device: torch.device) -> Groups:
    """Groups that follow one another in the batch."""
    return groups_on_host(torch.repeat_interleave(torch.tensor(sizes)), len(sizes), device)


def groups_on_device(ids: Tensor, count: int) -> Groups:
    """Groups whose sizes the host never learns, at the price of up to 50% padding."""
    rows = len(ids)
    size = -(-rows // (2 * count))
    tiles = torch.arange((rows + count * (size - 1)) // size, device=ids.device)
    sizes = ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))
    tiles_owned = (sizes + size - 1) // size
    last_tile = tiles_owned.cumsum(0)
    owner = torch.searchsorted(last_tile, tiles, right=True).clamp(max=count - 1)
    nth_tile = tiles - (last_tile - tiles_owned)[owner]
    nth_row = nth_tile[:, None] * size + torch.arange(size, device=ids.device)
    place = ((sizes.cumsum(0) - sizes)[owner, None] + nth_row).clamp(max=rows - 1)
    return Groups(
        ids,
        count,
        (Block(0, size, owner),),
        order=torch.argsort(ids, stable=True)[place.flatten()],
        filled=(nth_row < sizes[owner, None]).flatten(),
    )
