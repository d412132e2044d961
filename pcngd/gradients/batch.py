"""The gradients of a batch of any size, on one process or several. The update rules build on this."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, distributed

from pcngd.gradients import engine
from pcngd.gradients.gradient import Gradient, Loss, checked_losses, cross_entropy, gradient_of, weighted_loss
from pcngd.gradients.groups import consecutive_groups
from pcngd.gradients.joint import JointGradients, summed_over_processes
from pcngd.gradients.matrix import GradientMatrix
from pcngd.gradients.microbatches import Chunk, even_chunks, plan
from pcngd.gradients.needs import Needs, needs_of, weights_of_some
from pcngd.gradients.pieces import OneGradient, Piece
from pcngd.gradients.weighting import GroupGradients, Weigh, Weighting, inverse_norms, weights_from


@dataclass(frozen=True)
class Batch:
    """Examples sorted by group. They are fetched as needed, so a batch can be a whole data set."""

    fetch: Callable[[range], tuple[Any, Any]]  # the inputs and targets of some rows
    sizes: tuple[int, ...]  # of the groups that are present, in the rows' order
    numbers: Tensor  # of those groups, on the model's device
    count: int  # of all groups


@dataclass(frozen=True)
class GradientSetup:
    """How gradients are computed."""

    parameters: list[Tensor]  # the trainable ones
    loss: Loss = cross_entropy
    max_rows: int | None = None  # in one forward pass; None keeps the batch whole, as coupled examples need
    one_pass: bool = True  # False: the reference, one backward pass for each group
    approximate: bool = False  # for BatchNorm in training
    rank: int = 0
    processes: int = 1
    fewest_groups: int = 1  # with fewer, a backward pass for each is cheaper than the engine
    when_slow: Callable[[engine.Slowdown], None] = lambda slowdown: None
    watch: Callable[[], AbstractContextManager[Any]] = nullcontext  # around a plain forward pass and its loss


class BatchGradients:
    """The classes' gradients g_l on one batch, as a rule's `direction` receives them.

    g_l is the gradient of the summed loss of class l's examples in the batch, over all processes (Francazi, Baity-Jesi
    and Lucchi, ICML 2023, arXiv 2207.00391). Nothing is computed until you call `total`, `normalised_sum`,
    `weighted_sum` or `matrix`. Each of them runs the model, so call only one.

    Args:
        model: a function from the inputs to the logits.
        batch: the examples, sorted by class.
        setup: the parameters, the loss, and how the batch is cut into forward passes and processes.

    Attributes:
        size: the number of examples in the batch.
        loss: after a call, the batch's mean loss.
        norms: after a call other than `total`, ‖g_l‖ by class number, or 0 for an absent class.

    Example:
        Three examples of class 0 and one of class 2. The loss is the model's output, so a gradient is the input.

        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> inputs = torch.tensor([[1.0, 0.0], [1.0, 0.0], [1.0, 0.0], [0.0, 4.0]])
        >>> batch = Batch(lambda rows: (inputs[rows], None), sizes=(3, 1), numbers=torch.tensor([0, 2]), count=3)
        >>> setup = GradientSetup([model.weight], loss=lambda outputs, targets: outputs[:, 0])
        >>> gradients = BatchGradients(model, batch, setup)
        >>> gradients.matrix().rows.tolist()
        [[3.0, 0.0], [0.0, 0.0], [0.0, 4.0]]
        >>> gradients.total(1 / gradients.size)[model.weight].tolist()
        [[0.75, 1.0]]
        >>> gradients.normalised_sum()[model.weight].tolist()
        [[1.0, 1.0]]
        >>> gradients.weighted_sum(lambda groups: 1 / groups.sizes)[model.weight].tolist()
        [[1.0, 4.0]]
    """

    def __init__(self, model: Callable[[Any], Any], batch: Batch, setup: GradientSetup) -> None:
        self.model = model
        self.batch = batch
        self.setup = setup
        self.parameters = setup.parameters
        self.size = sum(batch.sizes)
        self.max_rows = setup.max_rows or max(1, self.size)
        may_join = (setup.one_pass and len(batch.sizes) >= setup.fewest_groups) or setup.max_rows is None
        self.plan = plan(batch.sizes, self.max_rows, may_join, setup.rank, setup.processes)
        self.loss = batch.numbers.new_zeros((), dtype=torch.float64)
        self.norms = self.loss.new_zeros(batch.count)
        self._loss_sums: dict[range, Tensor] = {}  # by the rows of a forward pass, which may run twice

    def total(self, weight: float | Tensor) -> Gradient:
        """Returns w·Σ_l g_l, from ordinary backward passes. With w = 1 / `size`, it is plain SGD's direction.

        Args:
            weight: the factor w. A tensor holds a factor for each example instead, as plain SGD's step gives them.
        """
        gradient = self._plain_gradient(self.plan.rows, weight)
        self._note_loss()
        if self.setup.processes == 1:
            return gradient
        return summed_over_processes(gradient, self.parameters, distributed.all_reduce)

    def normalised_sum(self) -> Gradient:
        """Returns Σ_l g_l / max(‖g_l‖, 1e-12), by parameter. Its memory does not grow with the number of classes."""
        direction, _ = self.sum_in_turn(inverse_norms)
        return direction

    def weighted_sum(self, weighting: Weighting) -> Gradient:
        """Returns Σ_l w_l·g_l, by parameter.

        Args:
            weighting: a function from a `GroupStatistics` to a weight w_l for each class in the batch. It is always
                called. If it declares that it needs less than all the classes' gradients at once, as
                `CodeBlocks.mean` and `CodeBlocks.unit_norm` do, a cheaper route calls it.
        """
        needs = needs_of(weighting)
        numbers = self.batch.numbers
        sizes = _sizes_on(self.batch.sizes, numbers.device)
        if needs is Needs.SIZES:
            weights = weights_of_some(weighting, numbers, sizes)
            return self.total(weights.repeat_interleave(sizes, output_size=self.size))
        if needs is Needs.OWN_NORM:

            def weigh(norms: Tensor, places: slice | Tensor) -> Tensor:
                return weights_of_some(weighting, numbers[places], sizes[places], norms)

            direction, _ = self.sum_in_turn(weigh)
            return direction
        groups = self.at_once()
        rows = torch.arange(len(numbers), device=numbers.device)
        weights = weights_from(weighting, groups, rows, numbers, sizes, self.parameters[0].dtype)
        return groups.weighted_sum(weights)

    def matrix(self) -> GradientMatrix:
        """Returns every class's gradient: row l of its `rows` is g_l, flattened, and is zero for an absent class.

        It takes as much memory as one copy of the parameters for each class, and is always exact under BatchNorm.
        """
        matrix = self._joint(approximate=False).matrix(self.batch.numbers, self.batch.count)
        self._note_loss()
        self.norms = matrix.norms
        return matrix

    def weights_of_rows(self, weighting: Weighting, matrix: GradientMatrix) -> Tensor:
        """Returns the weights that `weighting` gives the rows of this batch's `matrix()`; 0 for an absent class."""
        numbers = self.batch.numbers
        sizes = _sizes_on(self.batch.sizes, numbers.device)
        return weights_from(weighting, matrix, numbers, numbers, sizes, torch.float64)

    def at_once(self) -> GroupGradients:
        """Returns the gradients of the classes that are present, in the batch's order."""
        groups = self._joint(self.setup.approximate).at_once()
        self._note_loss()
        self.norms.index_copy_(0, self.batch.numbers, groups.norms)
        return groups

    def sum_in_turn(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """Returns Σ_l w_l·g_l and the present classes' norms, where `weigh` gets a few classes at a time."""
        direction, norms = self._joint(self.setup.approximate).sum_in_turn(weigh)
        self._note_loss()
        self.norms.index_copy_(0, self.batch.numbers, norms)
        return direction.dense(), norms

    def finite(self) -> Tensor:
        """Whether the loss and all norms are finite."""
        return (self.loss + self.norms.sum()).isfinite()

    def pieces(self, approximate: bool = False) -> list[Piece]:
        """This process's share of the batch, as `JointGradients` takes it."""
        together = [Piece(chunk.groups, partial(self._engine_pass, chunk, approximate)) for chunk in self.plan.together]
        alone = [Piece(chunk.groups, partial(self._one_gradient, chunk)) for chunk in self.plan.alone]
        return together + alone

    def _joint(self, approximate: bool) -> JointGradients:
        all_reduce = distributed.all_reduce if self.setup.processes > 1 else None
        pieces = self.pieces(approximate)
        return JointGradients(pieces, len(self.batch.sizes), self.plan.shared, self.parameters, all_reduce)

    def _engine_pass(self, chunk: Chunk, approximate: bool) -> engine.Pass:
        setup = self.setup
        groups = consecutive_groups(self.batch.sizes[chunk.groups.start : chunk.groups.stop], self.loss.device)
        inputs, targets = self.batch.fetch(chunk.rows)
        engine_pass = engine.forward(
            self.model, inputs, targets, setup.loss, groups, self.parameters, setup.one_pass, approximate
        )
        if engine_pass.slowdown:
            setup.when_slow(engine_pass.slowdown)
        self._loss_sums[chunk.rows] = engine_pass.losses.detach().sum()
        return engine_pass

    def _one_gradient(self, chunk: Chunk) -> OneGradient:
        return OneGradient(self._plain_gradient(chunk.rows))

    def _plain_gradient(self, rows: range, weight: float | Tensor = 1.0) -> Gradient:
        total = Gradient()
        for some_rows in even_chunks(rows, self.max_rows):
            inputs, targets = self.batch.fetch(some_rows)
            with torch.enable_grad(), self.setup.watch():
                losses = checked_losses(self.setup.loss(self.model(inputs), targets), len(some_rows))
            self._loss_sums[some_rows] = losses.detach().sum()
            if isinstance(weight, Tensor):
                # Nothing will normalise this sum, so it needs no repair of a well-fitted example's rounding.
                loss = weighted_loss(losses, weight[some_rows.start : some_rows.stop].to(losses.dtype))
                parts = torch.autograd.grad(loss, self.parameters, allow_unused=True)
                gradient = Gradient.from_autograd(self.parameters, parts)
            else:
                gradient = gradient_of(losses, self.parameters, torch.full_like(losses, weight))
            if some_rows == rows:
                return gradient
            total.add(gradient)
        return total

    def _note_loss(self) -> None:
        self.loss = torch.zeros_like(self.loss)
        while self._loss_sums:
            _, loss_sum = self._loss_sums.popitem()
            self.loss.add_(loss_sum, alpha=1 / self.size)
        if self.setup.processes > 1:
            distributed.all_reduce(self.loss)


@lru_cache(maxsize=256)
def _sizes_on(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(sizes).to(device, non_blocking=True)
