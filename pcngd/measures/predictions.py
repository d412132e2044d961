"""Measures of a split's predictions."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.matrix import cosine_matrix
from pcngd.training.trainer import Trainer

# A class-by-class matrix is logged up to this many classes.
MOST_CLASSES_IN_A_MATRIX = 256
# Ranking needs every example's score for every class: at most this many.
MOST_RANKED = 2**25
RANKING_SCORES = ("average_precision", "roc_auc", "macro_average_precision", "macro_roc_auc")


@torch.no_grad()
def measure_split(trainer: Trainer[Any], name: str) -> tuple[dict[str, Tensor | None], Tensor]:
    """The measures, and which examples are guessed right.

    For the training split, also the cosines between the classes' mean inputs to the last linear layer.
    """
    split, machine, head = trainer.splits[name], trainer.machine, trainer.anatomy.last_linear
    classes = len(split.counts)
    losses = split.targets.new_zeros(len(split), dtype=torch.float64)
    guesses = torch.zeros_like(split.targets)
    ranked = name != "train" and len(split) * classes <= MOST_RANKED
    confidence = losses.new_zeros(len(split) if ranked else 0, classes)
    head = head if name == "train" and classes <= MOST_CLASSES_IN_A_MATRIX else None
    features = losses.new_zeros(classes, head.in_features if head else 0)
    with _inputs_of(head) as received:
        for rows in split.pieces(machine, trainer.method.max_rows or 1):
            where = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            inputs, targets = split.take(rows)
            logits = trainer.model(inputs)
            losses[where] = cross_entropy(logits, targets).double()
            guesses[where] = logits.argmax(1)
            if ranked:
                confidence[where] = logits.double().log_softmax(1)
            if received:
                features.index_add_(
                    0, targets, received.pop().reshape(len(rows), -1, features.shape[1]).sum(1).double()
                )
    machine.add_processes(losses, guesses, confidence, features)
    measures = scores(split.targets.cpu(), guesses.cpu(), losses.cpu(), classes)
    if name != "train":
        measures |= ranking_scores(split.targets.cpu(), confidence.cpu()) if ranked else dict.fromkeys(RANKING_SCORES)
    angles = {"features/cosine": cosine_matrix(features) if head else None} if name == "train" else {}
    return {f"{name}/{key}": value for key, value in measures.items()} | angles, (guesses == split.targets).cpu()


@contextmanager
def _inputs_of(layer: nn.Module | None) -> Iterator[deque[Tensor]]:
    latest: deque[Tensor] = deque(maxlen=1)
    with layer.register_forward_pre_hook(lambda _, inputs: latest.append(inputs[0])) if layer else nullcontext():
        yield latest


def scores(targets: Tensor, guesses: Tensor, losses: Tensor, classes: int) -> dict[str, Tensor | None]:
    """NaN stands for undefined: the recall of an absent class, the precision of one never guessed."""
    present, guessed, right = (
        torch.bincount(values, minlength=classes).double() for values in (targets, guesses, targets[targets == guesses])
    )
    recall, confusion = right / present, None
    if classes <= MOST_CLASSES_IN_A_MATRIX:
        confusion = torch.bincount(targets * classes + guesses, minlength=classes**2).view(classes, classes)
    return {
        "loss": losses.new_zeros(classes).index_add_(0, targets, losses) / present,
        "recall": recall,
        "precision": right / guessed,
        "f1": 2 * right / (present + guessed),
        "accuracy": right.sum() / present.sum(),
        "macro_recall": recall.nanmean(),
        "confusion": confusion,
    }


def ranking_scores(targets: Tensor, confidence: Tensor) -> dict[str, Tensor | None]:
    """Each class against the rest. Tied scores are treated as scikit-learn treats them."""
    precision, area = confidence.new_empty(2, confidence.shape[1])
    for number, column in enumerate(confidence.T):
        own, others = column[targets == number].sort().values, column[targets != number].sort().values
        below, not_above = (torch.searchsorted(others, own, right=side).double() for side in (False, True))
        hits = len(own) - torch.searchsorted(own, own)
        precision[number] = (hits / (hits + len(others) - below)).mean()
        area[number] = (below + not_above).mean() / (2 * len(others))
    return dict(zip(RANKING_SCORES, (precision, area, precision.nanmean(), area.nanmean()), strict=True))
