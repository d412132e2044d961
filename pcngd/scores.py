"""The built-in scores of a split's predictions. The runner takes them, and the report names them, from this table.

NaN stands for undefined, such as the recall of an absent class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# A class-by-class matrix is logged up to this many classes.
MOST_CLASSES_IN_A_MATRIX = 256


@dataclass(frozen=True)
class Outcomes:
    """What a network made of a split's examples."""

    classes: int
    targets: np.ndarray
    predicted: np.ndarray
    losses: np.ndarray  # the plain cross-entropy
    log_probabilities: np.ndarray | None  # None where they are too many to hold

    @cached_property
    def present(self) -> np.ndarray:
        return np.bincount(self.targets, minlength=self.classes)

    @cached_property
    def named(self) -> np.ndarray:
        return np.bincount(self.predicted, minlength=self.classes)

    @cached_property
    def correct(self) -> np.ndarray:
        return np.bincount(self.targets[self.targets == self.predicted], minlength=self.classes)

    @cached_property
    def ranking(self) -> np.ndarray:
        """Each class's average precision and ROC AUC against the rest, as two rows."""
        assert self.log_probabilities is not None
        by_class = enumerate(self.log_probabilities.T)
        return np.array([_ranking(scores, self.targets == number) for number, scores in by_class]).T


@dataclass(frozen=True)
class Score:
    compute: Callable[[Outcomes], Any]
    title: str | None = None  # of a score that is one share from 0 to 1, which the report's tables then show
    ranks: bool = False  # it needs every probability, so it is not taken on the training set

    def of(self, outcomes: Outcomes) -> Any:
        if self.ranks and outcomes.log_probabilities is None:
            return None
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.compute(outcomes)

    def __call__(self, logits: Any, targets: Any) -> Any:
        """In the form that a user's entry of SCORES has."""
        log_probabilities = logits.detach().cpu().double().log_softmax(1).numpy()
        labels = targets.cpu().numpy()
        losses = -log_probabilities[np.arange(len(labels)), labels]
        return self.of(Outcomes(logits.shape[1], labels, log_probabilities.argmax(1), losses, log_probabilities))


def mean_of_defined(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def _confusion(split: Outcomes) -> np.ndarray | None:
    if split.classes > MOST_CLASSES_IN_A_MATRIX:
        return None
    cells = split.targets * split.classes + split.predicted
    return np.bincount(cells, minlength=split.classes**2).reshape(split.classes, split.classes)


def _ranking(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Ties count as in scikit-learn, whose checks of its input would take longer than a small run's measurement."""
    positives = np.sort(scores[is_positive])
    negatives = np.sort(scores[~is_positive])
    if not len(positives):
        return np.nan, np.nan
    negatives_below = np.searchsorted(negatives, positives)
    negatives_not_above = np.searchsorted(negatives, positives, side="right")
    hits = len(positives) - np.searchsorted(positives, positives)
    false_alarms = len(negatives) - negatives_below
    average_precision = np.mean(hits / (hits + false_alarms))
    area = np.mean(negatives_below + negatives_not_above) / (2 * len(negatives))
    return float(average_precision), float(area)


BUILT_IN_SCORES = {
    "loss": Score(lambda split: np.bincount(split.targets, split.losses, split.classes) / split.present),
    "recall": Score(lambda split: split.correct / split.present),
    "precision": Score(lambda split: split.correct / split.named),
    "f1": Score(lambda split: 2 * split.correct / (split.present + split.named)),
    "macro_recall": Score(lambda split: mean_of_defined(split.correct / split.present), "macro recall"),
    "accuracy": Score(lambda split: split.correct.sum() / split.present.sum(), "accuracy"),
    "confusion": Score(_confusion),
    "average_precision": Score(lambda split: split.ranking[0], ranks=True),
    "roc_auc": Score(lambda split: split.ranking[1], ranks=True),
    "macro_average_precision": Score(lambda split: mean_of_defined(split.ranking[0]), "macro AP", ranks=True),
    "macro_roc_auc": Score(lambda split: mean_of_defined(split.ranking[1]), "macro ROC AUC", ranks=True),
}
TITLES = {name: score.title for name, score in BUILT_IN_SCORES.items() if score.title}
