"""Classifiers of side and class. Each predicts an example from a fit to the other folds."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.tree import DecisionTreeClassifier

from pcngd.shift.sample import FOLDS, Sample, effective_size

FEW_COLUMNS = 12  # the most that a tree is given
MANY_COLUMNS = 1024  # the most that the discriminant is given
FALSE_COLUMNS = 0.05  # the expected number of irrelevant columns that are selected
SPLIT_COST = 6.0  # the log-likelihood that a split must gain, besides 1 for each cell
MAX_LEAVES = 128
PROBED_ROWS = 2000  # the examples that show whether rows repeat
MAX_COMPONENTS = 4
EXAMPLES_PER_COMPONENT = 250


@dataclass(frozen=True)
class Prediction:
    side: np.ndarray  # (examples,): the log odds of side 1, given the features
    labels: np.ndarray  # (examples, 2, classes): the classes' logits, were the example on side 0 or on side 1


# From the sample, the mask of its training rows and the columns, to the other rows' logits: (rows, 2 · classes).
Classifier = Callable[[Sample, np.ndarray, np.ndarray], np.ndarray]


def cross_validated(classifier: Classifier, sample: Sample, columns: list[np.ndarray]) -> Prediction:
    logits = np.zeros((len(sample.labels), 2 * sample.classes))
    for fold in range(FOLDS):
        train = sample.folds != fold
        if len(columns[fold]):
            logits[~train] = classifier(sample, train, columns[fold])
    labels = logits.reshape(-1, 2, sample.classes)
    sides = special.logsumexp(labels, axis=2)
    return Prediction(sides[:, 1] - sides[:, 0], labels - sides[..., None])


def selected_columns(sample: Sample) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each fold, from the others: the few columns whose mean or spread tells cells apart, and many of the best."""
    cells = 2 * sample.classes
    columns = sample.features.shape[1]
    counts = np.zeros((FOLDS, cells, 1))
    sums = np.zeros((FOLDS, 3, cells, columns))  # of the first, second and fourth powers
    for fold in range(FOLDS):
        inside = sample.folds == fold
        members = np.eye(cells, dtype=np.float32)[sample.cells[inside]].T
        features = sample.features[inside]
        squares = features**2
        counts[fold, :, 0] = members.sum(1)
        sums[fold] = [members @ power for power in (features, squares, squares**2)]

    few = []
    many = []
    critical = stats.chi2.isf(FALSE_COLUMNS / (2 * columns), cells - 1)
    for fold in range(FOLDS):
        count = counts.sum(0) - counts[fold]
        total = sums.sum(0) - sums[fold]
        # An analysis of variance, of each column and of its square.
        moments = total.sum(1) / count.sum()
        between_cells = (count * (total[:2] / count - moments[:2, None]) ** 2).sum(1)
        variances = (moments[1:] - moments[:2] ** 2).clip(min=1e-4)
        statistic = (between_cells / variances).max(0)
        order = np.argsort(-statistic, kind="stable")
        few.append(order[statistic[order] > critical][:FEW_COLUMNS])
        many.append(np.sort(order[:MANY_COLUMNS]))
    return few, many


def discriminant(sample: Sample, train: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Linear discriminant analysis, which scikit-learn has without weights. It suits many dense columns."""
    features = sample.features[:, columns]
    cells = sample.cells[train]
    weights = sample.weights[train].astype(np.float32)
    members = np.eye(2 * sample.classes, dtype=np.float32)[cells].T * weights
    rows = features[train]
    means = members @ rows / members.sum(1, keepdims=True)
    rows -= means[cells]
    rows *= np.sqrt(weights / weights.sum())[:, None]
    ridge = 1e-3 + len(columns) / effective_size(weights)
    covariance = (rows.T @ rows).astype(float) + ridge * np.eye(len(columns))
    slopes = linalg.solve(covariance, means.T, assume_a="pos")
    return features[~train] @ slopes.astype(np.float32) - (means.T * slopes).sum(0) / 2


def mixtures(sample: Sample, train: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A Gaussian mixture for each side, blind to classes. It sees how far off a cluster is, where odds level out."""
    features = sample.features[:, columns].astype(float)
    random = np.random.default_rng(0)
    log_densities = []
    for side in (0, 1):
        rows = np.flatnonzero(train & (sample.sides == side))
        count = min(len(rows), MAX_COMPONENTS * EXAMPLES_PER_COMPONENT)
        drawn = random.choice(rows, count, p=sample.weights[rows] / sample.weights[rows].sum())
        components = min(MAX_COMPONENTS, 1 + count // 100)
        mixture = GaussianMixture(components, tol=0.03, reg_covar=1e-3, max_iter=8, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a poor fit gets no say
            mixture.fit(features[drawn])
        log_densities.append(mixture.score_samples(features[~train]))
    log_odds = (log_densities[1] - log_densities[0]).clip(-100, 100)
    return np.repeat(np.outer(log_odds, [-0.5, 0.5]), sample.classes, axis=1)


def tree(sample: Sample, train: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """It finds sharp edges, which smooth classifiers blur."""
    features = sample.features[:, columns]
    weights = sample.weights[train]
    model = DecisionTreeClassifier(
        criterion="entropy",
        min_samples_leaf=5,
        max_leaf_nodes=MAX_LEAVES,
        min_impurity_decrease=(SPLIT_COST + 2 * sample.classes) / effective_size(weights) / np.log(2),
        random_state=0,
    )
    leaves = model.fit(features[train], sample.cells[train], sample_weight=weights).apply(features)
    counts = _counts(sample, train, leaves)
    return _logits(counts, prior=1 / (1 + counts.sum((1, 2))))[leaves[~train]]


def frequencies(sample: Sample, train: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Counts of each distinct row, where rows repeat enough. On continuous features its logits are 0."""
    probed = sample.features[:PROBED_ROWS, columns]
    if len(np.unique(_hashes(probed))) > len(probed) / 2:
        return np.zeros(((~train).sum(), 2 * sample.classes))
    _, values = np.unique(_hashes(sample.features[:, columns]), return_inverse=True)
    counts = _counts(sample, train, values)
    # A value has no thin tail: seen 14 times, and on one side only, it is that side's alone.
    on_both_sides = counts.sum(2).all(1)
    seen = counts.sum((1, 2)).clip(max=200)
    prior = np.where(on_both_sides, 0.5, np.exp(-seen / 2))
    return _logits(counts, prior)[values[~train]]


def _hashes(rows: np.ndarray) -> np.ndarray:
    factors = np.random.default_rng(0).integers(2**62, size=rows.shape[1])
    return np.ascontiguousarray(rows).view(np.int32) @ factors


def _counts(sample: Sample, train: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """By part, side and class. They sum to the effective number of examples."""
    counts = np.zeros((parts.max() + 1, 2, sample.classes))
    weights = sample.weights[train]
    np.add.at(counts, (parts[train], sample.sides[train], sample.labels[train]), weights)
    return counts * effective_size(weights) / weights.sum()


def _logits(counts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """`prior` is added to the count of each side of a part. A side's classes lean on those of the whole part."""
    pooled = counts.sum(1, keepdims=True) + 0.5
    labels = counts + 2 * pooled / pooled.sum(2, keepdims=True)
    sides = counts.sum(2, keepdims=True) + prior[:, None, None]
    return np.log(sides * labels / labels.sum(2, keepdims=True)).reshape(len(counts), -1)
