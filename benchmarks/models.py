"""Times `pcngd.backward` on other people's models, against a plain pass and the peers.

python -m benchmarks.models [--models ViT,BERT] [--device cuda] [--no-peers]
"""

import argparse
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import pcngd
from benchmarks import rivals
from benchmarks.measuring import PeakMemory, hardware, return_freed_memory, seconds
from benchmarks.tables import markdown
from pcngd.machine import keep_freed_memory

CLASSES, PER_CLASS, MANY_CLASSES = 20, 3, 200
TOKENS, WIDTH, VOCABULARY = 32, 128, 1000
ROUNDS = 15
PEERS: dict[str, Callable[[nn.Module], rivals.Direction]] = {
    "loop": rivals.loop,
    "Opacus": rivals.opacus,
    "Opacus, ghost": rivals.opacus_ghost,
    "TorchJD": rivals.torchjd_gramian,
    "TorchJD, Jacobian": rivals.torchjd_jacobian,
}


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens).logits
        return logits


class Sequences(nn.Module):
    def __init__(self, body: nn.Module, classes: int) -> None:
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.body(self.table(tokens))
        logits: Tensor = self.head(states[0][:, -1] if isinstance(states, tuple) else states.mean(1))
        return logits


def from_timm(name: str, classes: int, **options: Any) -> nn.Module:
    import timm

    model: nn.Module = timm.create_model(name, num_classes=classes, **options)
    return model


def from_transformers(kind: str, classes: int, **sizes: int) -> nn.Module:
    import transformers

    small = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_labels=classes, **small | tokens | sizes)
    return Logits(transformers.AutoModelForSequenceClassification.from_config(config))


def from_torchvision(name: str, classes: int, **options: Any) -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    return model


def encoder(classes: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    return Sequences(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), classes)


@dataclass(frozen=True)
class Model:
    build: Callable[[int], nn.Module]
    side: int | None = None  # of its images; None: it takes tokens
    batch_norm: str = "exact"
    tokens: int = TOKENS

    def batch(self, classes: int, per_class: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """In a random order, as a loader gives it."""
        targets = torch.randperm(classes * per_class) % classes
        if self.side is None:
            return torch.randint(3, VOCABULARY, (len(targets), self.tokens)).to(device), targets.to(device)
        return torch.randn(len(targets), 3, self.side, self.side).to(device), targets.to(device)


MODELS = {
    "ViT": Model(partial(from_timm, "vit_tiny_patch16_224", img_size=64, depth=4), 64),
    "ConvNeXt": Model(partial(from_timm, "convnext_atto"), 32),
    "BERT": Model(partial(from_transformers, "bert")),
    "Llama": Model(partial(from_transformers, "llama")),
    "GPT-2": Model(partial(from_transformers, "gpt2")),
    "TransformerEncoder": Model(encoder),
    "LSTM": Model(lambda classes: Sequences(nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), classes)),
    "ResNet-18, approximate": Model(partial(from_torchvision, "resnet18"), 32, "approximate"),
    "ResNet-18, exact": Model(partial(from_torchvision, "resnet18"), 32),
}
IN_THE_MEAN = list(MODELS)[:6]


def passes(spec: Model, classes: int, per_class: int, device: torch.device) -> dict[str, Callable[[], None]]:
    torch.manual_seed(0)
    model, (inputs, targets) = spec.build(classes).to(device), spec.batch(classes, per_class, device)

    def plain() -> None:
        F.cross_entropy(model(inputs), targets).backward()
        model.zero_grad()

    def ours() -> None:
        pcngd.backward(model, inputs, targets, batch_norm=spec.batch_norm)
        model.zero_grad()

    return {"plain": plain, "ours": ours}


def time_ratio(spec: Model, device: torch.device) -> tuple[float, float]:
    """The plain pass's seconds, and ours over it. The two take turns."""
    steps = passes(spec, CLASSES, PER_CLASS, device)
    rounds = [[seconds(step, device) for step in steps.values()] for _ in range(ROUNDS + 2)][2:]
    return median(plain for plain, _ in rounds), median(ours / plain for plain, ours in rounds)


def memory_ratio(spec: Model, classes: int, per_class: int, device: torch.device) -> float:
    peaks = []
    for step in passes(spec, classes, per_class, device).values():
        step()
        with PeakMemory(device) as memory:
            step()
        peaks.append(memory.mebibytes)
    return peaks[1] / peaks[0]


def peer_cell(name: str, spec: Model, device: torch.device) -> str:
    """Its time over a plain pass's. It is checked without dropout first, and gets its batch sorted by class."""
    torch.manual_seed(0)
    model, (inputs, targets) = spec.build(CLASSES).to(device), spec.batch(CLASSES, PER_CLASS, device)
    inputs, targets, sizes = inputs[targets.argsort()], targets.sort().values, [PER_CLASS] * CLASSES
    quiet = without_dropout(deepcopy(model))
    pcngd.backward(quiet, inputs, targets)
    exact = torch.cat([parameter.grad.flatten() for parameter in quiet.parameters() if parameter.grad is not None])
    try:
        found = PEERS[name](without_dropout(deepcopy(model)))(inputs, targets, sizes)
        steps = [partial(way(deepcopy(model)), inputs, targets, sizes) for way in (rivals.plain_sgd, PEERS[name])]
        ratio = median(seconds(steps[1], device) / seconds(steps[0], device) for _ in range(5))
    except Exception:  # each peer refuses the layers that it lacks in a way of its own
        return "fails"
    direction = torch.cat([part.flatten() for part in found])
    is_right = direction.shape == exact.shape and (direction - exact).norm() < 0.01 * exact.norm()
    return f"{ratio:.1f}" if is_right or name == "Opacus, ghost" else f"{ratio:.1f}, wrong"


def without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        elif isinstance(module, nn.MultiheadAttention):
            module.dropout = 0
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="", help="the beginnings of their names, with commas; default: all")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", default=1, type=int)
    parser.add_argument("--peers", default=True, action=argparse.BooleanOptionalAction)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    warnings.simplefilter("ignore")
    chosen = {name: spec for name, spec in MODELS.items() if name.startswith(tuple(given.models.split(",")))}
    return_freed_memory()
    shapes = ((CLASSES, PER_CLASS), (MANY_CLASSES, 1), (MANY_CLASSES, PER_CLASS))
    memory = {
        name: [f"{memory_ratio(spec, *shape, given.device):.2f}" if name in IN_THE_MEAN else "" for shape in shapes]
        for name, spec in chosen.items()
    }
    keep_freed_memory()
    rows, ratios = [], {}
    for name, spec in chosen.items():
        plain, ratios[name] = time_ratio(spec, given.device)
        has_peers = given.peers and spec.batch_norm == "exact"
        peers = [peer_cell(peer, spec, given.device) if has_peers else "" for peer in PEERS]
        rows.append([name, f"{1e3 * plain:.0f}", f"**{ratios[name]:.2f}**", *peers, *memory[name]])
    header = ["model", "plain, ms", "ours", *PEERS, *(f"memory, {k} × {n}" for k, n in shapes)]
    print(f"{hardware(given.device)}\n\n{markdown(header, rows)}")
    if ratios.keys() >= set(IN_THE_MEAN):
        print(f"\nGeometric mean of the first six: {geometric_mean(ratios[name] for name in IN_THE_MEAN):.2f}")


if __name__ == "__main__":
    main()
