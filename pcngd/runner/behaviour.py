"""What a built-in definition computes on a small fixed problem.

A digest of these numbers changes with a formula, and outlasts any tidying that leaves the formula as it was.
"""

import math
from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.algorithms import Algorithm
from pcngd.algorithms.domain import Objective
from pcngd.algorithms.federated import Federated
from pcngd.algorithms.per_class import Rule, RuleRun
from pcngd.config.entries import Entry
from pcngd.config.training import TrainingOptions
from pcngd.gradients.batch import Batch, BatchGradients, GradientSetup
from pcngd.gradients.gradient import Gradient
from pcngd.training.losses import make_loss, parts_of
from pcngd.training.optimiser import Optimiser
from pcngd.training.probes import probe_federated, probe_objective
from pcngd.training.schedule import Schedule

# Each batch's examples in each class, and the size of their gradients, from below the floor on the norm to far above.
BATCHES = [
    ((5, 2), (1e-14, 1e-9)),
    ((3, 3, 1), (1e-6, 1e-3, 1.0)),
    ((40, 1, 2, 1, 1, 1, 2), (1e3, 30.0, 1.0, 2.0, 0.1, 0.3, 1e-2)),
]


def rounded(results: Iterator[Tensor]) -> list[object]:
    """To five digits of each result's largest entry, which another processor's rounding does not reach."""
    digits: list[object] = []
    for result in results:
        scale = math.pi * float(result.detach().abs().max())  # π keeps round numbers away from the ties of rounding
        shares = result.detach().double().flatten() / (scale or 1)
        digits += [f"{scale:.4e}", (shares * 1e5).round().long().tolist()]
    return digits


def of_algorithm(algorithm: Algorithm) -> Iterator[Tensor]:
    if isinstance(algorithm, Federated):
        yield from probe_federated(algorithm)
    elif isinstance(algorithm, Objective):
        yield from probe_objective(algorithm)
    elif isinstance(algorithm, Rule):
        for batch_size in (2, 16):
            yield torch.tensor(algorithm.batches(np.array([23, 9, 2]), batch_size))
        for sizes, scales in BATCHES:
            yield _direction(deepcopy(algorithm), sizes, scales)


def of_loss(entry: Entry) -> Iterator[Tensor]:
    counts = torch.tensor([900.0, 70.0, 4.0], dtype=torch.float64)
    features = _generic(6, 3) * torch.tensor([[0.1], [1], [3], [3], [9], [9]])
    make_head = parts_of(entry).head
    head = nn.Identity() if make_head is None else make_head(3, 3).double()
    for parameter in head.parameters():
        parameter.data = _generic(*parameter.shape).cos()
    losses = make_loss(entry, counts, entry, head=head)(head(features), torch.arange(6) % 3)
    yield from losses.detach().clamp(min=1e-6).split(1)  # below that, a way of computing it would show


def of_optimizer(entry: Entry, has_options: bool) -> Iterator[Tensor]:
    """Without momentum and weight decay, plain descent does not wait for torch.optim's import."""
    options = TrainingOptions(LR=0.1, momentum=0.5 * has_options, weight_decay=0.1 * has_options)
    weights = nn.Parameter(_generic(3))
    optimiser = Optimiser([weights], options.replaced(optimizer_entry=entry))
    for gradient in _generic(3, 3) * torch.tensor([1e-8, 0.1, 30]):
        optimiser.step(Gradient({weights: gradient}), 0.1)
    yield weights


def of_schedule(entry: Entry) -> Iterator[Tensor]:
    schedule = Schedule(entry, horizon=1000, steps_per_epoch=1)
    factors = torch.tensor([schedule(step) for step in range(1100)], dtype=torch.float64)
    yield from factors.view(11, 100).sum(1).clamp(min=1e-12).split(1)


def _direction(rule: Rule, sizes: tuple[int, ...], scales: tuple[float, ...]) -> Tensor:
    """The model is linear in its weights, so an example's gradient is the example itself."""
    weights = nn.Parameter(_generic(3))
    model = nn.ParameterList([weights])
    examples = _generic(sum(sizes), 3) * torch.from_numpy(np.repeat(scales, sizes))[:, None]
    setup = GradientSetup([weights], lambda outputs, targets: outputs, max_rows=sum(sizes), one_pass=False)

    def gradients_on(inputs: Tensor) -> BatchGradients:
        def fetch(rows: range) -> tuple[Tensor, None]:
            return inputs[rows.start : rows.stop], None

        batch = Batch(fetch, sizes, torch.arange(len(sizes)), len(sizes))
        return BatchGradients(lambda rows: rows @ weights, batch, setup)

    whole_set = gradients_on(examples * _generic(sum(sizes), 3).flip(1))
    rule.run = RuleRun(model, [weights], torch.tensor(sizes), lambda: 0, whole_set.matrix)
    rule.start()
    return Gradient(rule.direction(gradients_on(examples))).flat([weights])


def _generic(*shape: int) -> Tensor:
    """Numbers from −1 to 1 without a pattern, which depend on no random generator."""
    return torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).square().sin().view(shape)
