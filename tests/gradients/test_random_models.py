"""Random models, called again and again while their batches, modes and losses change."""

import awkward_models as zoo
import naive
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import pcngd

SIDE = 4  # of tokens, features and sometimes the batch, so that shapes tell nothing


def by_value(x):
    order = x.detach().sum((1, 2)).argsort()
    return x[order].tanh()[order.argsort()]


def in_place(x):
    x = x * 1
    x[:, 0] += x[:, 1]
    return x


# Each maps (example, token, feature) to the same shape, and may use a layer of its own.
POOL = {
    "linear": (lambda: nn.Linear(SIDE, SIDE), lambda layer, x: layer(x).tanh()),
    "normed linear": (lambda: weight_norm(nn.Linear(SIDE, SIDE)), lambda layer, x: layer(layer(x).relu_())),
    "tokens first": (lambda: nn.Linear(SIDE, SIDE), lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1)),
    "convolution": (lambda: nn.Conv1d(SIDE, SIDE, 3, padding=1, groups=2), lambda layer, x: layer(x)),
    "layer norm": (lambda: nn.LayerNorm(SIDE), lambda layer, x: x + layer(x)),
    "group norm": (lambda: nn.GroupNorm(2, SIDE), lambda layer, x: x + layer(x)),
    "batch norm": (lambda: nn.BatchNorm1d(SIDE), lambda layer, x: layer(x)),
    "dropout": (lambda: nn.Dropout(0.3), lambda layer, x: layer(x)),
    "attention": (lambda: nn.MultiheadAttention(SIDE, 2, batch_first=True), lambda layer, x: x + layer(x, x, x)[0]),
    "attention over examples": (lambda: nn.MultiheadAttention(SIDE, 2), lambda layer, x: x + layer(x, x, x)[0]),
    "GRU": (lambda: nn.GRU(SIDE, SIDE, batch_first=True), lambda layer, x: layer(x)[0]),
    "GRU over examples": (lambda: nn.GRU(SIDE, SIDE), lambda layer, x: layer(x)[0]),
    "table": (lambda: nn.Embedding(9, SIDE), lambda layer, x: x * layer(torch.arange(SIDE)) + layer.weight[5]),
    "table by place": (lambda: nn.Embedding(9, SIDE), lambda layer, x: x + layer.weight[: len(x), None]),
    "norm over examples": (nn.Identity, lambda _, x: F.layer_norm(x.movedim(0, -1), [len(x)]).movedim(-1, 0) + x),
    "reshaped across examples": (nn.Identity, lambda _, x: x.transpose(0, 1).reshape(x.shape)),
    "sorted and restored": (nn.Identity, lambda _, x: by_value(x)),
    "in place": (nn.Identity, lambda _, x: in_place(x)),
    "detached mean": (nn.Identity, lambda _, x: x - x.detach().mean(0) / 2),
    "sometimes the mean": (nn.Identity, lambda _, x: x + x.mean(0) if x.sum() > 0 else x),
    "custom function": (nn.Identity, lambda _, x: zoo.Reversed.apply(x)),
    "mixing function": (nn.Identity, lambda _, x: x + zoo.Relu.apply(x)),
    "hook": (nn.Identity, lambda _, x: zoo.with_hook(x * 1, torch.neg)),
    "mixing hook": (nn.Identity, lambda _, x: zoo.with_hook(x * 1, lambda g: g + g.flip(0))),
}
ALONG = {
    "softmax": lambda x, dim: x + x.softmax(dim),
    "cumsum": lambda x, dim: x.cumsum(dim) / 2,
    "roll": lambda x, dim: x.roll(1, dim),
    "flip": lambda x, dim: x.flip(dim),
    "sort": lambda x, dim: x.sort(dim).values,
    "maximum": lambda x, dim: x + x.max(dim, keepdim=True).values / 2,
    "first": lambda x, dim: x + x.select(dim, 0).unsqueeze(dim).sin(),
    "restacked": lambda x, dim: torch.stack(x.unbind(dim)[::-1], dim),
    "rejoined": lambda x, dim: torch.cat(x.chunk(2, dim)[::-1], dim),
    "shifted": lambda x, dim: x + F.pad(x, [0, 0] * (2 - dim % 3) + [1, -1]),
    "gathered": lambda x, dim: x + x.gather(dim, x.argsort(dim)),
    "indexed": lambda x, dim: x + x[(slice(None),) * (dim % 3) + (torch.arange(x.shape[dim]) // 2,)],
}
POOL |= {
    f"{name} along {dim}": (nn.Identity, lambda _, x, run=run, dim=dim: run(x, dim))
    for name, run in ALONG.items()
    for dim in (0, 1, -1, -3)
}
LOSSES = [
    lambda logits, y: F.cross_entropy(logits, y, reduction="none"),
    lambda logits, y: -logits.log_softmax(0)[torch.arange(len(y)), y],
    lambda logits, y: (logits @ logits.T * (y[:, None] != y)).tanh().sum(1) + logits[:, 0],
    lambda logits, y: (logits - F.one_hot(y, 4)).square().sum(1),
]


class Chain(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names, self.first, self.head = names, nn.Linear(SIDE, SIDE), nn.Linear(SIDE * SIDE, 4)
        self.layers = nn.ModuleList(POOL[name][0]() for name in names)

    def forward(self, x):
        x = self.first(x)
        for name, layer in zip(self.names, self.layers, strict=True):
            x = POOL[name][1](layer, x)
        return self.head(x.flatten(1))


CALLS = st.tuples(
    st.lists(st.integers(0, 3), min_size=3, max_size=9),
    st.booleans(),
    st.sampled_from([0, 0, 0, 1, 2, 3]),
    st.sampled_from([None, None, None, 2, 4]),
)


@pytest.mark.filterwarnings("ignore:the gradients of")
@settings(max_examples=120)
@given(
    st.lists(st.sampled_from([*POOL, *list(POOL)[:14]]), min_size=1, max_size=5),
    st.lists(CALLS, min_size=2, max_size=4),
)
def test_every_call_gives_the_loops_direction_or_refuses_chunks(names, calls):
    torch.manual_seed(0)
    model = Chain(names).double()
    for labels, is_training, loss, chunk_size in calls:
        inputs, targets = torch.randn(len(labels), SIDE, SIDE).double(), torch.tensor(labels)
        model.train(is_training).zero_grad()
        chunk_size = None if is_training and "dropout" in names else chunk_size  # chunks draw other masks
        with torch.random.fork_rng(devices=[]):
            expected = naive.normalised_sum(naive.group_gradients(model, inputs, targets, loss=LOSSES[loss]).values())
        try:
            pcngd.backward(model, inputs, targets, LOSSES[loss], chunk_size=chunk_size)
        except ValueError as refusal:
            assert chunk_size and "mixes the examples" in str(refusal)
        else:
            torch.testing.assert_close(naive.flat_grad(model), expected, rtol=0, atol=1e-9)
