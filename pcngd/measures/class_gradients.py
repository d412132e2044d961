"""Measures of the classes' gradients of the plain cross-entropy."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.loaders import batch_of
from pcngd.errors import notice
from pcngd.gradients.batch import BatchGradients
from pcngd.gradients.gradient import Gradient, cross_entropy
from pcngd.gradients.matrix import GradientMatrix, cosine_matrix, row_products
from pcngd.scores import MOST_CLASSES_IN_A_MATRIX
from pcngd.training.trainer import Trainer

# The cosines need all classes' gradients at once: at most this many numbers (512 MiB in fp32).
MOST_NUMBERS = 2**27
# By default the sample is as large as this many multiply-adds of forward pass allow, and no smaller than this.
SAMPLE_WORK = 5e9
SMALLEST_SAMPLE = 1024
KEYS = ("grad/norm", "grad/cosine", "grad/projection", "grad/total_norm", "grad/layer_norms")


class ClassGradients:
    def __init__(self, trainer: Trainer[Any], wanted: int | None, stored_sizes: list[int] | None = None) -> None:
        self.trainer = trainer
        self.gradient_setup = replace(
            trainer.gradient_setup, loss=cross_entropy, approximate=False, when_slow=lambda slowdown: None
        )
        train = trainer.splits["train"]
        counts = np.array(trainer.data.counts)
        if wanted is None:
            wanted = max(SMALLEST_SAMPLE, int(SAMPLE_WORK / trainer.anatomy.multiply_adds))
        self.sample_sizes: list[int] = stored_sizes or even_sample(counts, wanted).tolist()
        self.holds_all = (
            len(counts) <= MOST_CLASSES_IN_A_MATRIX and len(counts) * trainer.anatomy.parameters <= MOST_NUMBERS
        )
        if 0 < sum(self.sample_sizes) < len(train):
            notice(f"gradient measures use {sum(self.sample_sizes):,} of the training examples (--gradient-sample).")
        if any(self.sample_sizes) and not self.holds_all:
            notice(
                f"grad/cosine and grad/projection are null: they take up to {MOST_CLASSES_IN_A_MATRIX} classes, "
                f"whose gradients hold at most {MOST_NUMBERS:,} numbers together."
            )
        rows = sample_rows(counts, self.sample_sizes)
        # The training set's mean gradient, from the classes' sums over their samples.
        self.shares = torch.tensor(counts / counts.sum() / np.maximum(self.sample_sizes, 1)).to(trainer.machine.device)
        self.layers: dict[str, list[Tensor]] = {}
        for name, parameter in trainer.model.named_parameters():
            if parameter.requires_grad:
                self.layers.setdefault(name.rpartition(".")[0] or name, []).append(parameter)
        self.sample = batch_of(train, np.concatenate(rows))
        self.held_rows = None
        if train.held is not None:
            self.held_rows = [np.intersect1d(class_rows, train.held) for class_rows in rows]

    def measure(self) -> dict[str, Tensor | None]:
        measures: dict[str, Tensor | None] = dict.fromkeys(KEYS)
        if not any(self.sample_sizes):
            return measures
        if self.held_rows is not None:
            return measures | self._over_processes(self.held_rows)
        gradients = BatchGradients(self.trainer.model, self.sample, self.gradient_setup)
        if self.holds_all:
            matrix = gradients.matrix()
            mean = matrix.weighted_sum(self.shares)
            measures["grad/cosine"] = cosine_matrix(matrix.rows)
            measures["grad/projection"] = self._projections(matrix)
        else:
            mean, _ = gradients.sum_in_turn(lambda norms, places: self.shares[places])
        measures["grad/norm"] = gradients.norms.cpu() / torch.tensor(self.sample_sizes)
        return measures | self._by_layer(mean)

    def _projections(self, whole_set: GradientMatrix) -> Tensor | None:
        next_batch = self.trainer.next_batch_by_class()  # looking at it draws no random number
        if next_batch is None:
            return None
        matrix = BatchGradients(self.trainer.model, next_batch, self.gradient_setup).matrix()
        is_undefined = matrix.norms * whole_set.norms == 0
        return matrix.cosines_with(whole_set).masked_fill(is_undefined, torch.nan)

    def _by_layer(self, mean: Gradient) -> dict[str, Tensor | None]:
        norms = torch.stack(
            [torch.linalg.vector_norm(mean.flat(layer), dtype=torch.float64) for layer in self.layers.values()]
        )
        return {"grad/total_norm": norms.norm(), "grad/layer_norms": norms}

    def _over_processes(self, held_rows: list[np.ndarray]) -> dict[str, Tensor | None]:
        """Where each process has only its own clients' examples."""
        trainer = self.trainer
        norms = []
        kept = []
        mean = Gradient()
        alone = replace(self.gradient_setup, rank=0, processes=1)
        for rows, share in zip(held_rows, self.shares, strict=True):
            gradient = BatchGradients(trainer.model, batch_of(trainer.splits["train"], rows), alone).total(1.0)
            vector = gradient.flat(trainer.parameters)[None]
            trainer.machine.all_reduce(vector)
            norms.append(row_products(vector, vector).sqrt())
            mean.add(Gradient.from_flat(vector[0], trainer.parameters), share)
            if self.holds_all:
                kept.append(vector)
        mean_norms = torch.cat(norms).cpu() / torch.tensor(self.sample_sizes)
        return {
            "grad/norm": mean_norms,
            "grad/cosine": cosine_matrix(torch.cat(kept)) if kept else None,
        } | self._by_layer(mean)


def sample_rows(counts: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Of a split sorted by class. They depend on the counts alone."""
    starts = counts.cumsum() - counts
    return [starts[n] + np.random.default_rng(n).permutation(counts[n])[:size] for n, size in enumerate(sizes)]


def even_sample(counts: np.ndarray, wanted: int) -> np.ndarray:
    """The largest equal cap on the classes that keeps to `wanted` examples; at least one each, unless none is."""
    caps = range(1, int(counts.max()) + 1)
    cap = bisect_right(caps, wanted, key=lambda cap: counts.clip(max=cap).sum())
    return counts.clip(max=max(cap, 1) if wanted else 0)
