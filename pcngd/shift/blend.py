"""One calibrated opinion from several classifiers': a weighted sum of their held-out logits."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from pcngd.shift.learners import Opinion, discriminant, held_out, mixtures, ranked_columns, table, tree
from pcngd.shift.network import perceptron
from pcngd.shift.sample import Sample, effective_size

# The held-out log-likelihood that a difference between the sides must gain in order to count. Chance seldom gives 5.
EVIDENCE = 6.0
ALONE = np.log(10_000)  # the log odds beyond which one side counts as alone
SLIP = 1e-3  # the chance granted to any outcome, so that one stray example cannot flatten all odds
LARGEST_FACTOR = 4.0  # where the sides separate, the best factor is infinite


@dataclass(frozen=True)
class Blend:
    log_odds: np.ndarray  # of side 1; all 0 if nothing tells the sides apart
    conditionals: np.ndarray  # (examples, 2, classes): the classes' probabilities on each side
    labels_differ: bool  # whether knowing the side helps to predict the class


def blended(sample: Sample, random: np.random.Generator) -> Blend:
    opinions, counted = _opinions(sample, random)
    odds = np.stack([opinion.side for opinion in opinions])
    factors, loss = _fit(np.stack([np.zeros_like(odds), odds], axis=1), sample.sides, sample.weights)
    sides_differ = (np.log(2) - loss) * effective_size(sample.weights) > EVIDENCE
    log_odds = factors @ odds * sides_differ
    for opinion in counted:  # a count needs no calibration
        log_odds = np.where(np.abs(opinion.side) > ALONE, opinion.side, log_odds)

    # The classes matter only where the other side has mass too.
    overlap = sample.weights * special.expit(-sample.signs * log_odds).clip(min=1e-9)
    logits = np.stack([opinion.labels.transpose(1, 2, 0) for opinion in opinions], axis=1)
    common, difference = (logits[1] + logits[0]) / 2, (logits[1] - logits[0]) / 2
    _, blind_loss = _fit(common, sample.labels, overlap)
    factors, loss = _fit(np.concatenate([common, difference * sample.signs]), sample.labels, overlap)
    labels_differ = (blind_loss - loss) * effective_size(overlap) > EVIDENCE
    of_common, of_difference = np.split(factors, 2)
    # Even a difference that is rejected has a direction, along which the interval is measured.
    common, difference = np.tensordot(of_common, common, 1), np.tensordot(of_difference + 1e-6, difference, 1)
    conditionals = special.softmax([common - difference, common + difference], axis=1)
    return Blend(log_odds, conditionals.transpose(2, 0, 1), bool(labels_differ))


def _opinions(sample: Sample, random: np.random.Generator) -> tuple[list[Opinion], list[Opinion]]:
    """All of them, and those among them that are counts of discrete values."""
    few, many = ranked_columns(sample)
    columns = sample.features.shape[1]
    counted = [held_out(table, sample, many)]
    opinions = [held_out(learner, sample, many if columns <= 4 else few) for learner in (tree, mixtures)]
    opinions += [held_out(discriminant, sample, many), perceptron(sample, many, random)]
    if 0 < max(map(len, few)) <= columns / 2:  # irrelevant columns blur those that see them
        opinions.append(perceptron(sample, few, random))
        counted.append(held_out(table, sample, few))
    return opinions + counted, counted


def _fit(logits: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The factors, none negative, for `logits` of shape (opinions, outcomes, examples), and their mean loss."""
    logits, weights, examples = np.ascontiguousarray(logits), weights / weights.sum(), np.arange(len(outcomes))
    observed, slip = logits[:, outcomes, examples], SLIP / logits.shape[1]

    def loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
        chances = special.softmax(np.tensordot(factors, logits, 1), axis=0)
        right = (1 - SLIP) * chances[outcomes, examples]
        pull = weights * right / (right + slip)
        return -weights @ np.log(right + slip), np.tensordot(logits, chances * pull, 2) - observed @ pull

    bounds = [(0, LARGEST_FACTOR)] * len(logits)
    start = np.full(len(logits), 0.2)
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
    return found.x, float(found.fun)
