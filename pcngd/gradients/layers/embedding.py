"""Embeddings. A group's gradient is sparse: one row for each token that it uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.call import Call, TokenCall
from pcngd.gradients.shares import Share, squared_norms


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Call | None:
    return None if scale_grad_by_freq else EmbeddingCall(input, weight, None, padding_idx)


@dataclass(eq=False)
class EmbeddingCall(TokenCall):
    padding: int | None

    def tokens(self) -> int:
        return self.input.numel()

    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        tokens = self.input.reshape(len(groups.ids), -1).long()
        rows = delta.reshape(tokens.numel(), -1)
        if self.padding is not None:
            rows = rows * (tokens.reshape(-1, 1) != self.padding % len(self.weight))
        return SparseRows(tokens, rows, len(self.weight), groups)


class SparseRows:
    """One summed row for each pair of a group and a token. Shapes never depend on the values."""

    gram_mass: Tensor | None = None

    def __init__(self, tokens: Tensor, rows: Tensor, vocabulary: int, groups: Groups) -> None:
        self.vocabulary, self.count = vocabulary, groups.count
        pairs, order = (groups.ids[:, None] * vocabulary + tokens).flatten().sort()
        slots = (pairs.diff(prepend=pairs[:1]) != 0).cumsum(0)
        self.rows = torch.zeros_like(rows).index_add_(0, slots, rows[order])
        self.pairs = torch.zeros_like(pairs).scatter_(0, slots, pairs)  # unused slots hold zero rows
        by_pair = squared_norms(self.rows)
        self.squared_norms = by_pair.new_zeros(self.count).index_add_(0, self.pairs // vocabulary, by_pair)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        scaled = self.rows * weights.to(self.rows.dtype)[self.pairs // self.vocabulary, None]
        return self._table(1).index_add_(0, self.pairs % self.vocabulary, scaled)

    def stacked(self) -> Tensor:
        return self._table(self.count).index_add_(0, self.pairs, self.rows).unflatten(0, (self.count, -1))

    def _table(self, copies: int) -> Tensor:
        return self.rows.new_zeros(copies * self.vocabulary, self.rows.shape[1])
