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
from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.matrix import cosine_matrix, row_products
from pcngd.measures.predictions import MOST_CLASSES_IN_A_MATRIX
from pcngd.training.trainer import Trainer

# The cosines need all classes' gradients at once: at most this many numbers (512 MiB in fp32).
MOST_NUMBERS = 2**27
# By default the sample is as large as this many multiply-adds of forward pass allow, and no smaller than this.
SAMPLE_WORK, SMALLEST_SAMPLE = 5e9, 1024


class ClassGradients:
    def __init__(self, trainer: Trainer[Any]) -> None:
        self.trainer = trainer
        self.method = replace(trainer.method, loss=cross_entropy, when_slow=lambda slowdown: None)
        train, counts = trainer.splits["train"], np.array(trainer.data.counts)
        wanted = trainer.settings.gradient_sample
        if wanted is None:
            wanted = max(SMALLEST_SAMPLE, int(SAMPLE_WORK / trainer.anatomy.multiply_adds))
        self.sample_sizes: list[int] = even_sample(counts, wanted).tolist()
        self.holds_all = (
            len(counts) <= MOST_CLASSES_IN_A_MATRIX and len(counts) * trainer.anatomy.parameters <= MOST_NUMBERS
        )
        if 0 < sum(self.sample_sizes) < len(train):
            notice(f"gradient measures use {sum(self.sample_sizes):,} of the training examples (--gradient-sample).")
        if wanted and not self.holds_all:
            notice(
                f"grad/cosine and grad/projection are null: they take up to {MOST_CLASSES_IN_A_MATRIX} classes, "
                f"whose gradients hold at most {MOST_NUMBERS:,} numbers together."
            )
        rows = [
            start + np.random.default_rng(number).permutation(count)[:size]
            for number, (start, count, size) in enumerate(
                zip(counts.cumsum() - counts, counts, self.sample_sizes, strict=True)
            )
        ]
        self.sample = batch_of(train, np.concatenate(rows))
        self.held_rows = None if train.held is None else [np.intersect1d(own, train.held) for own in rows]

    def measure(self) -> dict[str, Tensor | None]:
        measures: dict[str, Tensor | None] = dict.fromkeys(["grad/norm", "grad/cosine", "grad/projection"])
        if not any(self.sample_sizes):
            return measures
        if self.held_rows is not None:
            return measures | self._over_processes(self.held_rows)
        trainer = self.trainer
        gradients = BatchGradients(trainer.model, self.sample, self.method)
        if not self.holds_all:
            gradients.sweep(lambda norms, places: torch.zeros_like(norms))
        else:
            matrix = gradients.matrix()
            measures["grad/cosine"] = cosine_matrix(matrix.rows)
            if (coming := trainer.next_batch_by_class()) is not None:  # looking at it draws no random number
                batch = BatchGradients(trainer.model, coming, self.method).matrix()
                undefined = batch.norms * matrix.norms == 0
                measures["grad/projection"] = batch.cosines_with(matrix).masked_fill(undefined, torch.nan)
        return measures | {"grad/norm": gradients.norms.cpu() / torch.tensor(self.sample_sizes)}

    def _over_processes(self, held_rows: list[np.ndarray]) -> dict[str, Tensor | None]:
        """Where each process has only its own clients' examples."""
        trainer, norms, kept = self.trainer, [], []
        alone = replace(self.method, rank=0, processes=1)
        for rows in held_rows:
            gradient = BatchGradients(trainer.model, batch_of(trainer.splits["train"], rows), alone).total(1.0)
            vector = gradient.flat(trainer.parameters)[None]
            trainer.machine.add_processes(vector)
            norms.append(row_products(vector, vector).sqrt())
            kept += [vector] if self.holds_all else []
        mean_norms = torch.cat(norms).cpu() / torch.tensor(self.sample_sizes)
        return {"grad/norm": mean_norms, "grad/cosine": cosine_matrix(torch.cat(kept)) if kept else None}


def even_sample(counts: np.ndarray, wanted: int) -> np.ndarray:
    """The largest equal cap on the classes that keeps to `wanted` examples; at least one each, unless none is."""
    caps = range(1, int(counts.max()) + 1)
    cap = bisect_right(caps, wanted, key=lambda cap: counts.clip(max=cap).sum())
    return counts.clip(max=max(cap, 1) if wanted else 0)
