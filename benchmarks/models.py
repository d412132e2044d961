"""Times `pcngd.backward` on other people's models, against a plain pass and the peers.

python -m benchmarks.models [time | memory | perceptron] [--models ViT,BERT] [--device cuda] [--no-peers]
"""

import argparse
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from statistics import median
from timeit import timeit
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
ROUNDS = 7
PEERS: dict[str, Callable[[nn.Module], rivals.Direction]] = {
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
WITH_BATCH_NORM = ("ResNet-18, approximate", "ResNet-18, exact")


def passes(spec: Model, classes: int, per_class: int, device: torch.device) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    return passes_of(spec.build(classes).to(device), *spec.batch(classes, per_class, device), spec.batch_norm)


def passes_of(model: nn.Module, inputs: Tensor, targets: Tensor, batch_norm: str) -> dict[str, Callable[[], object]]:
    def plain() -> None:
        F.cross_entropy(model(inputs), targets).backward()
        model.zero_grad()

    def ours() -> None:
        pcngd.backward(model, inputs, targets, batch_norm=batch_norm)
        model.zero_grad()

    order = targets.argsort()  # the loop is given its batch sorted by class
    loop = partial(rivals.loop(model), inputs[order], targets[order], targets.bincount().tolist())
    return {"plain": plain, "ours": ours, "loop": loop}


def taking_turns(steps: Iterable[Callable[[], object]], device: torch.device, rounds: int = ROUNDS) -> list[float]:
    """The first step's seconds, and each other's over the first's. Medians, after a round that is not counted."""
    steps = list(steps)
    times = [[seconds(step, device) for step in steps] for _ in range(rounds + 1)][1:]
    ratios = [median(row[way] / row[0] for row in times) for way in range(1, len(steps))]
    return [median(row[0] for row in times), *ratios]


def time_ratio(spec: Model, device: torch.device) -> list[float]:
    """The plain pass's seconds, and ours and the loop's over it."""
    return taking_turns(passes(spec, CLASSES, PER_CLASS, device).values(), device)


def memory_ratio(spec: Model, classes: int, per_class: int, device: torch.device) -> float:
    peaks = []
    for step in list(passes(spec, classes, per_class, device).values())[:2]:
        step()
        with PeakMemory(device) as memory:
            step()
        peaks.append(memory.mebibytes)
    return peaks[1] / peaks[0]


def peer_cell(name: str, spec: Model, plain_seconds: float, device: torch.device) -> str:
    """Its time over a plain pass's, from one step. That follows a step without dropout, which checks its direction."""
    torch.manual_seed(0)
    model = spec.build(CLASSES).to(device)
    inputs, targets = spec.batch(CLASSES, PER_CLASS, device)
    batch = (inputs[targets.argsort()], targets.sort().values, [PER_CLASS] * CLASSES)
    quiet = without_dropout(deepcopy(model))
    try:
        found = PEERS[name](deepcopy(quiet))(*batch)
        ratio = seconds(partial(PEERS[name](model), *batch), device) / plain_seconds
    except Exception:  # each peer refuses the layers that it lacks in a way of its own
        return "fails"
    pcngd.backward(quiet, *batch[:2])
    exact = torch.cat([parameter.grad.flatten() for parameter in quiet.parameters() if parameter.grad is not None])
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


def time_table(chosen: dict[str, Model], has_peers: bool, device: torch.device) -> str:
    keep_freed_memory()
    rows = []
    for name, spec in chosen.items():
        if name in WITH_BATCH_NORM:  # a loop over the classes' own examples would normalise them apart
            steps = passes(spec, CLASSES, PER_CLASS, device)
            plain, ours = taking_turns([steps["plain"], steps["ours"]], device, rounds=2)
            others = [""] * (1 + len(PEERS))
        else:
            plain, ours, loop = time_ratio(spec, device)
            others = [f"{loop:.2f}", *(peer_cell(peer, spec, plain, device) if has_peers else "" for peer in PEERS)]
        rows.append([name, f"{1e3 * plain:.0f}", f"**{ours:.2f}**", *others])
    return markdown(["model", "plain, ms", "ours", "loop", *PEERS], rows)


def memory_table(chosen: dict[str, Model], device: torch.device) -> str:
    return_freed_memory()
    batches = ((CLASSES, PER_CLASS), (MANY_CLASSES, 1), (MANY_CLASSES, PER_CLASS))
    rows = [
        [name, *(f"{memory_ratio(spec, *batch, device):.2f}" for batch in batches)]
        for name, spec in chosen.items()
        if name not in WITH_BATCH_NORM
    ]
    return markdown(["model", *(f"{classes} classes × {size}" for classes, size in batches)], rows)


def perceptron_table(device: torch.device) -> str:
    """A perceptron's steps are so short that each way takes many in a row, as it would in training."""
    keep_freed_memory()
    rows = []
    for classes in (2, 10):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, classes))
        targets = torch.randperm(128) % classes
        steps = passes_of(model.to(device), torch.randn(128, 40).to(device), targets.to(device), "exact")
        plain, ours, loop = taking_turns([partial(timeit, step, number=20) for step in steps.values()], device, 15)
        rows.append([f"40, 128, 128, {classes}", f"{1e3 * plain / 20:.2f}", f"**{ours:.2f}**", f"{loop:.2f}"])
    return markdown(["perceptron", "plain, ms", "ours", "loop"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default="time", choices=["time", "memory", "perceptron"])
    parser.add_argument("--models", default="", help="the beginnings of their names, with commas; default: all")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", default=1, type=int)
    parser.add_argument("--peers", default=True, action=argparse.BooleanOptionalAction)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    warnings.simplefilter("ignore")
    chosen = {name: spec for name, spec in MODELS.items() if name.startswith(tuple(given.models.split(",")))}
    print(hardware(given.device), end="\n\n")
    if given.table == "time":
        print(time_table(chosen, given.peers, given.device))
    elif given.table == "memory":
        print(memory_table(chosen, given.device))
    else:
        print(perceptron_table(given.device))


if __name__ == "__main__":
    main()
