"""Classifiers of side and class. Each judges an example by a fit to the other folds."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.tree import DecisionTreeClassifier

from pcngd.shift.sample import FOLDS, Sample, effective_size

FEW_COLUMNS, MANY_COLUMNS = 12, 1024  # the most that a tree is given, and that the discriminant is
FALSE_COLUMNS = 0.05  # the expected number of irrelevant columns that pass for telling
SPLIT_COST = 6.0  # the log-likelihood that a split must gain, besides 1 for each cell
MOST_LEAVES = 128
MOST_COMPONENTS, EXAMPLES_A_COMPONENT = 4, 400


@dataclass(frozen=True)
class Opinion:
    side: np.ndarray  # (examples,): the log odds of side 1, given the features
    labels: np.ndarray  # (examples, 2, classes): the classes' logits, were the example on side 0 or on side 1


# From the sample, the rows to learn from, the rows to judge and the columns, to logits of shape (rows, 2 · classes).
Learner = Callable[[Sample, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def held_out(learner: Learner, sample: Sample, columns: list[np.ndarray]) -> Opinion:
    logits = np.zeros((len(sample.labels), 2 * sample.classes))
    for fold in range(FOLDS):
        judged = sample.folds == fold
        if len(columns[fold]):
            logits[judged] = learner(sample, ~judged, judged, columns[fold])
    labels = logits.reshape(-1, 2, sample.classes)
    sides = special.logsumexp(labels, axis=2)
    return Opinion(sides[:, 1] - sides[:, 0], labels - sides[..., None])


def ranked_columns(sample: Sample) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each fold, from the others: the few columns whose mean or spread tells cells apart, and many of the best."""
    cells, columns = 2 * sample.classes, sample.features.shape[1]
    counts, sums = np.zeros((FOLDS, cells, 1)), np.zeros((FOLDS, 3, cells, columns))
    for fold in range(FOLDS):
        inside = sample.folds == fold
        members, features = np.eye(cells, dtype=np.float32)[sample.cells[inside]].T, sample.features[inside]
        counts[fold, :, 0], squares = members.sum(1), features**2
        sums[fold] = [members @ power for power in (features, squares, squares**2)]
    few, many = [], []
    needed = stats.chi2.isf(FALSE_COLUMNS / (2 * columns), cells - 1)
    for fold in range(FOLDS):
        count, total = counts.sum(0) - counts[fold], sums.sum(0) - sums[fold]
        overall = total.sum(1) / count.sum()
        # An analysis of variance, of each column and of its square.
        between = (count * (total[:2] / count - overall[:2, None]) ** 2).sum(1)
        evidence = (between / (overall[1:] - overall[:2] ** 2).clip(min=1e-4)).max(0)
        order = np.argsort(-evidence, kind="stable")
        few.append(order[evidence[order] > needed][:FEW_COLUMNS])
        many.append(np.sort(order[:MANY_COLUMNS]))
    return few, many


def discriminant(sample: Sample, known: np.ndarray, judged: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Linear discriminant analysis, which scikit-learn has without weights. It suits many dense columns."""
    features = sample.features if len(columns) == sample.features.shape[1] else sample.features[:, columns]
    rows, cells, weights = features[known], sample.cells[known], sample.weights[known].astype(np.float32)
    members = np.eye(2 * sample.classes, dtype=np.float32)[cells].T * weights
    means = members @ rows / members.sum(1, keepdims=True)
    rows -= means[cells]
    rows *= np.sqrt(weights / weights.sum())[:, None]
    ridge = 1e-3 + len(columns) / effective_size(weights)
    slopes = linalg.solve((rows.T @ rows).astype(float) + ridge * np.eye(len(columns)), means.T, assume_a="pos")
    return features[judged] @ slopes.astype(np.float32) - (means.T * slopes).sum(0) / 2


def mixtures(sample: Sample, known: np.ndarray, judged: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A Gaussian mixture for each side, blind to classes. It sees how far off a cluster is, where odds level out."""
    features, random, densities = sample.features[:, columns].astype(float), np.random.default_rng(0), []
    for side in (0, 1):
        rows = np.flatnonzero(known & (sample.sides == side))
        count = min(len(rows), MOST_COMPONENTS * EXAMPLES_A_COMPONENT)
        drawn = random.choice(rows, count, p=sample.weights[rows] / sample.weights[rows].sum())
        components = min(MOST_COMPONENTS, 1 + count // 100)
        mixture = GaussianMixture(components, tol=0.01, reg_covar=1e-3, max_iter=20, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a poor fit gets no say
            densities.append(mixture.fit(features[drawn]).score_samples(features[judged]))
    odds = (densities[1] - densities[0]).clip(-100, 100)
    return np.repeat(np.outer(odds, [-0.5, 0.5]), sample.classes, axis=1)


def tree(sample: Sample, known: np.ndarray, judged: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """It finds sharp edges and discrete values, which smooth classifiers blur."""
    features, cells, weights = sample.features[:, columns], sample.cells[known], sample.weights[known]
    size = effective_size(weights)
    fitted = DecisionTreeClassifier(
        criterion="entropy",
        min_samples_leaf=5,
        max_leaf_nodes=MOST_LEAVES,
        min_impurity_decrease=(SPLIT_COST + 2 * sample.classes) / size / np.log(2),
        random_state=0,
    ).fit(features[known], cells, sample_weight=weights)
    leaves = fitted.apply(features)
    counts = np.zeros((leaves.max() + 1, 2, sample.classes))
    np.add.at(counts, (leaves[known], sample.sides[known], sample.labels[known]), weights * size / weights.sum())
    # A side's classes lean on the leaf's. The sides get hardly any prior, so that a pure leaf reads as one side's.
    pooled = counts.sum(1, keepdims=True) + 0.5
    labels = counts + 2 * pooled / pooled.sum(2, keepdims=True)
    sides = counts.sum(2, keepdims=True)
    sides += 1 / (1 + sides.sum(1, keepdims=True))
    return np.log(sides * labels / labels.sum(2, keepdims=True)).reshape(len(counts), -1)[leaves[judged]]
