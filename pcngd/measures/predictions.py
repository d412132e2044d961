"""Measures of a split's predictions."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.matrix import cosine_matrix
from pcngd.store.measures import RECALL_LEVELS
from pcngd.training.trainer import Trainer

Measures = dict[str, Tensor | None]

# A class-by-class matrix is logged up to this many classes.
MOST_CLASSES_IN_A_MATRIX = 256
# Ranking and shifting need every example's score for every class: at most this many.
MOST_RANKED = 2**25
RANKING_SCORES = ("average_precision", "roc_auc", "macro_average_precision", "macro_roc_auc")
# The τ that are tried, the nearest to 0 first. One below 0 undoes a rule that favours the rare classes too much.
SHIFTS = sorted((eighths / 8 for eighths in range(-8, 33)), key=abs)


@dataclass(frozen=True)
class Predictions:
    """On the host."""

    targets: Tensor
    predicted: Tensor
    losses: Tensor
    log_probabilities: Tensor | None  # None for the training split, and where they are too many
    feature_sums: Tensor | None  # for the training split: by class, of the last linear layer's inputs


@torch.no_grad()
def predict(trainer: Trainer[Any], name: str, pieces: Sequence[Tensor | range], rows: Tensor | None) -> Predictions:
    """`pieces` are this process's part of the split, or of its `rows`."""
    split, head, classes = trainer.splits[name], trainer.anatomy.last_linear, len(trainer.data.names)
    losses, predicted = split.targets.new_zeros(len(split), dtype=torch.float64), torch.zeros_like(split.targets)
    is_ranked = name != "train" and len(split) * classes <= MOST_RANKED
    scores = losses.new_zeros(len(split) if is_ranked else 0, classes)
    head = head if name == "train" else None
    features = losses.new_zeros(classes, head.in_features if head else 0)
    with _inputs_of(head) as received:
        for piece in pieces:
            where = slice(piece.start, piece.stop) if isinstance(piece, range) else piece
            inputs, targets = split.take(piece)
            logits = trainer.model(inputs)
            losses[where], predicted[where] = cross_entropy(logits, targets).double(), logits.argmax(1)
            if is_ranked:
                scores[where] = logits.double().log_softmax(1)
            if received:
                by_example = received.pop().reshape(len(piece), -1, features.shape[1]).mean(1)
                features.index_add_(0, targets, by_example.double())
    trainer.machine.all_reduce(losses, predicted, scores, features)
    targets, predicted, losses = (
        (values if rows is None else values[rows]).cpu() for values in (split.targets, predicted, losses)
    )
    return Predictions(
        targets, predicted, losses, scores.cpu() if is_ranked else None, features.cpu() if head else None
    )


@contextmanager
def _inputs_of(layer: nn.Module | None) -> Iterator[deque[Tensor]]:
    latest: deque[Tensor] = deque(maxlen=1)
    with layer.register_forward_pre_hook(lambda _, inputs: latest.append(inputs[0])) if layer else nullcontext():
        yield latest


def prediction_measures(splits: dict[str, Predictions], counts: Sequence[int], rarest: int) -> Measures:
    measures: Measures = {}
    for name, split in splits.items():
        own = class_scores(split, len(counts))
        if name != "train":
            scores = split.log_probabilities
            own |= dict.fromkeys(RANKING_SCORES) if scores is None else ranking_scores(split.targets, scores)
        measures |= {f"{name}/{key}": value for key, value in own.items()}
    test = splits["test"]
    if len(counts) == 2 and test.log_probabilities is not None:
        odds = test.log_probabilities[:, rarest] - test.log_probabilities[:, 1 - rarest]
        measures["test/precision_at_recall"] = precision_at_recall(test.targets == rarest, odds)
    return measures | _feature_measures(splits["train"])


def class_scores(split: Predictions, classes: int) -> Measures:
    """NaN stands for undefined: the recall of an absent class, the precision of one never predicted."""
    targets, predicted = split.targets, split.predicted
    present, named, correct = (
        torch.bincount(values, minlength=classes).double()
        for values in (targets, predicted, targets[targets == predicted])
    )
    recall, confusion = correct / present, None
    if classes <= MOST_CLASSES_IN_A_MATRIX:
        confusion = torch.bincount(targets * classes + predicted, minlength=classes**2).view(classes, classes)
    return {
        "loss": split.losses.new_zeros(classes).index_add_(0, targets, split.losses) / present,
        "recall": recall,
        "precision": correct / named,
        "f1": 2 * correct / (present + named),
        "accuracy": correct.sum() / present.sum(),
        "macro_recall": recall.nanmean(),
        "confusion": confusion,
    }


