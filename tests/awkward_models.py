"""Models that break a careless one-pass engine. Each entry gives a model, and inputs for n examples."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

CLASSES, WIDTH, TOKENS = 4, 6, 11


class Custom(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in {"first": dense(), "second": dense(), "head": nn.Linear(WIDTH, CLASSES), **parts}.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.run(self, x))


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
}

# These need backward passes of their own for some parameters.
SLOW = {
    "batch norm in training": (lambda: convolutional(nn.BatchNorm2d(4), nn.Tanh()), images),
    "batch norm without weights": (lambda: around(nn.BatchNorm1d(WIDTH, affine=False)), vectors),
    "batch mean in a forward": (lambda: Custom(lambda m, x: ((h := m.first(x)) - h.mean(0)).tanh()), vectors),
    "neighbours mixed": (lambda: Custom(lambda m, x: (h := m.first(x)) * h.roll(1, 0)), vectors),
    "batch reversed and restored": (lambda: Custom(lambda m, x: m.first(x.flip(0)).flip(0)), vectors),
    "batch sorted by its values": (lambda: Custom(reordered), vectors),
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
    "embedding scaled by frequency": (lambda: embedded(scale_grad_by_freq=True), tokens),
}
