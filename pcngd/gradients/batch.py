"""The gradients of a batch of any size, on one process or several. The update rules build on this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from pcngd.gradients import engine
from pcngd.gradients.compiled import Compiled
from pcngd.gradients.groups import consecutive_groups
from pcngd.gradients.loop import Gradient, Loss, Weigh, cross_entropy, gradient_of
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.pieces import Pack, even_chunks, plan
from pcngd.gradients.shares import widen


@dataclass(frozen=True)
class Batch:
    """Examples sorted by group. They are fetched as needed, so a batch can be a whole data set."""

    fetch: Callable[[range], tuple[Any, Any]]  # the inputs and targets of some rows
    sizes: tuple[int, ...]  # of the groups that are present, in the rows' order
    numbers: Tensor  # of those groups, on the model's device
    count: int  # of all groups


@dataclass(frozen=True)
class Method:
    """How gradients are computed. None of this changes what they are."""

    loss: Loss = cross_entropy
    most_rows: int | None = None  # in one forward pass; None keeps the batch whole, as coupled examples need
    one_pass: bool = True  # False: the reference, one backward pass for each group
    rank: int = 0
    processes: int = 1
    fewest_groups: int = 1  # with fewer, a backward pass for each is cheaper than the engine
    compiled: Compiled | None = None
    parameters: list[Tensor] | None = None  # the trainable ones, where the caller knows them


class BatchGradients:
    """Call one of `total`, `weighted_sum` and `matrix`; then `loss` is the batch's mean loss."""

    def __init__(self, model: nn.Module, batch: Batch, method: Method) -> None:
        self.model, self.batch, self.method = model, batch, method
        self.size = sum(batch.sizes)
        self.parameters = method.parameters or engine.trainable(model)
        self.most_rows = method.most_rows or max(1, self.size)
        may_pack = (method.one_pass and len(batch.sizes) >= method.fewest_groups) or method.most_rows is None
        self.plan = plan(batch.sizes, self.most_rows, may_pack, method.rank, method.processes)
        self.loss = batch.numbers.new_zeros((), dtype=torch.float64)
        self.norms = self.loss.new_zeros(batch.count)  # by group number; `total` does not need them

    def total(self, weight: float) -> Gradient:
        """`weight`·Σ_l g_l, by ordinary backward passes."""
        gradient = self._plain_gradient(self.plan.rows, weight)
        self._add_processes(self.loss)
        return self._over_processes(gradient)

    def weighted_sum(self, weigh: Weigh) -> Gradient:
        """Σ_l weigh(‖g_l‖)·g_l. Memory does not grow with the groups."""
        total, norms = Gradient(), self.loss.new_zeros(len(self.batch.sizes))
        for pack in self.plan.packs:
            part, norms[pack.groups.start : pack.groups.stop] = self._forward(pack).weighted_sum(weigh)
            if total:
                total.add(part)
            else:
                total = part
        unfinished = {group: Gradient() for group in self.plan.shared}
        for lone in self.plan.lones:
            gradient = self._plain_gradient(lone.rows)
            if lone.group in unfinished:
                unfinished[lone.group] = gradient
            else:
                norms[lone.group] = gradient.squared_norm().sqrt()
                total.add(gradient, weigh(norms[lone.group]))
        self._add_processes(self.loss, norms)
        total = self._over_processes(total)
        for group, part in unfinished.items():
            gradient = self._over_processes(part)
            norms[group] = gradient.squared_norm().sqrt()
            total.add(gradient, weigh(norms[group]))
        self.norms.index_copy_(0, self.batch.numbers, norms)
        return total

    def matrix(self) -> GradientMatrix:
        """Row l is g_l, flattened; zero for an absent group."""
        widths = [parameter.numel() for parameter in self.parameters]
        rows = widen(self.parameters[0].new_zeros(0)).new_zeros(self.batch.count, sum(widths))
        columns = dict(zip(self.parameters, rows.split(widths, dim=1), strict=True))

        def place(first: int, stacks: Iterable[tuple[Tensor, Tensor]]) -> None:
            for parameter, stack in stacks:
                numbers = self.batch.numbers[first : first + len(stack)]
                columns[parameter].index_copy_(0, numbers, stack.reshape(len(stack), -1))

        for pack in self.plan.packs:
            place(pack.groups.start, self._forward(pack).stacked().items())
        for lone in self.plan.lones:
            place(lone.group, ((parameter, part[None]) for parameter, part in self._plain_gradient(lone.rows).items()))
        self._add_processes(self.loss, rows)
        matrix = GradientMatrix(rows, self.parameters)
        self.norms = matrix.norms
        return matrix

    def finite(self) -> Tensor:
        return (self.loss + self.norms.sum()).isfinite()

    def _forward(self, pack: Pack) -> engine.Pass:
        groups = consecutive_groups(self.batch.sizes[pack.groups.start : pack.groups.stop], self.loss.device)
        inputs, targets = self.batch.fetch(pack.rows)
        if self.method.compiled and self.method.one_pass:
            done = self.method.compiled.forward(inputs, targets, self.method.loss, groups)
        else:
            done = engine.forward(
                self.model, inputs, targets, self.method.loss, groups, self.method.one_pass, self.parameters
            )
        self.loss += done.losses.detach().sum() / self.size
        return done

    def _plain_gradient(self, rows: range, weight: float = 1.0) -> Gradient:
        chunks, total = even_chunks(rows, self.most_rows), Gradient()
        run = self.method.compiled.plain if self.method.compiled else self.model
        for chunk in chunks:
            inputs, targets = self.batch.fetch(chunk)
            with torch.enable_grad():
                losses = engine.checked_losses(self.method.loss(run(inputs), targets), len(chunk))
            self.loss += losses.detach().sum() / self.size
            gradient = gradient_of(losses, self.parameters, torch.full_like(losses, weight))
            if len(chunks) == 1:
                return gradient
            total.add(gradient)
        return total

    def _add_processes(self, *tensors: Tensor) -> None:
        if self.method.processes > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def _over_processes(self, gradient: Gradient) -> Gradient:
        if self.method.processes == 1:
            return gradient
        vector = gradient.flat(self.parameters)
        self._add_processes(vector)
        return Gradient.from_flat(vector, self.parameters)
