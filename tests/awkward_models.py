"""Models that break a careless one-pass engine. Each entry gives a model, and inputs for n examples."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

CLASSES, WIDTH, TOKENS = 4, 6, 11
TARGETS = torch.tensor([0, 3, 0, 0, 1, 3, 0, 1, 0, 0, 3, 0])  # shuffled, and without class 2


def in_fp64(model, inputs):
    return model.double(), inputs.double() if inputs.is_floating_point() else inputs


class Custom(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in {"first": dense(), "second": dense(), "head": nn.Linear(WIDTH, CLASSES), **parts}.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.run(self, x))

    def built(self, draw):
        self(draw(2))
        return self


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.1, 0.1))


class Relu(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient - gradient.mean(0))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * F.linear(x.sin(), self.weight, self.bias)


def dense():
    return nn.Linear(WIDTH, WIDTH)


def around(middle):
    return Custom(lambda m, x: m.second(m.middle(m.first(x))).tanh(), middle=middle)


def vectors(n):
    return torch.randn(n, WIDTH)


def sequences(n):
    return torch.randn(n, 5, WIDTH)


def square_sequences(n):
    return torch.randn(n, n, WIDTH)


def tokens(n):
    return torch.randint(TOKENS, (n, 5))


def images(n):
    return torch.randn(n, 2, 9, 9)


def frozen(*names):
    model = around(nn.LayerNorm(WIDTH))
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def tied():
    model = around(nn.Tanh())
    model.second.weight = model.first.weight
    return model


def tied_to_embedding():
    model = Custom(lambda m, x: m.last(m.out(m.table(x).tanh()).mean(1)), table=nn.Embedding(TOKENS, WIDTH))
    model.out, model.last = nn.Linear(WIDTH, TOKENS, bias=False), nn.Linear(TOKENS, WIDTH)
    model.out.weight = model.table.weight
    return model


def hooked():
    model = around(nn.Tanh())
    model.first.register_forward_hook(lambda module, inputs, output: 3 * output)
    return model


def convolutional(*middle):
    return nn.Sequential(nn.Conv2d(2, 4, 3), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES))


def fixed_batch_norm():
    model = convolutional(nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    model(3 * images(20) + 1)
    return model.eval()


def embedded(**options):
    return Custom(lambda m, x: m.table(x).tanh().sum(1), table=nn.Embedding(TOKENS, WIDTH, **options))


def transformer(batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.1, batch_first=batch_first)
    run = (lambda m, x: m.layer(x).mean(1)) if batch_first else (lambda m, x: m.layer(x.transpose(0, 1)).mean(0))
    return Custom(run, layer=layer)


def reordered(model, x):
    order = x[:, 0].argsort()
    return model.first(x[order])[order.argsort()]


def weight(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def broadcasts(m, x):
    h = torch.addcmul(m.a, m.b, m.first(x), value=0.5).sub(m.c, alpha=2) / m.d
    return (m.e / (2 + h.square()) + torch.where(x > 0, m.f, h) + h.sigmoid() ** m.g).mean(1)


def products(m, x):
    h = torch.addmm(m.b, x.flatten(0, 1), m.w, beta=2, alpha=0.5).view_as(x).tanh()
    h = torch.einsum("btsi,sio->btso", h.unflatten(2, (2, 3)), m.heads).flatten(2)
    return (m.u @ h * (h @ m.v)[..., None].tanh()).mean(1) + (m.second.weight @ x[:, 0].T).T


def ragged_bags(m, x):
    used = torch.arange(5) < x[:, :1] % 5
    offsets = used.sum(1).cumsum(0) - used.sum(1)
    return m.bag(x[used], offsets, x[used].to(m.bag.weight.dtype) / 5).tanh()


def recurrent(m, x):
    outputs, state = m.rnn(m.first(x).transpose(0, 1))
    last = state[1] if isinstance(state, tuple) else state
    return m.out(torch.cat([outputs.mean(0), last[-1], last[0]], 1))


def packed(m, x):
    lengths = 1 + x[:, :, 0].argmax(1)
    outputs = m.rnn(nn.utils.rnn.pack_padded_sequence(m.first(x), lengths, True, enforce_sorted=False))[0]
    return nn.utils.rnn.pad_packed_sequence(outputs, True)[0].sum(1)


def with_hook(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def with_module_hook(change):
    model = around(nn.Tanh())
    model.middle.register_full_backward_hook(lambda module, inputs, outputs: (change(inputs[0]),))
    return model


def masked_pairs(m, x):
    """The mask broadcasts its input, and every size is the batch's."""
    tokens = x.transpose(0, 1)
    return m.first(tokens[:, :, None]).masked_fill(x[None, :, :, :1] > tokens[:, :, None], 0).tanh().sum((0, 2))


