"""This process's batch, taken whole or in chunks. Groups are counted among those that are present."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.gradients import engine, independence
from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.gradient import Gradient, Loss, checked_losses
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.matrix import zero_matrix
from pcngd.gradients.weighting import GroupGradients, Weigh
from pcngd.library.nested import map_tensors, take_rows


@dataclass(frozen=True)
class Work:
    model: nn.Module
    run: Callable[[Any], Any]  # the model on its inputs
    inputs: Any
    targets: Any
    loss: Loss
    parameters: list[Tensor]


class LocalBatch(Protocol):
    slowdown: engine.Slowdown | None
    sparse: set[Tensor]  # the parameters to which autograd gives a sparse gradient

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """The weighted sum, and the norms."""

    def at_once(self) -> GroupGradients: ...

    def rows(self, groups: np.ndarray) -> Tensor:
        """These groups' gradients, flattened. They are given in rising order."""

    def outputs(self) -> tuple[Tensor, Any]:
        """Each example's loss, and the model's output, once every group has been gone through."""

    def release(self) -> None:
        """Makes room for another batch, if this one can be run again."""


class Whole:
    def __init__(self, work: Work, groups: Groups, approximate: bool) -> None:
        self.parameters = work.parameters
        self.done = engine.forward(
            work.run, work.inputs, work.targets, work.loss, groups, work.parameters, approximate=approximate
        )
        self.slowdown, self.sparse = self.done.slowdown, self.done.sparse()

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        return self.done.weighted_sum(weigh(self.done.norms, slice(None))), self.done.norms

    def at_once(self) -> GroupGradients:
        return self.done

    def rows(self, groups: np.ndarray) -> Tensor:
        count = self.done.groups.count
        if 2 * len(groups) <= count:
            return self._few_rows(groups)
        rows, columns = zero_matrix(count, self.parameters)
        self.done.write_rows(columns, torch.arange(count, device=rows.device))
        return rows if len(groups) == count else rows[torch.from_numpy(groups)]

    def outputs(self) -> tuple[Tensor, Any]:
        return self.done.losses.detach(), map_tensors(Tensor.detach, self.done.logits)

    def release(self) -> None:
        pass

    def _few_rows(self, groups: np.ndarray) -> Tensor:
        rows, columns = zero_matrix(len(groups), self.parameters)
        for row, group in enumerate(groups.tolist()):
            for parameter, part in self.done.gradient(group).items():
                columns[parameter][row].view(parameter.shape).copy_(part.to_dense())
        return rows


class Chunked:
    def __init__(self, work: Work, ids: np.ndarray, size: int) -> None:
        self.work, self.ids, self.count = work, torch.from_numpy(ids), int(ids.max()) + 1
        self.size = size
        self.slowdown: engine.Slowdown | None = None
        self.sparse: set[Tensor] = set()
        self._taken: tuple[int, ...] = ()
        self._results: dict[tuple[int, ...], tuple[Tensor, Any]] = {}
        self._expected_losses = self._check_independence(size)

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        return self._gradients(np.arange(self.count)).sweep(weigh)

    def at_once(self) -> GroupGradients:
        return self._gradients(np.arange(self.count)).at_once()

    def rows(self, groups: np.ndarray) -> Tensor:
        return self._gradients(groups).matrix().rows

    def outputs(self) -> tuple[Tensor, Any]:
        taken = [row for rows in self._results for row in rows]
        places = torch.from_numpy(np.unique(taken, return_index=True)[1])
        losses, logits = map_tensors(
            lambda *parts: torch.cat(parts)[places.to(parts[0].device)], *self._results.values()
        )
        self._require(self._expected_losses is None or self._agree(losses, self._expected_losses))
        return losses, logits

    def release(self) -> None:
        pass

    def _gradients(self, groups: np.ndarray) -> BatchGradients:
        members = torch.isin(self.ids, torch.from_numpy(groups)).nonzero().flatten()
        order = members[self.ids[members].argsort(stable=True)]

        def fetch(rows: range) -> tuple[Any, Any]:
            self._taken = tuple(order[rows.start : rows.stop].tolist())
            return self._take(order[rows.start : rows.stop])

        sizes = tuple(self.ids[order].unique(return_counts=True)[1].tolist())
        numbers = torch.arange(len(groups), device=self.work.parameters[0].device)
        method = Method(self.work.parameters, self._noted_loss, self.size, when_slow=self._note_slowdown)
        return BatchGradients(self.work.run, Batch(fetch, sizes, numbers, len(groups)), method)

    def _take(self, rows: Tensor) -> tuple[Any, Any]:
        return take_rows(self.work.inputs, rows, len(self.ids)), take_rows(self.work.targets, rows, len(self.ids))

    def _noted_loss(self, logits: Any, targets: Any) -> Tensor:
        losses = self.work.loss(logits, targets)
        self._results[self._taken] = map_tensors(Tensor.detach, (losses, logits))
        return losses

    def _note_slowdown(self, slowdown: engine.Slowdown) -> None:
        self.slowdown = slowdown

    def _losses(self, rows: Tensor) -> Tensor:
        inputs, targets = self._take(rows)
        losses = checked_losses(self.work.loss(self.work.run(inputs), targets), len(rows))
        self.sparse |= Graph(losses, self.work.parameters).sparse_parameters()
        return losses

    def _check_independence(self, size: int) -> Tensor | None:
        """Returns the losses that the chunks must give. A model that draws at random is compared here instead."""
        work = self.work
        self._require(not independence.has_batch_norm_in_training(work.model))
        if work.parameters[0].is_meta:
            return None
        with independence.trial(work.model) as chance:
            losses = independence.losses_in(independence.other_company(self.ids, size), self._losses)
            self._least_precise = chance.least_precise
            self._require(independence.sample_is_independent(self._losses, work.parameters, self.ids, size))
            if not chance.has_acted:
                return losses
            by_group = list(self.ids.argsort(stable=True).split(size))
            self._require(self._agree(independence.losses_in(by_group, self._losses), losses))
        return None

    def _agree(self, first: Tensor, second: Tensor) -> bool:
        return independence.same_losses(first, second, self._least_precise)

    @staticmethod
    def _require(is_independent: bool) -> None:
        if not is_independent:
            raise ValueError(
                "this model or loss mixes the examples of a batch or changes with each call (as BatchNorm and "
                "spectral norm do in training), so chunks would give other gradients; leave chunk_size out, or put "
                "such layers in evaluation mode"
            )
