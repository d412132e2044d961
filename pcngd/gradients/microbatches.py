"""Cuts a batch, sorted by group, into the forward passes that one process works through."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import ceil


@dataclass(frozen=True)
class Chunk:
    """Whole groups that go through the engine together, or this process's rows of a single group."""

    rows: range
    groups: range


@dataclass(frozen=True)
class ChunkPlan:
    rows: range  # this process's share
    together: tuple[Chunk, ...]
    alone: tuple[Chunk, ...]  # groups that get ordinary backward passes, in chunks
    shared: tuple[int, ...]  # the groups that lie across two or more processes


def share_of(rows: int, rank: int, processes: int) -> range:
    return range(rows * rank // processes, rows * (rank + 1) // processes)


def even_chunks(rows: range, max_rows: int) -> list[range]:
    count = ceil(len(rows) / max_rows)
    return [rows[part.start : part.stop] for part in (share_of(len(rows), index, count) for index in range(count))]


@lru_cache(maxsize=256)
def plan(sizes: Sequence[int], max_rows: int, may_join: bool, rank: int, processes: int) -> ChunkPlan:
    """Each process takes an equal run of rows, so at most `processes` − 1 groups are shared."""
    total = sum(sizes)
    local_rows = share_of(total, rank, processes)
    cuts = [share_of(total, other, processes).start for other in range(1, processes)]
    together: list[Chunk] = []
    alone = []
    shared = []
    for group, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        if any(end - size < cut < end for cut in cuts):
            shared.append(group)
        rows = range(max(end - size, local_rows.start), min(end, local_rows.stop))
        if not rows:
            continue
        last = together[-1] if together else None
        if len(rows) < size or size > max_rows or not may_join:
            alone.append(Chunk(rows, range(group, group + 1)))
        elif last and last.rows.stop == rows.start and len(last.rows) + size <= max_rows:
            together[-1] = Chunk(range(last.rows.start, rows.stop), range(last.groups.start, group + 1))
        else:
            together.append(Chunk(rows, range(group, group + 1)))
    return ChunkPlan(local_rows, tuple(together), tuple(alone), tuple(shared))
