"""Runs the network over a split, and keeps what the scores need."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.matrix import cosine_matrix
from pcngd.scores import MOST_CLASSES_IN_A_MATRIX, Outcomes
from pcngd.training.trainer import Trainer

# Ranking and logit adjustment need every example's logit for every class: at most this many.
MOST_RANKED = 2**25


@dataclass(frozen=True)
class Predictions:
    """On the host."""

    classes: int
    targets: Tensor
    predicted: Tensor
    losses: Tensor
    logits: Tensor | None  # None where no score needs them, or where they are too many
    feature_sums: Tensor | None  # for the training split: by class, of the last linear layer's inputs

    @cached_property
    def log_probabilities(self) -> Tensor | None:
        if self.logits is None or self.logits.numel() > MOST_RANKED:
            return None
        return self.logits.double().log_softmax(1)

    @cached_property
    def outcomes(self) -> Outcomes:
        ranked = self.log_probabilities
        log_probabilities = None if ranked is None else ranked.numpy()
        return Outcomes(
            self.classes, self.targets.numpy(), self.predicted.numpy(), self.losses.numpy(), log_probabilities
        )


@torch.no_grad()
def predict(
    trainer: Trainer[Any], name: str, pieces: Sequence[Tensor | range], rows: Tensor | None, needs_logits: bool
) -> Predictions:
    """`pieces` are this process's part of the split, or of its `rows`."""
    split = trainer.splits[name]
    classes = len(trainer.data.names)
    keeps_logits = needs_logits or (name != "train" and len(split) * classes <= MOST_RANKED)
    head = trainer.anatomy.last_linear if name == "train" else None

    losses = split.targets.new_zeros(len(split), dtype=torch.float64)
    predicted = torch.zeros_like(split.targets)
    all_logits = losses.new_zeros(len(split) if keeps_logits else 0, classes, dtype=trainer.machine.dtype)
    feature_sums = losses.new_zeros(classes, head.in_features if head else 0)
    with _inputs_of(head) as received:
        for piece in pieces:
            places = slice(piece.start, piece.stop) if isinstance(piece, range) else piece
            inputs, targets = split.take(piece)
            logits = trainer.model(inputs)
            losses[places] = cross_entropy(logits, targets).double()
            predicted[places] = logits.argmax(1)
            if keeps_logits:
                all_logits[places] = logits.to(all_logits.dtype)
            if received:
                features = received.pop().reshape(len(piece), -1, feature_sums.shape[1]).mean(1)
                feature_sums.index_add_(0, targets, features.double())
    trainer.machine.all_reduce(losses, predicted, all_logits, feature_sums)

    def on_host(values: Tensor) -> Tensor:
        return values.cpu() if rows is None else values[rows].cpu()

    return Predictions(
        classes,
        on_host(split.targets),
        on_host(predicted),
        on_host(losses),
        logits=on_host(all_logits) if keeps_logits else None,
        feature_sums=feature_sums.cpu() if head else None,
    )


@contextmanager
def _inputs_of(layer: nn.Module | None) -> Iterator[deque[Tensor]]:
    latest: deque[Tensor] = deque(maxlen=1)
    if layer is None:
        yield latest
        return
    with layer.register_forward_pre_hook(lambda _, inputs: latest.append(inputs[0])):
        yield latest


def feature_measures(train: Predictions) -> dict[str, Tensor | None]:
    measures: dict[str, Tensor | None] = {"features/cosine": None, "features/norm": None}
    sums = train.feature_sums
    if sums is None:
        return measures
    measures["features/norm"] = sums.norm(dim=1) / torch.bincount(train.targets, minlength=train.classes)
    if train.classes <= MOST_CLASSES_IN_A_MATRIX:
        measures["features/cosine"] = cosine_matrix(sums)
    return measures
