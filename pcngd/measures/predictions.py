"""Measures of a split's predictions."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from pcngd.gradients.loop import cross_entropy
from pcngd.gradients.matrix import cosine_matrix
from pcngd.gradients.pieces import even_chunks, share_of
from pcngd.training.trainer import Trainer

# A class-by-class matrix is logged up to this many classes.
MOST_CLASSES_IN_A_MATRIX = 256


@torch.no_grad()
def measure_split(trainer: Trainer, name: str) -> dict[str, Tensor | None]:
    """For the training split, also the cosines between the classes' mean inputs to the last linear layer."""
    split, machine, head = trainer.splits[name], trainer.machine, trainer.anatomy.last_linear
    classes = len(split.counts)
    losses = split.targets.new_zeros(len(split), dtype=torch.float64)
    guesses = torch.zeros_like(split.targets)
    head = head if name == "train" and classes <= MOST_CLASSES_IN_A_MATRIX else None
    features = losses.new_zeros(classes, head.in_features if head else 0)
    with _inputs_of(head) as received:
        for rows in even_chunks(share_of(len(split), machine.rank, machine.processes), trainer.method.most_rows or 1):
            inputs, targets = split.take(rows)
            logits = trainer.model(inputs)
            losses[rows.start : rows.stop] = cross_entropy(logits, targets)
            guesses[rows.start : rows.stop] = logits.argmax(1)
            if received:
                features.index_add_(
                    0, targets, received.pop().reshape(len(rows), -1, features.shape[1]).sum(1).double()
                )
    machine.add_processes(losses, guesses, features)
    measures = scores(split.targets.cpu(), guesses.cpu(), losses.cpu(), classes)
    angles = {"features/cosine": cosine_matrix(features) if head else None} if name == "train" else {}
    return {f"{name}/{key}": value for key, value in measures.items()} | angles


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
