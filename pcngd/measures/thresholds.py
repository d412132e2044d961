"""Scores at other decision thresholds: post-hoc logit adjustment, and the precision-recall curve."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcngd.measures.predictions import MOST_RANKED
from pcngd.scores import Outcomes, mean_of_defined
from pcngd.store.measures import RECALL_LEVELS

# The strengths that are tried, the nearest to 0 first. One below 0 undoes a rule that favours rare classes too much.
STRENGTHS = sorted((eighths / 8 for eighths in range(-8, 33)), key=abs)
FEW_STRENGTHS = [0.0, 0.5, -0.5, 1.0, 1.5, 2.0]
SHIFTED = ("shifted/tau", "shifted/valid_macro_recall", "shifted/test_macro_recall", "shifted/test_recall")


def shifted_scores(valid: Outcomes, test: Outcomes, counts: Sequence[int], strength: float | None) -> dict[str, Any]:
    """After a multiple of the log class frequencies is subtracted from the logits (Menon et al., 2021).

    Unless the multiple's `strength` is given, it is the best on validation data.
    """
    scores: dict[str, Any] = dict.fromkeys(SHIFTED)
    can_choose = valid.log_probabilities is not None and len(valid.targets) > 0
    if test.log_probabilities is None or (strength is None and not can_choose):
        return scores
    log_prior = np.log(np.array(counts) / sum(counts))

    def recalls(split: Outcomes, strength: float) -> np.ndarray:
        predicted = (split.log_probabilities - strength * log_prior).argmax(1)
        correct = np.bincount(split.targets[predicted == split.targets], minlength=split.classes)
        with np.errstate(invalid="ignore"):
            return correct / split.present

    def validation_score(strength: float) -> float:
        return mean_of_defined(recalls(valid, strength))

    if strength is None:
        is_cheap = len(valid.targets) * len(counts) < MOST_RANKED // len(STRENGTHS)
        strength = max(STRENGTHS if is_cheap else FEW_STRENGTHS, key=validation_score)
    scores["shifted/tau"] = strength
    scores["shifted/test_recall"] = recalls(test, strength)
    scores["shifted/test_macro_recall"] = mean_of_defined(scores["shifted/test_recall"])
    if can_choose:
        scores["shifted/valid_macro_recall"] = validation_score(strength)
    return scores


def precision_curve(test: Outcomes, rare_class: int) -> dict[str, np.ndarray | None]:
    """For two classes: at even levels of recall, the precision of the highest threshold that reaches the level."""
    if test.classes != 2 or test.log_probabilities is None:
        return {}
    odds = test.log_probabilities[:, rare_class] - test.log_probabilities[:, 1 - rare_class]
    positives = np.sort(odds[test.targets == rare_class])
    if not len(positives):
        return {"test/precision_at_recall": None}
    needed = np.ceil(np.arange(RECALL_LEVELS) * len(positives) / (RECALL_LEVELS - 1)).astype(int).clip(min=1)
    thresholds = positives[-needed]
    hits = len(positives) - np.searchsorted(positives, thresholds)
    flagged = len(odds) - np.searchsorted(np.sort(odds), thresholds)
    return {"test/precision_at_recall": hits / flagged}
