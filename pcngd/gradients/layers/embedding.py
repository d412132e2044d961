"""Looking up rows of a table. A group's gradient is sparse: one row for each token that it uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pcngd.gradients.costs import costs_for
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers import shapes
from pcngd.gradients.operation import Axis, Flow, Operation, Rule, is_leaf, signed, stem_of
from pcngd.gradients.precision import squared_norms, upcast
from pcngd.gradients.terms import Squares, Term

# EmbeddingBag's modes.
SUM = 0
MEAN = 1


class Lookups(Term):
    """One summed row for each pair of a token and a group. Shapes never depend on the values."""

    def __init__(self, pairs: Tensor, rows: Tensor, shape: Sequence[int], groups: Groups, sparse: bool) -> None:
        """`pairs` holds token × number of groups + group, for each of `rows`."""
        self.pairs = pairs
        self.rows = rows
        self.shape = shape
        self.groups = groups
        self.sparse = sparse

    @property
    def tokens(self) -> Tensor:
        return self.pairs // self.groups.count

    @property
    def ids(self) -> Tensor:
        return self.pairs % self.groups.count

    def joined(self, others: Sequence[Term]) -> Term | None:
        uses = [use for use in (self, *others) if isinstance(use, Lookups)]
        if len(uses) <= len(others):
            return None
        pairs = torch.cat([use.pairs for use in uses])
        rows = torch.cat([use.rows for use in uses])
        return Lookups(pairs, rows, self.shape, self.groups, all(use.sparse for use in uses))

    def materialise(self) -> None:
        """Adds up the rows of equal pairs, and sorts them."""
        pairs, order = self.pairs.sort()
        slots = (pairs.diff(prepend=pairs[:1]) != 0).cumsum(0)
        slot_of_row = torch.empty_like(slots).scatter_(0, order, slots)
        self.rows = torch.zeros_like(self.rows).index_add_(0, slot_of_row, self.rows)
        self.pairs = pairs[:1].repeat(len(pairs)).scatter_(0, slots, pairs)  # unused slots hold rows of zeros

    def squares(self) -> Squares:
        by_pair = squared_norms(self.rows)
        return Squares(by_pair.new_zeros(self.groups.count).index_add_(0, self.ids, by_pair))

    def gram(self, without_ghosts: bool) -> Tensor:
        """Only rows of one token meet. They are neighbours, and each group has at most one of them."""
        count = self.groups.count
        tokens = self.tokens
        ids = self.ids
        gram = self.rows.new_zeros(count, count)
        step = max(count, costs_for(self.rows).tile)
        for first in range(0, len(tokens), step):
            tile = slice(first, first + step)
            near = slice(max(0, first - count), first + step + count)
            overlaps = (self.rows[tile] @ self.rows[near].T).mul_(tokens[tile, None] == tokens[near])
            by_group = overlaps.new_zeros(count, overlaps.shape[1]).index_add_(0, ids[tile], overlaps)
            gram.index_add_(0, ids[near], by_group.T)
        return gram

    def stack(self, groups: range) -> Tensor:
        # The other groups' rows go to a spare one at either end.
        size = len(groups) * self.shape[0]
        places = ((self.ids - groups.start) * self.shape[0] + self.tokens + 1).clamp(0, size + 1)
        tables = self.rows.new_zeros(size + 2, self.rows.shape[1]).index_add_(0, places, self.rows)
        return tables[1:-1].view(len(groups), *self.shape)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        rows = self.rows * weights.to(self.rows.dtype)[self.ids, None]
        if self.sparse:
            return torch.sparse_coo_tensor(self.tokens[None], rows, tuple(self.shape), check_invariants=False)
        return rows.new_zeros(self.shape[0], rows.shape[1]).index_add_(0, self.tokens, rows).view(self.shape)


def lookups(
    tokens: Tensor, ids: Tensor, rows: Tensor, shape: Sequence[int], groups: Groups, padding: int, sparse: bool
) -> Lookups:
    """`ids` holds each token's group. The row of the token `padding` gets no gradient."""
    tokens = tokens.flatten().to(rows.device, torch.long)
    rows = rows.reshape(len(tokens), -1)
    if padding >= 0:
        rows = rows * (tokens != padding)[:, None]
    return Lookups(tokens % shape[0] * groups.count + ids.flatten(), upcast(rows), shape, groups, sparse)


def ids_along(axis: Axis, shape: Sequence[int], groups: Groups) -> Tensor:
    """The group of each entry."""
    stride = axis.stride(shape)
    return groups.ids[:, None].expand(torch.Size(shape).numel() // (stride * len(groups.ids)), -1, stride)


def table_rows(op: Operation, name: str, padding: int = -1, sparse: bool = False) -> Flow:
    """`table[tokens]`, where autograd saved the tokens under `name`."""
    shape = op.input_shape(0)
    axis = op.axis
    if axis.dim > len(op.shape) - len(shape) or op.is_complex():
        return None

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        tokens = saved[name][0] if isinstance(saved[name], tuple) else saved[name]
        return lookups(tokens, ids_along(axis, tokens.shape, groups), grad, shape, groups, padding, sparse)

    return op.shared(0, term)


def embedding(op: Operation, index: int) -> Flow:
    if op.argument("scale_grad_by_freq"):
        return None
    return table_rows(op, "indices", signed(op.argument("padding_idx")), op.argument("sparse"))


def embedding_bag(op: Operation, index: int) -> Flow:
    mode = op.argument("mode")
    axis = op.axis
    if index or axis.dim or mode not in (SUM, MEAN) or op.argument("scale_grad_by_freq"):
        return None
    shape = op.input_shape(0)
    padding = signed(op.argument("padding_idx"))
    sparse = op.argument("sparse")

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        tokens = saved["indices"]
        offsets = saved["offsets"]
        bags = torch.searchsorted(offsets, torch.arange(len(tokens), device=grad.device), right=True) - 1
        is_used = (bags < len(grad)) & (tokens != padding)
        bags = bags.clamp(max=len(grad) - 1)
        scales = is_used.to(grad.dtype)
        if mode == MEAN:
            scales = scales / grad.new_zeros(len(grad)).index_add_(0, bags, scales).clamp(min=1)[bags]
        if saved["per_sample_weights"] is not None:
            scales = scales * saved["per_sample_weights"]
        ids = ids_along(axis, [len(grad)], groups).flatten()[bags]
        return lookups(tokens, ids, grad[bags] * scales[:, None], shape, groups, -1, sparse)

    return op.shared(0, term) if op.argument("indices").numel() else None


def indexing(op: Operation, index: int) -> Flow:
    if is_leaf(op.edges[0][0]):
        first, *others = op.argument("indices")
        if first is not None and first.dtype in (torch.int32, torch.int64) and all(index is None for index in others):
            return table_rows(op, "indices")
    return shapes.indexing(op, index)


def index_select(op: Operation, index: int) -> Flow:
    if is_leaf(op.edges[0][0]) and op.dims("dim", len(op.shape)) == [0]:
        return table_rows(op, "index")
    return shapes.along_argument("dim")(op, index)


def gives_sparse_gradient(node: Node) -> bool:
    return stem_of(type(node)) in ("Embedding", "EmbeddingBag") and node._saved_sparse  # type: ignore[attr-defined]


RULES: dict[str, Rule] = {
    "Embedding": embedding,
    "EmbeddingBag": embedding_bag,
    "Index": indexing,
    "IndexSelect": index_select,
}