def ranking_scores(targets: Tensor, scores: Tensor) -> Measures:
    """Each class against the rest. Tied scores are treated as scikit-learn treats them."""
    classes, sizes = scores.shape[1], torch.bincount(targets, minlength=scores.shape[1])
    order = targets.argsort(stable=True)
    places = torch.arange(len(targets)) - (sizes.cumsum(0) - sizes)[targets[order]]
    # A row for each class: its own examples' scores, rising, and padded with infinity.
    own = scores.new_full((classes, int(sizes.max())), torch.inf)
    own[targets[order], places] = scores[order, targets[order]]
    own, everyone = own.sort().values, torch.from_numpy(np.sort(scores.T.contiguous().numpy()))
    own_below, all_below = torch.searchsorted(own, own), torch.searchsorted(everyone, own)
    others_not_above = torch.searchsorted(everyone, own, right=True) - torch.searchsorted(own, own, right=True)
    is_padding = torch.arange(own.shape[1]) >= sizes[:, None]

    def mean(values: Tensor) -> Tensor:
        return values.masked_fill(is_padding, 0).sum(1) / sizes

    precision = mean((sizes[:, None] - own_below).double() / (len(targets) - all_below))
    area = mean((all_below - own_below + others_not_above).double()) / (2 * (len(targets) - sizes))
    return dict(zip(RANKING_SCORES, (precision, area, precision.nanmean(), area.nanmean()), strict=True))


def precision_at_recall(is_positive: Tensor, scores: Tensor) -> Tensor | None:
    """At even levels of recall, the precision of the highest threshold that reaches it."""
    positives = scores[is_positive].sort(descending=True).values
    if not len(positives):
        return None
    needed = (torch.arange(RECALL_LEVELS) * len(positives) / (RECALL_LEVELS - 1)).ceil().long().clamp(min=1)
    thresholds = positives[needed - 1]
    hits, flagged = (len(among) - torch.searchsorted(among.sort().values, thresholds) for among in (positives, scores))
    return hits.double() / flagged


def shifted_scores(
    valid: Predictions, test: Predictions, counts: Sequence[int], given: float | None = None
) -> Measures:
    """After τ·log prior is taken from the logits (Menon et al., 2021). τ is given, or the best on validation data."""
    keys = [f"shifted/{name}" for name in ("tau", "valid_macro_recall", "test_macro_recall", "test_recall")]
    can_choose = valid.log_probabilities is not None and len(valid.targets) > 0
    if test.log_probabilities is None or (given is None and not can_choose):
        return dict.fromkeys(keys)
    log_prior = F.normalize(torch.tensor(counts, dtype=torch.float64), p=1, dim=0).log().numpy()

    def recall(split: Predictions, tau: float) -> Tensor:
        assert split.log_probabilities is not None
        predicted = torch.from_numpy((split.log_probabilities.numpy() - tau * log_prior).argmax(1))
        correct = torch.bincount(split.targets[predicted == split.targets], minlength=len(counts))
        return correct.double() / torch.bincount(split.targets, minlength=len(counts))

    if given is not None:
        tau = given
    else:
        taus = SHIFTS if len(valid.targets) * len(counts) < MOST_RANKED // len(SHIFTS) else [0, 0.5, -0.5, 1, 1.5, 2]
        tau = max(taus, key=lambda one: float(recall(valid, one).nanmean()))
    on_valid, on_test = recall(valid, tau).nanmean() if can_choose else None, recall(test, tau)
    return dict(zip(keys, (torch.tensor(float(tau)), on_valid, on_test.nanmean(), on_test), strict=True))


def _feature_measures(train: Predictions) -> Measures:
    sums = train.feature_sums
    if sums is None:
        return {"features/cosine": None, "features/norm": None}
    return {
        "features/cosine": cosine_matrix(sums) if len(sums) <= MOST_CLASSES_IN_A_MATRIX else None,
        "features/norm": sums.norm(dim=1) / torch.bincount(train.targets, minlength=len(sums)),
    }
