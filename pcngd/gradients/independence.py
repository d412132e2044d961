"""Finds out at which layers row i of the output gradient comes from example i alone.

The fast rules need that, and a layer's type cannot tell: any line of a `forward` can mix examples
or move the batch to another dimension. So NaN is sent back from some examples' losses, and must
reach no other example's rows. NaN also passes a gate whose weight is zero for now.
"""

from collections.abc import Hashable
from itertools import combinations, count, islice
from math import comb
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pcngd.gradients.groups import Groups
from pcngd.gradients.routing import gates_held_open, moves_rows
from pcngd.gradients.tape import Graph

MOST_GRAPHS = 64
# A verdict on this many examples holds for any batch; one on fewer, for up to twice as many.
CONVINCING = 37

# By model and kind of graph: the size of the batch that was probed, and each tap's verdict.
_verdicts: WeakKeyDictionary[nn.Module, dict[Hashable, tuple[int, list[bool]]]] = WeakKeyDictionary()


def independent_taps(model: nn.Module, losses: Tensor, graph: Graph, groups: Groups) -> list[bool]:
    """One verdict for each of `graph.taps`. Probing costs a few backward passes, once for each kind of graph."""
    examples = len(losses)
    if not graph.taps or losses.is_meta:
        return [True] * len(graph.taps)
    if any(map(moves_rows, graph.nodes)):
        return _probe(losses, graph, groups.ids, groups.count)
    kind = (
        tuple(node.name() for node in graph.nodes),
        tuple(tuple((size == 1, size == examples) for size in tap.shape) for tap in graph.taps),
    )
    known = _verdicts.setdefault(model, {})
    if kind in known and known[kind][0] >= min(CONVINCING, (examples + 1) / 2):
        return known[kind][1]
    verdicts = _probe(losses, graph, torch.arange(examples, device=losses.device), examples)
    if losses.isfinite().all():
        if len(known) >= MOST_GRAPHS:
            known.clear()
        known[kind] = examples, verdicts
    return verdicts


def _probe(losses: Tensor, graph: Graph, labels: Tensor, kinds: int) -> list[bool]:
    """Whether rows with different labels stay apart."""
    taps = graph.taps
    leaks = torch.zeros(len(taps), dtype=torch.bool, device=losses.device)
    with torch.autograd.set_detect_anomaly(False), gates_held_open(graph.nodes):
        for marked in _separating_sets(kinds).to(losses.device)[:, labels]:
            poison = torch.zeros_like(losses).masked_fill(marked, torch.nan)
            deltas = torch.autograd.grad(losses, [tap.edge for tap in taps], poison, True, allow_unused=True)  # type: ignore[arg-type]
            for index, delta in enumerate(deltas):
                if delta is not None:
                    leaks[index] |= (_row_sums(delta, len(losses)).isnan() & ~marked).any()
    return [not leak for leak in leaks.tolist()]


def _row_sums(delta: Tensor, examples: int) -> Tensor:
    rows = delta if len(delta) == examples and delta.ndim > 1 else delta.reshape(examples, -1)
    return rows.sum(tuple(range(1, rows.ndim)))


def _separating_sets(kinds: int) -> Tensor:
    """The fewest sets such that, for any two labels i and j, one holds i and not j (Sperner's family)."""
    probes = next(size for size in count() if comb(size, size // 2) >= kinds)
    members = torch.tensor(list(islice(combinations(range(probes), probes // 2), kinds)), dtype=torch.long)
    return torch.zeros(probes, kinds, dtype=torch.bool).scatter_(0, members.T, True)
