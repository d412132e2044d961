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
GLANCE = 2000  # the examples that show whether rows repeat
MOST_COMPONENTS, EXAMPLES_A_COMPONENT = 4, 250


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
        mixture = GaussianMixture(components, tol=0.03, reg_covar=1e-3, max_iter=8, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a poor fit gets no say
            densities.append(mixture.fit(features[drawn]).score_samples(features[judged]))
    odds = (densities[1] - densities[0]).clip(-100, 100)
    return np.repeat(np.outer(odds, [-0.5, 0.5]), sample.classes, axis=1)


def tree(sample: Sample, known: np.ndarray, judged: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """It finds sharp edges, which smooth classifiers blur."""
    features, cells, weights = sample.features[:, columns], sample.cells[known], sample.weights[known]
    fitted = DecisionTreeClassifier(
        criterion="entropy",
        min_samples_leaf=5,
        max_leaf_nodes=MOST_LEAVES,
        min_impurity_decrease=(SPLIT_COST + 2 * sample.classes) / effective_size(weights) / np.log(2),
        random_state=0,
    ).fit(features[known], cells, sample_weight=weights)
    counts = _counts(sample, known, leaves := fitted.apply(features))
    return _logits(counts, prior=1 / (1 + counts.sum((1, 2))))[leaves[judged]]


def table(sample: Sample, known: np.ndarray, judged: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Counts of each distinct row, where rows repeat enough. It has no opinion on continuous features."""
    glance = sample.features[:GLANCE, columns]
    if len(np.unique(_hashes(glance))) > len(glance) / 2:
        return np.zeros((judged.sum(), 2 * sample.classes))
    values = np.unique(_hashes(sample.features[:, columns]), return_inverse=True)[1]
    counts = _counts(sample, known, values)
    # A value has no thin tail: seen 14 times, and on one side only, it is that side's alone.
    prior = np.where(counts.sum(2).all(1), 0.5, np.exp(-counts.sum((1, 2)).clip(max=200) / 2))
    return _logits(counts, prior)[values[judged]]


def _hashes(rows: np.ndarray) -> np.ndarray:
    factors = np.random.default_rng(0).integers(2**62, size=rows.shape[1])
    return np.ascontiguousarray(rows).view(np.int32) @ factors


def _counts(sample: Sample, known: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """By part, side and class. They sum to the effective number of examples."""
    counts, weights = np.zeros((parts.max() + 1, 2, sample.classes)), sample.weights[known]
    np.add.at(counts, (parts[known], sample.sides[known], sample.labels[known]), weights)
    return counts * effective_size(weights) / weights.sum()


def _logits(counts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """`prior` is added to the count of each side of a part. A side's classes lean on those of the whole part."""
    pooled = counts.sum(1, keepdims=True) + 0.5
    labels = counts + 2 * pooled / pooled.sum(2, keepdims=True)
    sides = counts.sum(2, keepdims=True) + prior[:, None, None]
    return np.log(sides * labels / labels.sum(2, keepdims=True)).reshape(len(counts), -1)