def empty_parts(m, x):
    h = torch.cat([m.registers.expand(len(x), -1, -1), m.first(x)], 1)
    h = torch.cat([h[..., :WIDTH].sin(), h[..., WIDTH:]], -1)
    return h.mean(1) + m.second(h[:, :0]).sum(1) + x[:, 0, :0] @ m.narrow


def in_place_on_views(m, x):
    h = m.first(x)
    h += m.places
    out = F.silu(m.second(h), inplace=True)
    out *= m.scale
    out -= h
    return F.dropout(out, 0.2, inplace=True).mean(1)


def cells(m, x):
    return m.gru(x[:, 0], m.plain(x[:, 1], m.lstm(x[:, 2], m.lstm(x[:, 3]))[0]))


def mixed_in_place(m, x):
    h = m.first(x)
    h[1:] += h[:-1].clone()
    return F.dropout(h, training=False).relu_().mean(1)


def node_hook(m, x):
    h = m.first(x)
    h.tanh().grad_fn.next_functions[0][0].register_hook(
        lambda inputs, _: tuple(g if g is None else 3 * g for g in inputs)
    )
    return h


# The fast rules cover all of these.
FAST = {
    "frozen layer": (lambda: frozen("first.weight", "first.bias"), vectors),
    "frozen weight, trained bias": (lambda: frozen("second.weight", "middle.weight"), vectors),
    "frozen bias": (lambda: frozen("first.bias", "middle.bias"), vectors),
    "layer called twice": (lambda: Custom(lambda m, x: m.first(m.first(x).tanh())), vectors),
    "tied weights": (tied, vectors),
    "embedding tied to the output": (tied_to_embedding, tokens),
    "in-place activation": (lambda: around(nn.ReLU(inplace=True)), vectors),
    "in-place on a sequence": (lambda: Custom(lambda m, x: m.first(x).relu_().mean(1)), sequences),
    "in-place residual": (lambda: Custom(lambda m, x: m.second(h := m.first(x)).add_(h)), vectors),
    "subclass with its own forward": (lambda: around(Doubling(WIDTH, WIDTH)), vectors),
    "forward hook": (hooked, vectors),
    "dropout": (lambda: around(nn.Dropout(0.5)), vectors),
    "maximum over a sequence, and its first token": (
        lambda: Custom(lambda m, x: (h := m.first(x)).max(-2).values + h[:, 0].clamp(min=0)),
        sequences,
    ),
    "unused call": (lambda: Custom(lambda m, x: (m.first(x), m.second(x))[1]), vectors),
    "tokens folded into the batch": (
        lambda: Custom(lambda m, x: m.first(x.flatten(0, 1)).unflatten(0, (len(x), -1)).tanh().mean(1)),
        sequences,
    ),
    "layer norm over two dimensions": (
        lambda: Custom(lambda m, x: m.norm(m.first(x)).amax(1), norm=nn.LayerNorm((5, WIDTH))),
        sequences,
    ),
    "embedding with padding": (lambda: embedded(padding_idx=2), tokens),
    "sparse embedding": (lambda: embedded(sparse=True), tokens),
    "group norm": (lambda: convolutional(nn.GroupNorm(2, 4), nn.ReLU(inplace=True)), images),
    "batch norm in evaluation": (fixed_batch_norm, images),
    "reflected padding": (lambda: convolutional(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")), images),
    "activation checkpointing": (
        lambda: Custom(
            lambda m, x: checkpoint(lambda x: m.norm(m.first(x)).tanh(), x, use_reentrant=False),
            norm=nn.GroupNorm(2, WIDTH),
        ),
        vectors,
    ),
    "sequence first, as long as the batch": (
        lambda: Custom(lambda m, x: m.first(x.transpose(0, 1)).tanh().mean(0)),
        square_sequences,
    ),
    "weight also used outside its layer": (lambda: Custom(lambda m, x: m.first(x).tanh() @ m.first.weight), vectors),
    "bare parameter": (
        lambda: Custom(lambda m, x: m.first(x) * m.scale, scale=nn.Parameter(torch.tensor(2.0))),
        vectors,
    ),
    "PReLU": (lambda: around(nn.PReLU()), vectors),
    "weight norm": (lambda: around(weight_norm(dense())), vectors),
    "transposed convolution": (lambda: convolutional(nn.ConvTranspose2d(4, 4, 2)), images),
    "LSTM": (
        lambda: Custom(lambda m, x: m.rnn(m.first(x))[0][:, -1], rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True)),
        sequences,
    ),
    "transformer": (lambda: transformer(True), sequences),
    "transformer, sequence first": (lambda: transformer(False), square_sequences),
    "positions shared by the batch": (
        lambda: Custom(lambda m, x: (x + m.table(torch.arange(len(x)))).tanh().mean(1), table=nn.Embedding(64, WIDTH)),
        square_sequences,
    ),
    "class token and position table": (
        lambda: Custom(
            lambda m, x: m.first(torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.places[:, :6]).tanh().mean(1),
            token=weight(1, 1, WIDTH),
            places=weight(1, 9, WIDTH),
        ),
        sequences,
    ),
    "broadcast through other operations": (
        lambda: Custom(broadcasts, **{name: weight(WIDTH) for name in "abcdefg"}),
        sequences,
    ),
    "addmm, einsum and products from the left": (
        lambda: Custom(
            products, w=weight(WIDTH, WIDTH), b=weight(WIDTH), heads=weight(2, 3, 3), v=weight(WIDTH), u=weight(5, 5)
        ),
        sequences,
    ),
    "spectral norm in evaluation": (lambda: around(spectral_norm(dense())).eval(), vectors),
    "cross-attention": (
        lambda: Custom(
            lambda m, x: m.layer(m.query.repeat(len(x), 1, 1), h := m.first(x), h)[0].mean(1),
            layer=nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, batch_first=True),
            query=weight(1, 2, WIDTH),
        ),
        sequences,
    ),
    "instance norm": (lambda: convolutional(nn.InstanceNorm2d(4, affine=True), nn.Tanh()), images),
    "RMS norm": (lambda: around(nn.RMSNorm(WIDTH)), vectors),
    "frames folded into the batch": (
        lambda: Custom(
            lambda m, x: m.body(torch.cat([x, x.flip(-1)])).unflatten(0, (2, -1)).sum(0),
            body=nn.Sequential(
                convolutional(nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, groups=4)), nn.Linear(CLASSES, WIDTH)
            ),
        ),
        images,
    ),
    "bags of tokens": (
        lambda: Custom(lambda m, x: m.bag(x).tanh(), bag=nn.EmbeddingBag(TOKENS, WIDTH, padding_idx=1)),
        tokens,
    ),
    "weighted bags of several lengths": (
        lambda: Custom(ragged_bags, bag=nn.EmbeddingBag(TOKENS, WIDTH, mode="sum")),
        tokens,
    ),
    "indexed table": (lambda: Custom(lambda m, x: m.table[x - 3].tanh().sum(1), table=weight(TOKENS, WIDTH)), tokens),
    "each example's last token": (
        lambda: Custom(lambda m, x: m.first(x)[torch.arange(len(x)), x[:, :, 0].argmax(1)]),
        sequences,
    ),
    "mask that broadcasts": (lambda: Custom(masked_pairs), square_sequences),
    "weights under a mask": (
        lambda: Custom(lambda m, x: m.a.masked_fill(x > 0, m.b).tanh(), a=weight(WIDTH), b=weight()),
        vectors,
    ),
    "empty parts": (lambda: Custom(empty_parts, registers=weight(1, 0, WIDTH), narrow=weight(0, WIDTH)), sequences),
    "in-place on views": (lambda: Custom(in_place_on_views, places=weight(5, WIDTH), scale=weight()), sequences),
    "recurrent cells": (
        lambda: Custom(
            cells, lstm=nn.LSTMCell(WIDTH, WIDTH), gru=nn.GRUCell(WIDTH, WIDTH), plain=nn.GRUCell(WIDTH, WIDTH, False)
        ),
        sequences,
    ),
    "custom function": (lambda: Custom(lambda m, x: m.second(Reversed.apply(m.first(x)))), vectors),
    "custom function on a weight": (lambda: Custom(lambda m, x: x @ Clipped.apply(m.first.weight)), vectors),
    "hook on a computed weight": (lambda: Custom(lambda m, x: x @ with_hook(2 * m.first.weight, torch.tanh)), vectors),
    "hook on a hidden output": (lambda: Custom(lambda m, x: with_hook(m.second(m.first(x)), torch.neg)), vectors),
    "full backward hook": (lambda: with_module_hook(lambda gradient: 2 * gradient), vectors),
    **{
        name: (lambda build=build: Custom(recurrent, rnn=build(), out=nn.LazyLinear(WIDTH)).built(sequences), sequences)
        for name, build in {
            "LSTM with projections": lambda: nn.LSTM(WIDTH, 5, 2, dropout=0.3, bidirectional=True, proj_size=3),
            "GRU": lambda: nn.GRU(WIDTH, 4, 2, bidirectional=True),
            "GRU without biases": lambda: nn.GRU(WIDTH, 4, bias=False),
            "RNN": lambda: nn.RNN(WIDTH, 4, 2, nonlinearity="relu"),
        }.items()
    },
}

