"""Cuts a batch, sorted by group, into the pieces that one process works through."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate


@dataclass(frozen=True)
class Pack:
    """Whole groups that go through the engine together."""

    rows: range
    groups: range


@dataclass(frozen=True)
class Lone:
    """This process's rows of a group that gets backward passes of its own."""

    rows: range
    group: int


@dataclass(frozen=True)
class Plan:
    rows: range  # this process's share
    packs: tuple[Pack, ...]
    lones: tuple[Lone, ...]
    shared: tuple[int, ...]  # the groups that lie across two or more processes


def share_of(rows: int, rank: int, processes: int) -> range:
    return range(rows * rank // processes, rows * (rank + 1) // processes)


def even_chunks(rows: range, most: int) -> list[range]:
    count = -(-len(rows) // most)
    return [rows[part.start : part.stop] for part in (share_of(len(rows), index, count) for index in range(count))]


@lru_cache(maxsize=256)
def plan(sizes: Sequence[int], most_rows: int, may_pack: bool, rank: int, processes: int) -> Plan:
    """Each process takes an equal run of rows, so at most `processes` − 1 groups are shared."""
    ends, total = accumulate(sizes), sum(sizes)
    mine = share_of(total, rank, processes)
    cuts = [share_of(total, other, processes).start for other in range(1, processes)]
    packs: list[Pack] = []
    lones, shared = [], []
    for group, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        if any(end - size < cut < end for cut in cuts):
            shared.append(group)
        rows = range(max(end - size, mine.start), min(end, mine.stop))
        if not rows:
            continue
        if len(rows) < size or size > most_rows or not may_pack:
            lones.append(Lone(rows, group))
        elif packs and packs[-1].rows.stop == rows.start and len(packs[-1].rows) + size <= most_rows:
            packs[-1] = Pack(range(packs[-1].rows.start, rows.stop), range(packs[-1].groups.start, group + 1))
        else:
            packs.append(Pack(rows, range(group, group + 1)))
    return Plan(mine, tuple(packs), tuple(lones), tuple(shared))
