"""One calibrated prediction from several classifiers': a weighted sum of their held-out logits."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from pcngd.shift.classifiers import (
    Prediction,
    cross_validated,
    discriminant,
    frequencies,
    mixtures,
    selected_columns,
    tree,
)
from pcngd.shift.perceptron import perceptron
from pcngd.shift.sample import Sample, effective_size

# The held-out log-likelihood that a difference between the sides must gain in order to count.
EVIDENCE = 5.0
ALONE = np.log(10_000)  # the log odds beyond which one side counts as alone
LABEL_NOISE = 1e-3  # the chance granted to any outcome, so that one stray example cannot flatten all odds
MAX_COEFFICIENT = 4.0  # where the sides separate, the best coefficient is infinite


@dataclass(frozen=True)
class Stack:
    log_odds: np.ndarray  # of side 1; all 0 if nothing tells the sides apart
    conditionals: np.ndarray  # (examples, 2, classes): the classes' probabilities on each side
    gain: float  # in the labels' held-out log-likelihood, from knowing the side


def stacked(sample: Sample, random: np.random.Generator) -> Stack:
    fitted, counted = _predictions(sample, random)
    predictions = fitted + counted
    log_odds = _side_log_odds(sample, predictions)
    for prediction in counted:  # a count needs no calibration
        log_odds = np.where(np.abs(prediction.side) > ALONE, prediction.side, log_odds)
    # The classes matter only where the other side has mass too.
    overlap = sample.weights * special.expit(-sample.signs * log_odds).clip(min=1e-9)
    return Stack(log_odds, *_conditionals(sample, predictions, overlap))


def _predictions(sample: Sample, random: np.random.Generator) -> tuple[list[Prediction], list[Prediction]]:
    """Those of fitted models, and those that are counts of discrete values."""
    few, many = selected_columns(sample)
    columns = sample.features.shape[1]
    fitted = [
        cross_validated(tree, sample, many if columns <= 4 else few),
        cross_validated(mixtures, sample, many if columns <= 4 else few),
        cross_validated(discriminant, sample, many),
        perceptron(sample, many, random),
    ]
    counted = [cross_validated(frequencies, sample, many)]
    if 0 < max(map(len, few)) <= columns / 2:  # irrelevant columns blur the classifiers that see them
        fitted += [perceptron(sample, few, random), cross_validated(discriminant, sample, few)]
        counted.append(cross_validated(frequencies, sample, few))
    return fitted, counted


def _side_log_odds(sample: Sample, predictions: list[Prediction]) -> np.ndarray:
    log_odds = np.stack([prediction.side for prediction in predictions])
    logits = np.stack([np.zeros_like(log_odds), log_odds], axis=1)
    coefficients, loss = _fit(logits, sample.sides, sample.weights)
    gain = (np.log(2) - loss) * effective_size(sample.weights)
    return coefficients @ log_odds if gain > EVIDENCE else np.zeros(len(sample.sides))


def _conditionals(sample: Sample, predictions: list[Prediction], weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The classes' probabilities on each side, and the log-likelihood that is gained by letting them differ."""
    first, second = np.stack([prediction.labels for prediction in predictions]).transpose(2, 0, 3, 1)
    commons = (second + first) / 2
    differences = (second - first) / 2
    coefficients, pooled_loss = _fit(commons, sample.labels, weights)
    # One side may follow the common rule more closely than the other. That takes one coefficient and no learning,
    # so it shows sooner than a difference that a classifier has to find among all the columns.
    pooled = np.tensordot(coefficients, commons, 1)
    differences = np.concatenate([differences, [pooled, -pooled]])

    coefficients, loss = _fit(np.concatenate([commons, differences * sample.signs]), sample.labels, weights)
    common = np.tensordot(coefficients[: len(commons)], commons, 1)
    # Even a difference that is rejected has a direction, along which the interval is measured.
    difference = np.tensordot(coefficients[len(commons) :] + 1e-6, differences, 1)
    conditionals = special.softmax([common - difference, common + difference], axis=1)
    gain = (pooled_loss - loss) * effective_size(weights)
    return conditionals.transpose(2, 0, 1), gain


def _fit(logits: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients, none negative, for `logits` of shape (predictions, outcomes, examples), and their mean loss.

    scikit-learn's LogisticRegression cannot bound its coefficients, and gives more false alarms in this place.
    """
    logits = np.ascontiguousarray(logits)
    weights = weights / weights.sum()
    examples = np.arange(len(outcomes))
    observed = logits[:, outcomes, examples]

    def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = special.softmax(np.tensordot(coefficients, logits, 1), axis=0)
        explained = (1 - LABEL_NOISE) * probabilities[outcomes, examples]
        likelihoods = explained + LABEL_NOISE / logits.shape[1]
        influence = weights * explained / likelihoods
        gradient = np.tensordot(logits, probabilities * influence, 2) - observed @ influence
        return -weights @ np.log(likelihoods), gradient

    result = optimize.minimize(
        loss_and_gradient,
        np.full(len(logits), 0.2),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, MAX_COEFFICIENT)] * len(logits),
        options={"ftol": 1e-8},
    )
    return result.x, float(result.fun)
