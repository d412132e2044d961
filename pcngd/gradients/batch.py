"""The gradients of a batch of any size, on one process or several. The update rules build on this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, distributed

from pcngd.gradients import engine
from pcngd.gradients.compiled import Compiled
from pcngd.gradients.gradient import Gradient, Loss, checked_losses, cross_entropy, gradient_of
from pcngd.gradients.groups import consecutive_groups
from pcngd.gradients.matrix import GradientMatrix, zero_matrix
from pcngd.gradients.microbatches import MicroBatch, even_chunks, plan
from pcngd.gradients.needs import Needs, needs_of, weights_of_some
from pcngd.gradients.weighting import (
    MAX_NUMBERS,
    GroupGradients,
    GroupStatistics,
    Swept,
    Weigh,
    Weighting,
    unit_length,
    weights_from,
)


@dataclass(frozen=True)
class Batch:
    """Examples sorted by group. They are fetched as needed, so a batch can be a whole data set."""

    fetch: Callable[[range], tuple[Any, Any]]  # the inputs and targets of some rows
    sizes: tuple[int, ...]  # of the groups that are present, in the rows' order
    numbers: Tensor  # of those groups, on the model's device
    count: int  # of all groups


@dataclass(frozen=True)
class Method:
    """How gradients are computed."""

    parameters: list[Tensor]  # the trainable ones
    loss: Loss = cross_entropy
    max_rows: int | None = None  # in one forward pass; None keeps the batch whole, as coupled examples need
    one_pass: bool = True  # False: the reference, one backward pass for each group
    approximate: bool = False  # for BatchNorm in training
    rank: int = 0
    processes: int = 1
    fewest_groups: int = 1  # with fewer, a backward pass for each is cheaper than the engine
    compiled: Compiled | None = None
    when_slow: Callable[[engine.Slowdown], None] = lambda slowdown: None


class BatchGradients:
    """Call one of `total`, `normalised_sum`, `weighted_sum` and `matrix`; then `loss` is the batch's mean loss."""

    def __init__(self, model: Callable[[Any], Any], batch: Batch, method: Method) -> None:
        self.model, self.batch, self.method, self.parameters = model, batch, method, method.parameters
        self.size = sum(batch.sizes)
        self.max_rows = method.max_rows or max(1, self.size)
        may_join = (method.one_pass and len(batch.sizes) >= method.fewest_groups) or method.max_rows is None
        self.plan = plan(batch.sizes, self.max_rows, may_join, method.rank, method.processes)
        self.loss = batch.numbers.new_zeros((), dtype=torch.float64)
        self.norms = self.loss.new_zeros(batch.count)  # by group number; `total` does not need them

    def total(self, weight: float | Tensor) -> Gradient:
        """`weight`·Σ_l g_l, by ordinary backward passes. A tensor holds a weight for each example."""
        gradient = self._plain_gradient(self.plan.rows, weight)
        self._all_reduce(self.loss)
        return self._over_processes(gradient)

    def normalised_sum(self) -> Gradient:
        """Σ_l g_l/‖g_l‖"""
        return self.sweep(unit_length)[0]

    def weighted_sum(self, weighting: Weighting) -> Gradient:
        """Σ_l w_l·g_l. Every route calls `weighting` for the w_l, and the cheapest that can serve it is taken."""
        needs = needs_of(weighting)
        numbers = self.batch.numbers
        sizes = _sizes_on(self.batch.sizes, numbers.device)
        if needs is Needs.SIZES:
            weights = weights_of_some(weighting, numbers, sizes)
            return self.total(weights.repeat_interleave(sizes, output_size=self.size))
        if needs is Needs.OWN_NORM:
            direction, _ = self.sweep(lambda norms, some: weights_of_some(weighting, numbers[some], sizes[some], norms))
            return direction
        gradients = self.at_once()
        weights = weights_from(weighting, gradients, numbers, torch.tensor(self.batch.sizes), self.parameters[0].dtype)
        return gradients.weighted_sum(weights)

    def weights_of_rows(self, weighting: Weighting, matrix: GradientMatrix) -> Tensor:
        """A weight for each row of this batch's `matrix()`; 0 for an absent group."""
        numbers = self.batch.numbers
        order = numbers.argsort()
        present = numbers[order]
        sizes = _sizes_on(self.batch.sizes, numbers.device)[order]
        groups = GroupStatistics(
            present, sizes, matrix.norms[present], lambda: matrix.gram()[present][:, present].double()
        )
        weights = torch.as_tensor(weighting(groups), dtype=torch.float64, device=numbers.device)
        return torch.zeros_like(matrix.norms).index_copy_(0, present, weights).masked_fill_(matrix.norms == 0, 0)

    def at_once(self) -> GroupGradients:
        """The groups that are present, in the rows' order."""
        if len(self.plan.together) == 1 and not self.plan.alone and self.method.processes == 1:
            done = self._forward(self.plan.together[0], self.method.approximate)
            self.norms.index_copy_(0, self.batch.numbers, done.norms)
            return done
        if len(self.batch.sizes) * sum(parameter.numel() for parameter in self.parameters) <= MAX_NUMBERS:
            return self._matrix_of_present()
        return Swept(self.sweep, self._matrix_of_present, self.loss.device)

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """The weighted sum, and the norms of the groups that are present. Memory does not grow with the groups."""
        total, norms = Gradient(), self.loss.new_zeros(len(self.batch.sizes))
        self.loss = torch.zeros_like(self.loss)

        def add(group: int, gradient: Gradient) -> None:
            norms[group] = gradient.norm()
            total.add(gradient, weigh(norms[group : group + 1], slice(group, group + 1))[0])

        for micro in self.plan.together:
            done, places = self._forward(micro, self.method.approximate), slice(micro.groups.start, micro.groups.stop)
            norms[places] = done.norms
            part = done.weighted_sum(weigh(done.norms, places))
            del done  # before the next forward pass
            if total:
                total.add(part.dense())
            else:
                total = part.dense()
        unfinished = {group: Gradient() for group in self.plan.shared}
        for micro in self.plan.alone:
            if micro.groups.start in unfinished:
                # `add` copies: a CUDA graph writes over its outputs at the next call.
                unfinished[micro.groups.start].add(self._plain_gradient(micro.rows))
            else:
                add(micro.groups.start, self._plain_gradient(micro.rows))
        self._all_reduce(self.loss, norms)
        total = self._over_processes(total)
        for group, part in unfinished.items():
            add(group, self._over_processes(part))
        self.norms.index_copy_(0, self.batch.numbers, norms)
        return total, norms

    def matrix(self) -> GradientMatrix:
        """Row l is g_l, flattened; zero for an absent group. It is exact, whatever the method says of BatchNorm."""
        matrix = self._matrix(self.batch.numbers, self.batch.count)
        self.norms = matrix.norms
        return matrix

    def finite(self) -> Tensor:
        return (self.loss + self.norms.sum()).isfinite()

    def _matrix_of_present(self) -> GradientMatrix:
        present = len(self.batch.sizes)
        matrix = self._matrix(torch.arange(present, device=self.loss.device), present)
        self.norms.index_copy_(0, self.batch.numbers, matrix.norms)
        return matrix

    def _matrix(self, places: Tensor, count: int) -> GradientMatrix:
        rows, columns = zero_matrix(count, self.parameters)
        self.loss = torch.zeros_like(self.loss)
        for micro in self.plan.together:
            self._forward(micro, False).write_rows(columns, places[micro.groups.start : micro.groups.stop])
        for micro in self.plan.alone:
            for parameter, part in self._plain_gradient(micro.rows).items():
                columns[parameter].index_copy_(0, places[micro.groups.start : micro.groups.stop], part.reshape(1, -1))
        self._all_reduce(self.loss, rows)
        return GradientMatrix(rows, self.parameters)

    def _forward(self, micro: MicroBatch, approximate: bool) -> engine.Pass:
        method = self.method
        groups = consecutive_groups(self.batch.sizes[micro.groups.start : micro.groups.stop], self.loss.device)
        inputs, targets = self.batch.fetch(micro.rows)
        if method.compiled and method.one_pass and len(micro.rows) > 1:  # one example has no axis to follow
            done = method.compiled.forward(inputs, targets, method.loss, groups)
        else:
            done = engine.forward(
                self.model, inputs, targets, method.loss, groups, self.parameters, method.one_pass, approximate
            )
        if done.slowdown:
            method.when_slow(done.slowdown)
        self.loss.add_(done.losses.detach().sum(), alpha=1 / self.size)
        return done

    def _plain_gradient(self, rows: range, weight: float | Tensor = 1.0) -> Gradient:
        chunks, total = even_chunks(rows, self.max_rows), Gradient()
        run = self.method.compiled.plain if self.method.compiled else self.model
        for chunk in chunks:
            inputs, targets = self.batch.fetch(chunk)
            with torch.enable_grad():
                losses = checked_losses(self.method.loss(run(inputs), targets), len(chunk))
            self.loss.add_(losses.detach().sum(), alpha=1 / self.size)
            if isinstance(weight, Tensor):
                gradient = gradient_of(losses, self.parameters, weight[chunk.start : chunk.stop])
            else:
                gradient = gradient_of(losses, self.parameters, torch.full_like(losses, weight))
            if len(chunks) == 1:
                return gradient
            total.add(gradient)
        return total

    def _all_reduce(self, *tensors: Tensor) -> None:
        if self.method.processes > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def _over_processes(self, gradient: Gradient) -> Gradient:
        if self.method.processes == 1:
            return gradient
        vector = gradient.flat(self.parameters)
        self._all_reduce(vector)
        return Gradient.from_flat(vector, self.parameters)


@lru_cache(maxsize=256)
def _sizes_on(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(sizes).to(device, non_blocking=True)
