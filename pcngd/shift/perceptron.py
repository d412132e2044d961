"""A small perceptron that predicts the side, and the class on either side. All folds train at once.

scikit-learn's MLPClassifier is slower in its place, and blurs an edge more; docs/shift.md has the figures.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.shift.classifiers import Prediction
from pcngd.shift.sample import FOLDS, Sample

WIDTHS = (64, 32)
BATCH_SIZE = 128
LEARNING_RATE = 0.08
BETAS = (0.9, 0.99)
STEPS_PER_ROUND = 25
MAX_ROUNDS = 24
PATIENCE = 3  # rounds without progress
MIN_IMPROVEMENT = 7e-4  # in held-out loss, for a round to count as progress
EMA_DECAY = 0.95  # of the weights' moving average, which makes the predictions


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def perceptron(sample: Sample, columns: list[np.ndarray], random: np.random.Generator) -> Prediction:
    """The side's and the classes' outputs are each taken from the round with their lowest held-out loss."""
    used = np.unique(np.concatenate(columns))
    features = torch.from_numpy(np.ascontiguousarray(sample.features[:, used]))
    sides, labels, weights = map(torch.from_numpy, (sample.sides, sample.labels, sample.weights / 2))
    # A fold's network sees that fold's columns alone, and at a total variance of 1.
    scales = np.stack([np.isin(used, of_fold) / np.sqrt(max(1, len(of_fold))) for of_fold in columns])
    masks = torch.from_numpy(scales).float()[:, None]
    held_out = [np.flatnonzero(sample.folds == fold) for fold in range(FOLDS)]
    held_out_inputs = [features[rows] * mask for rows, mask in zip(held_out, masks, strict=True)]
    sample_order = np.argsort(np.concatenate(held_out))

    parameters = _initial_parameters([len(used), *WIDTHS, 1 + 2 * sample.classes], random)
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, BETAS, fused=True)
    best_losses = [np.inf, np.inf]
    best_outputs = [torch.empty(0), torch.empty(0)]
    stale_rounds = 0
    for _ in range(MAX_ROUNDS):
        for rows in _batches(sample, random):
            outputs = _forward(parameters, F.embedding(rows, features).mul_(masks))
            side_loss, label_loss = _losses(outputs.flatten(0, 1), sides[rows.flatten()], labels[rows.flatten()])
            optimizer.zero_grad()
            (side_loss + label_loss).mean().backward()
            optimizer.step()
            for average, parameter in zip(averages, parameters, strict=True):
                average.lerp_(parameter.detach(), 1 - EMA_DECAY)

        by_fold = []
        for fold, inputs in enumerate(held_out_inputs):
            network = [average[fold, None] for average in averages]
            by_fold.append(_forward(network, inputs[None])[0])
        outputs = torch.cat(by_fold)[sample_order]
        stale_rounds += 1
        for head, losses in enumerate(_losses(outputs, sides, labels)):
            loss = float((losses * weights).sum())
            if loss < best_losses[head] - MIN_IMPROVEMENT:
                stale_rounds = 0
            if loss < best_losses[head]:
                best_losses[head] = loss
                best_outputs[head] = outputs
        if stale_rounds == PATIENCE:
            break

    for_side, for_labels = (outputs.double().numpy() for outputs in best_outputs)
    common, difference = np.split(for_labels[:, 1:], 2, axis=1)
    return Prediction(for_side[:, 0], np.stack([common - difference, common + difference], axis=1))


def _batches(sample: Sample, random: np.random.Generator) -> Tensor:
    """One round's rows, of shape (steps, folds, batch). Each fold's are drawn by weight from the other folds."""
    by_fold = []
    for fold in range(FOLDS):
        weights = sample.weights * (sample.folds != fold)
        by_fold.append(random.choice(len(weights), (STEPS_PER_ROUND, BATCH_SIZE), p=weights / weights.sum()))
    return torch.from_numpy(np.stack(by_fold, axis=1))


def _initial_parameters(widths: list[int], random: np.random.Generator) -> list[Tensor]:
    """Weights and biases in turn, from numpy's generator so that the caller's torch seed is left alone."""
    parameters = []
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        is_last = layer == len(widths) - 2
        weight = random.normal(0, 0 if is_last else 1.4, (FOLDS, fan_in, fan_out))
        bias = random.normal(0, 1 if layer == 0 else 0, (FOLDS, 1, fan_out))
        parameters += [weight, bias]
    return [torch.from_numpy(values).float().requires_grad_() for values in parameters]


def _forward(parameters: list[Tensor], inputs: Tensor) -> Tensor:
    """Weights are of order 1 and scaled in use, so that one learning rate suits any number of columns."""
    values = torch.baddbmm(parameters[1], inputs, parameters[0])
    for weight, bias in zip(parameters[2::2], parameters[3::2], strict=True):
        values = torch.baddbmm(bias, values.relu(), weight, beta=0.2, alpha=weight.shape[1] ** -0.5)
    return values


def _losses(outputs: Tensor, sides: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' logits are a common part, plus or minus a difference: both sides teach what they share."""
    signs = 2 * sides - 1
    common, difference = outputs.T[1:].chunk(2)
    logits = (common + signs * difference)[None]  # with the classes first, softmax is several times faster
    return F.softplus(-signs * outputs[:, 0]), F.cross_entropy(logits, labels[None], reduction="none")[0]
