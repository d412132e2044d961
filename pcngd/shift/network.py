"""A small perceptron that predicts the side, and the class on either side. All folds train at once."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adam import adam

from pcngd.shift.learners import Opinion
from pcngd.shift.sample import FOLDS, Sample

WIDTHS, BATCH = (64, 32), 128
STEPS_IN_A_ROUND, MOST_ROUNDS, PATIENCE = 25, 24, 3
LEAST_GAIN = 7e-4  # in held-out loss, for a round to count as progress
ADAM: dict[str, Any] = {"lr": 0.08, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.0}
MEMORY = 0.95  # of the running mean of the weights, which is what judges


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def perceptron(sample: Sample, columns: list[np.ndarray], random: np.random.Generator) -> Opinion:
    """The side's and the classes' outputs are each taken from the round with their lowest held-out loss."""
    used = np.unique(np.concatenate(columns))
    features = torch.from_numpy(np.ascontiguousarray(sample.features[:, used]))
    sides, labels, weights = map(torch.from_numpy, (sample.sides, sample.labels, sample.weights / 2))
    # A fold's network sees that fold's columns alone, and at a total variance of 1.
    gates = _tensor(np.stack([np.isin(used, own) / np.sqrt(max(1, len(own))) for own in columns]))[:, None]
    layers = _initial([len(used), *WIDTHS, 1 + 2 * sample.classes], random)
    averaged = [layer.detach().clone() for layer in layers]
    # Adam as a function: its class imports torch's compiler, which takes longer than most estimates.
    first, second = ([torch.zeros_like(layer) for layer in layers] for _ in range(2))
    steps = [_tensor(np.zeros(())) for _ in layers]

    judged = [np.flatnonzero(sample.folds == fold) for fold in range(FOLDS)]
    judged_features = [features[rows][None] * gates[fold] for fold, rows in enumerate(judged)]
    places = np.argsort(np.concatenate(judged))
    known = [sample.weights * (sample.folds != fold) for fold in range(FOLDS)]

    lowest, best, stale = [np.inf, np.inf], [torch.empty(0), torch.empty(0)], 0
    for _ in range(MOST_ROUNDS):
        batches = [random.choice(len(places), (STEPS_IN_A_ROUND, BATCH), p=own / own.sum()) for own in known]
        for rows in torch.from_numpy(np.stack(batches, axis=1)):
            outputs = _outputs(layers, F.embedding(rows, features).mul_(gates)).flatten(0, 1)
            side_loss, label_loss = _losses(outputs, sides[rows.flatten()], labels[rows.flatten()])
            gradients = list(torch.autograd.grad((side_loss + label_loss).mean(), layers))
            with torch.no_grad():
                adam(layers, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False, **ADAM)
                for mean, layer in zip(averaged, layers, strict=True):
                    mean.lerp_(layer, 1 - MEMORY)
        by_fold = [_outputs([mean[f : f + 1] for mean in averaged], rows)[0] for f, rows in enumerate(judged_features)]
        outputs, stale = torch.cat(by_fold)[places], stale + 1
        for part, losses in enumerate(_losses(outputs, sides, labels)):
            loss = float((losses * weights).sum())
            stale = 0 if loss < lowest[part] - LEAST_GAIN else stale
            if loss < lowest[part]:
                lowest[part], best[part] = loss, outputs
        if stale == PATIENCE:
            break
    common, difference = best[1][:, 1:].double().numpy().reshape(-1, 2, sample.classes).swapaxes(0, 1)
    return Opinion(best[0][:, 0].double().numpy(), np.stack([common - difference, common + difference], axis=1))


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _initial(widths: list[int], random: np.random.Generator) -> list[Tensor]:
    """Weights and biases in turn, from numpy's generator so that the caller's torch seed is left alone."""
    shapes = [(FOLDS, rows, width) for before, width in pairwise(widths) for rows in (before, 1)]
    scales = [1.4, 1.0, *[1.4, 0.0] * (len(widths) - 3), 0.0, 0.0]
    return [
        _tensor(random.normal(0, scale, shape)).requires_grad_() for scale, shape in zip(scales, shapes, strict=True)
    ]


def _outputs(layers: list[Tensor], inputs: Tensor) -> Tensor:
    """Weights are of order 1 and scaled in use, so that one learning rate suits any number of columns."""
    values = torch.baddbmm(layers[1], inputs, layers[0])
    for weight, bias in zip(layers[2::2], layers[3::2], strict=True):
        values = torch.baddbmm(bias, values.relu(), weight, beta=0.2, alpha=weight.shape[1] ** -0.5)
    return values


def _losses(outputs: Tensor, sides: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' logits are a common part, plus or minus a difference: both sides teach what they share."""
    signs = 2 * sides - 1
    common, difference = outputs.T[1:].chunk(2)
    logits = (common + signs * difference)[None]  # with the classes first, softmax is several times faster
    return F.softplus(-signs * outputs[:, 0]), F.cross_entropy(logits, labels[None], reduction="none")[0]
