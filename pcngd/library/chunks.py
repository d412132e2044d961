"""`chunk_size`: a batch that takes several forward passes, after a check that its examples are independent."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.gradients import engine, independence
from pcngd.gradients.batch import Batch, BatchGradients, GradientSetup
from pcngd.gradients.gradient import checked_losses
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import consecutive_groups
from pcngd.gradients.pieces import Piece
from pcngd.gradients.sigmoids import LossesFromLogits
from pcngd.library.micro_batch import MicroBatch, Work
from pcngd.library.nested import join_rows, plain_parts, take_rows


class ChunkedBatch(MicroBatch):
    """The examples are sorted by group, and cut as the runner cuts a large batch."""

    def __init__(self, work: Work, chunk_size: int) -> None:
        super().__init__(work)
        self.chunk_size = chunk_size
        self.ids = torch.from_numpy(work.members.ids)
        self.order = self.ids.argsort(stable=True)
        self._square_lists_hold_examples = True
        self._has_other_leaves = False
        self._taken_rows: tuple[int, ...] = ()
        # The losses and the output of forward passes, by their rows. The trial keeps one pass of each size.
        self._results: dict[tuple[int, ...], tuple[Tensor, Any]] = {}
        self._trial_results: dict[int, tuple[Tensor, Any]] = {}
        self._expected_losses: Tensor | None = None

    def pieces(self, places: Sequence[int]) -> list[Piece]:
        self._check_independence()
        parameters = self.work.parameters
        sizes = tuple(self.ids.bincount().tolist())
        batch = Batch(self._fetch, sizes, torch.arange(len(sizes), device=parameters[0].device), len(sizes))
        setup = GradientSetup(
            parameters, self._noted_losses, self.chunk_size, when_slow=self._note_slowdown, watch=LossesFromLogits
        )
        pieces = BatchGradients(self.work.run, batch, setup).pieces()
        return [replace(piece, places=[places[group] for group in piece.places]) for piece in pieces]

    def finish(self) -> None:
        _, positions = np.unique([row for rows in self._results for row in rows], return_index=True)
        # The trial's passes come last. No row is taken from them, but their sizes show where the examples lie.
        results = [*self._results.values(), *self._trial_results.values()]
        sizes = [*map(len, self._results), *self._trial_results]
        self.losses, self.logits = join_rows(results, sizes, torch.from_numpy(positions))
        if self._expected_losses is not None:
            _require(independence.same_losses(self.losses, self._expected_losses, self._least_precise))

    def _fetch(self, sorted_rows: range) -> tuple[Any, Any]:
        return self._take(self.order[sorted_rows.start : sorted_rows.stop])

    def _take(self, rows: Tensor) -> tuple[Any, Any]:
        """The inputs and the marked targets of these rows."""
        self._taken_rows = tuple(rows.tolist())
        inputs, targets, ignored = (
            take_rows(value, rows, len(self.ids), self._square_lists_hold_examples)
            for value in (self.work.inputs, self.work.targets, self.work.members.ignored)
        )
        return inputs, (targets, ignored)

    def _noted_losses(self, logits: Any, marked_targets: Any) -> Tensor:
        losses = self.losses_of(logits, marked_targets)
        self._results[self._taken_rows] = plain_parts((losses, logits))
        return losses

    def _note_slowdown(self, slowdown: engine.Slowdown) -> None:
        self.slowdown = slowdown

    def _check_independence(self) -> None:
        """Runs the examples in other company. `finish` compares the losses, unless the model draws at random."""
        work = self.work
        _require(not independence.has_batch_norm_in_training(work.model))
        with independence.trial(work.model) as chance:
            losses = self._losses_in_other_company()
            if self._has_other_leaves:
                self.refuse_outside_tensors(self._small_pass())
            self._least_precise = chance.least_precise
            _require(independence.sample_is_independent(self._trial_losses, work.parameters, self.ids, self.chunk_size))
            if chance.has_acted:
                sorted_losses = independence.losses_in(list(self.order.split(self.chunk_size)), self._trial_losses)
                _require(independence.same_losses(sorted_losses, losses, self._least_precise))
            else:
                self._expected_losses = losses

    def _losses_in_other_company(self) -> Tensor:
        """Under the wrong reading of a square list, a model cannot give one loss for each example."""
        mixed_chunks = independence.other_company(self.ids, self.chunk_size)
        with suppress(IndexError, RuntimeError, TypeError, ValueError):  # any other cause comes up again below
            return independence.losses_in(mixed_chunks, self._trial_losses)
        self._square_lists_hold_examples = False
        return independence.losses_in(mixed_chunks, self._trial_losses)

    def _small_pass(self) -> engine.Pass:
        """Only the engine can tell which of the plain tensors that require a gradient are older than the call."""
        work = self.work
        size = min(2, self.chunk_size)
        inputs, marked_targets = self._take(torch.arange(size))
        groups = consecutive_groups((size,), work.parameters[0].device)
        return engine.forward(work.run, inputs, marked_targets, self.losses_of, groups, work.parameters)

    def _trial_losses(self, rows: Tensor) -> Tensor:
        inputs, marked_targets = self._take(rows)
        with LossesFromLogits():  # as in the step itself, whose losses these are compared with
            logits = self.work.run(inputs)
            losses = checked_losses(self.losses_of(logits, marked_targets), len(rows))
        self._trial_results[len(rows)] = plain_parts((losses, logits))
        graph = Graph(losses, self.work.parameters)
        self._has_other_leaves |= bool(graph.other_leaves)
        self.reached.update(graph.parameters.values())
        self.sparse.update(graph.sparse_parameters())
        return losses


def _require(is_independent: bool) -> None:
    if not is_independent:
        raise ValueError(
            "this model or loss mixes the examples of a batch or changes with each call (as BatchNorm and "
            "spectral norm do in training), so chunks would give other gradients; leave chunk_size out, or put "
            "such layers in evaluation mode"
        )
