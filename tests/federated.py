"""Small runs on clients, round by round, and the plain loop that they must equal."""

import copy

import naive
import torch
from torch.nn.utils import vector_to_parameters

import CodeBlocks

COUNTS = (40, 17, 6)


def bricks(data, **params):
    common = {"Architecture": "MultiPerceptron", "precision": "fp64", "seed": 3, "device": "cpu", "wandb": "off"}
    return CodeBlocks.Bricks({**common, "LR": 0.1, "BS": 5, "gradient_sample": 0, **data, **params})


def flat(model):
    return naive.flat(model.parameters())


def one_round(made):
    planned = made.draw_batch()
    made.update(made.direction(planned))
    return planned


def after(data, rounds, **params):
    made = bricks(data, **params)
    for _ in range(rounds):
        one_round(made)
    return flat(made.model)


def examples(made, rows):
    return made._trainer.splits["train"].take(torch.tensor([row for row in rows if row >= 0]))


def gradient(model, weights, inputs, targets, normalised=False):
    """The batch's mean gradient at `weights`, or the sum of its classes' unit gradients."""
    model = copy.deepcopy(model)
    vector_to_parameters(weights.clone(), model.parameters())
    if normalised:
        return naive.normalised_sum(naive.group_gradients(model, inputs, targets).values())
    return naive.summed_gradient(model, inputs, targets) / len(targets)


def path(made, start, job, rates, normalised=False, decay=0.0):
    """A client's weights before each of its steps and after the last, and the directions between."""
    weights, directions = [start], []
    for rows, rate in zip(job.batches, rates, strict=False):
        directions.append(gradient(made.model, weights[-1], *examples(made, rows), normalised) + decay * weights[-1])
        weights.append(weights[-1] - rate * directions[-1])
    return torch.stack(weights), torch.stack(directions)


def close(first, second, tolerance=1e-10):
    return (first - second).norm() <= tolerance * second.norm()
