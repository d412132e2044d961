"""The formulas, written out with plain autograd. Nothing here comes from pcngd."""

from functools import partial

import torch
from torch.nn import functional as F


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def flat_grad(model):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable(model))


def gradient(value, model):
    parts = torch.autograd.grad(value, trainable(model), retain_graph=True, materialize_grads=True)
    return flat(part.to_dense() for part in parts)


def summed_gradient(model, inputs, targets):
    return gradient(F.cross_entropy(model(inputs), targets, reduction="sum"), model)


def group_gradients(model, inputs, targets, groups=None, loss=None):
    """By group number, through one joint forward pass."""
    groups = targets if groups is None else groups
    logits = model(inputs)
    losses = loss(logits, targets) if loss else F.cross_entropy(logits, targets, reduction="none")
    return {int(group): gradient(losses[groups == group].sum(), model) for group in groups.unique()}


def accumulated_gradients(run, batches, model=None, loss=None):
    """By rising class, through one forward pass for each batch. Targets of −100 are left out."""
    sums = {}
    for inputs, targets in batches:
        losses = (loss or partial(F.cross_entropy, reduction="none"))(run(inputs), targets)
        for number in targets[targets != -100].unique().tolist():
            sums[number] = sums.get(number, 0) + gradient(losses[targets == number].sum(), model or run)
    return dict(sorted(sums.items()))


def descend(model, direction, rate):
    with torch.no_grad():
        for parameter, part in zip(
            trainable(model), direction.split([p.numel() for p in trainable(model)]), strict=True
        ):
            parameter -= rate * part.view_as(parameter)


def normalised_sum(gradients):
    return sum(g / g.norm().clamp(min=1e-12) for g in gradients)


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
