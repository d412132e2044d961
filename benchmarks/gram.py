"""Times a step that reads the Gram matrix of the classes' gradients, beside a loop and TorchJD's two engines.

python -m benchmarks.gram [--device cuda] [--no-peers]
"""

import argparse
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import CodeBlocks
import pcngd
from benchmarks import models
from benchmarks.measuring import CutOff, hardware, seconds, time_limit
from benchmarks.tables import markdown
from pcngd.machine import keep_freed_memory

ROUNDS = 7
CUT_OFF = 15  # seconds: a peer is stopped there, and shown as a bound
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
# Each model with its number of classes, and of examples in a class.
ROWS = {
    "MiniLM": (models.Model(partial(models.from_transformers, "bert", **MINILM, vocab_size=30522), tokens=16), 50, 1),
    "ViT": (models.MODELS["ViT"], 20, 3),
    "CNN": (models.Model(lambda classes: CodeBlocks.CNN(CodeBlocks.NetSpec("CNN", (3, 32, 32), classes)), 32), 20, 20),
}

Step = Callable[[], Tensor]  # computes a direction, and returns the Gram matrix


def weights_from(gram: Tensor) -> Tensor:
    """Next to free, so that the time is that of the matrix and of the weighted sum."""
    return gram.abs().sum(1).rsqrt()


def ours(model: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    grams = []

    def weighting(groups: pcngd.GroupStatistics) -> Tensor:
        grams.append(groups.gram)
        return weights_from(groups.gram)

    def step() -> Tensor:
        pcngd.backward(model, inputs, targets, weights=weighting)
        model.zero_grad()
        return grams.pop()

    return step


def loop(model: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    """A forward and a backward pass over each class's own examples."""
    parameters = list(model.parameters())
    classes = targets.unique().tolist()
    rows = parameters[0].new_empty(len(classes), sum(parameter.numel() for parameter in parameters))

    def step() -> Tensor:
        for number in classes:
            loss = F.cross_entropy(model(inputs[targets == number]), targets[targets == number], reduction="sum")
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)], out=rows[number])
        gram = rows @ rows.T
        _set_grad(parameters, weights_from(gram) @ rows)
        return gram

    return step


def torchjd_gramian(model: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    from torchjd.autogram import Engine

    engine = Engine(model, batch_dim=0)
    members = F.one_hot(targets).T.float()

    def step() -> Tensor:
        model.zero_grad()
        losses = F.cross_entropy(model(inputs), targets, reduction="none")
        gram: Tensor = members @ engine.compute_gramian(losses) @ members.T
        losses.backward(weights_from(gram) @ members)
        return gram

    return step


def torchjd_jacobian(model: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    from torchjd.autojac import jac

    parameters = list(model.parameters())
    members = F.one_hot(targets).T.float()

    def step() -> Tensor:
        losses = members @ F.cross_entropy(model(inputs), targets, reduction="none")
        rows = torch.cat([part.flatten(1) for part in jac(losses, parameters, parallel_chunk_size=10)], dim=1)
        gram = rows @ rows.T
        _set_grad(parameters, weights_from(gram) @ rows)
        return gram

    return step


PEERS = {"loop": loop, "TorchJD": torchjd_gramian, "TorchJD, Jacobian": torchjd_jacobian}


def _set_grad(parameters: list[nn.Parameter], direction: Tensor) -> None:
    for parameter, part in zip(parameters, direction.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)


def peer_cell(step: Step, gram: Tensor, plain_seconds: float, device: torch.device) -> str:
    """A peer is timed on its second step, or on its first if that is long. Its matrix must agree with ours."""
    found: list[Tensor] = []
    try:
        with time_limit(CUT_OFF):
            spent = seconds(lambda: found.append(step()), device)
    except CutOff:
        return f"> {CUT_OFF / plain_seconds:.0f}"
    except Exception:  # each peer refuses the layers that it lacks in a way of its own
        return "fails"
    if spent < CUT_OFF / 3:
        spent = min(spent, seconds(step, device))
    is_same = (found[0] - gram).norm() < 0.01 * gram.norm()
    return f"{spent / plain_seconds:.1f}" if is_same else f"{spent / plain_seconds:.1f}, wrong"


def row_of(name: str, device: torch.device, has_peers: bool) -> list[str]:
    spec, classes, per_class = ROWS[name]
    torch.manual_seed(0)
    model = models.without_dropout(spec.build(classes)).to(device)
    inputs, targets = spec.batch(classes, per_class, device)

    steps = models.passes_of(model, inputs, targets, "exact")
    with_gram = ours(model, inputs, targets)
    plain_seconds, *ratios = models.taking_turns([steps["plain"], steps["ours"], with_gram], device, ROUNDS)
    gram = with_gram()
    cells = [name, f"{classes} × {per_class}", f"{1e3 * plain_seconds:.0f}", f"{ratios[0]:.2f}", f"**{ratios[1]:.2f}**"]
    for peer in PEERS.values() if has_peers else ():
        cells.append(peer_cell(peer(deepcopy(model), inputs, targets), gram, plain_seconds, device))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", default=1, type=int)
    parser.add_argument("--peers", default=True, action=argparse.BooleanOptionalAction)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    warnings.simplefilter("ignore")
    keep_freed_memory()
    header = ["model", "classes × examples", "plain, ms", "ours, norms alone", "ours, with `gram`"]
    header += list(PEERS) if given.peers else []
    print(f"{hardware(given.device)}\n\n{markdown(header, [row_of(name, given.device, given.peers) for name in ROWS])}")


if __name__ == "__main__":
    main()
