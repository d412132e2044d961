"""The formulas, written out with plain autograd. Nothing here comes from pcngd."""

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


def normalised_sum(gradients):
    return sum(g / g.norm().clamp(min=1e-12) for g in gradients)


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