# These need backward passes of their own for some parameters.
SLOW = {
    "batch norm in training": (lambda: convolutional(nn.BatchNorm2d(4), nn.Tanh()), images),
    "batch norm without weights": (lambda: around(nn.BatchNorm1d(WIDTH, affine=False)), vectors),
    "batch mean in a forward": (lambda: Custom(lambda m, x: ((h := m.first(x)) - h.mean(0)).tanh()), vectors),
    "neighbours mixed": (lambda: Custom(lambda m, x: (h := m.first(x)) * h.roll(1, 0)), vectors),
    "neighbours mixed in place": (lambda: Custom(mixed_in_place), sequences),
    "mixed where the gradient is infinite": (lambda: Custom(lambda m, x: m.first(x).relu().roll(1, 0).sqrt()), vectors),
    "batch reversed and restored": (lambda: Custom(lambda m, x: m.first(x.flip(0)).flip(0)), vectors),
    "batch sorted by its values": (lambda: Custom(reordered), vectors),
    "packed sequences": (lambda: Custom(packed, rnn=nn.GRU(WIDTH, WIDTH)), sequences),
    "checkpointed LSTM on a sorted batch": (
        lambda: Custom(lambda m, x: checkpoint(packed, m, x, use_reentrant=False), rnn=nn.LSTM(WIDTH, WIDTH)),
        sequences,
    ),
    "hook that normalises": (
        lambda: Custom(lambda m, x: with_hook(m.first(x), lambda g: g / g.abs().max().clamp(min=1e-9))),
        vectors,
    ),
    "hook that counts": (lambda: Custom(lambda m, x: with_hook(m.first(x), lambda g: g / g.count_nonzero())), vectors),
    "hook on a node": (lambda: Custom(node_hook), vectors),
    "full backward hook that mixes": (lambda: with_module_hook(lambda gradient: gradient.roll(1, 0)), vectors),
    "custom function named as torch's": (lambda: Custom(lambda m, x: Relu.apply(m.first(x))), vectors),
    "bilinear": (lambda: Custom(lambda m, x: m.both(m.first(x), x), both=nn.Bilinear(WIDTH, WIDTH, WIDTH)), vectors),
    "embedding scaled by frequency": (lambda: embedded(scale_grad_by_freq=True), tokens),
}
