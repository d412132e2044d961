"""The engine: every group's gradient from one forward and one backward pass. docs/engine.md explains it.

Start at `forward`. It returns a `Pass`, which gives the gradients' norms and then their weighted sum.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pcngd.gradients.backward_pass import BackwardPass, statistics_held
from pcngd.gradients.gradient import Gradient, Loss, checked_losses, gradient_of
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.parts import Looped, OneGroup, Part, parts_of
from pcngd.gradients.perceptron import Perceptron, layers_of_perceptron
from pcngd.gradients.precision import full_precision
from pcngd.gradients.slowdown import Slowdown, slowdown_of, with_checkpointing_explained
from pcngd.gradients.terms import Squares
from pcngd.gradients.trace import Trace
from pcngd.gradients.watch import Watch

__all__ = ["Pass", "Slowdown", "forward"]

# A ghost norm whose square is below this fraction of its mass has lost too many digits to be trusted.
CANCELLED = 5e-3


def forward(
    model: Callable[[Any], Any],
    inputs: Any,
    targets: Any,
    loss: Loss,
    groups: Groups,
    parameters: Sequence[Tensor],
    one_pass: bool = True,
    approximate: bool = False,
) -> "Pass":
    """Runs the model forward and backward, and returns the gradient of each group's summed loss.

    Args:
        model: It is called once, on `inputs`.
        inputs: The batch.
        targets: They are given to `loss`.
        loss: From the model's output and the targets to one value for each example.
        groups: Each example's group.
        parameters: The trainable ones.
        one_pass: False takes a backward pass for each group, as the reference.
        approximate: Estimates the norms under BatchNorm in training, with its statistics held constant.

    Example:
        >>> from pcngd.gradients.groups import consecutive_groups
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> inputs = torch.tensor([[3.0, 0.0], [0.0, 4.0], [1.0, 0.0]])
        >>> groups = consecutive_groups((2, 1), inputs.device)
        >>> forward(model, inputs, None, lambda outputs, _: outputs[:, 0], groups, [model.weight]).norms.tolist()
        [5.0, 1.0]
    """
    with torch.enable_grad(), Watch() as watch:
        logits = model(inputs)
        losses = loss(logits, targets)
    graph = Graph(checked_losses(losses, len(groups.ids_on_host)), parameters)
    result = Pass(logits, losses, groups, graph, watch)
    with full_precision(losses):
        if groups.count == 1:
            result.parts = [OneGroup(parameters, losses)]
        elif one_pass and (layers := layers_of_perceptron(graph, watch, groups)):
            result.parts = [Perceptron(layers, losses, groups)]
        else:
            result.go_back(Trace(graph, watch, groups, hold_statistics=approximate), one_pass)
    return result


class Pass:
    """The groups' gradients g_l of one batch. Everything by group is in the caller's order."""

    def __init__(self, logits: Any, losses: Tensor, groups: Groups, graph: Graph, watch: Watch) -> None:
        self.logits = logits
        self.losses = losses
        self.groups = groups
        self.parts: list[Part] = []
        self.slowdown: Slowdown | None = None
        self.sparse = graph.sparse_parameters  # returns those to which autograd gives a sparse gradient
        self._parameters = list(graph.parameters.values())
        self.reached = set(self._parameters)  # the parameters on which the losses depend
        self.outside = graph.other_leaves - watch.new_leaves  # older plain tensors that want a gradient, and get none
        self._is_approximate = False
        self._cancelled: list[int] = []  # groups whose ghost norms have lost their digits
        is_double = any(parameter.dtype == torch.float64 for parameter in self._parameters)
        self._dtype = torch.float64 if is_double else torch.float32

    def go_back(self, trace: Trace, one_pass: bool) -> None:
        """The one backward pass. The parameters that it cannot serve get a pass for each group, on demand."""
        if not one_pass:
            trace.block(trace.graph.root[0], "the loop was asked for")
        with statistics_held(trace.held), with_checkpointing_explained():
            terms = BackwardPass(self.losses, self.groups, trace).collect_terms()
        self.parts = list(parts_of(terms, trace, self.groups))
        slow = list(trace.slow_parameters())
        if slow:
            self.parts.append(Looped(slow, self.losses, trace, self.groups))
        if one_pass:
            self.slowdown = slowdown_of(trace, self.groups)
        self._is_approximate = bool(trace.held)

    @cached_property
    def norms(self) -> Tensor:
        """In fp64. Where ghost norms cannot be checked, they are upper bounds, so that no step is too long."""
        with full_precision(self.losses):
            by_term = [squares for part in self.parts for squares in part.squares()]
            if not by_term:
                return self.losses.new_zeros(self.groups.count, dtype=torch.float64)
            total = torch.stack([squares.values for squares in by_term]).sum(0, dtype=torch.float64)
            ghosts = [squares for squares in by_term if squares.mass is not None]
            norms = self._guarded_norms(total, ghosts) if ghosts else total.sqrt_()
            return self.groups.in_callers_order(norms)

    def weighted_sum(self, weights: Tensor) -> Gradient:
        """Σ_l weights[l]·g_l. It comes last: each part is freed as soon as it has been added up."""
        with full_precision(self.losses):
            weights = self.groups.in_engines_order(weights.to(self._dtype))
            if self._is_approximate:
                return self._true_weighted_sum(weights)
            if not self._cancelled:
                return self._sum_of_parts(weights)
            total = Gradient()
            for group in self._cancelled:
                total.add(self._materialised(group), weights[group])
            total.add(self._sum_of_parts(weights.index_fill(0, torch.tensor(self._cancelled), 0)).dense())
            return total

    def gram(self) -> Tensor:
        """The inner products of every two g_l, with the squares of `norms` on the diagonal."""
        squares = self.norms.square()
        with full_precision(self.losses):
            gram = self.losses.new_zeros(self.groups.count, self.groups.count, dtype=self._dtype)
            for part in self.parts:
                gram += part.gram(without_ghosts=bool(self._cancelled))
            gram = self.groups.in_callers_order(self.groups.in_callers_order(gram).T)
            return ((gram + gram.T) / 2).diagonal_scatter(squares.to(self._dtype))

    def write_rows(self, columns: dict[Tensor, Tensor], rows: Tensor) -> None:
        """Puts g_l, flattened, in row `rows[l]` of each parameter's columns of a matrix."""
        with full_precision(self.losses):
            rows = self.groups.in_engines_order(rows)
            for part in self.parts:
                for parameter, stack in part.stack(range(self.groups.count)).items():
                    flat = stack.reshape(len(rows), -1).to(columns[parameter].dtype)
                    columns[parameter].index_copy_(0, rows, flat)

    def gradient(self, group: int) -> Gradient:
        """g_l of one group."""
        if self.groups.places is not None:
            group = self.groups.places.tolist().index(group)
        with full_precision(self.losses):
            return self._materialised(group)

    def _materialised(self, group: int) -> Gradient:
        gradient = Gradient()
        for part in self.parts:
            for parameter, stack in part.stack(range(group, group + 1)).items():
                gradient[parameter] = stack[0]
        return gradient

    def _sum_of_parts(self, weights: Tensor) -> Gradient:
        total = Gradient()
        while self.parts:
            total.update(self.parts.pop().weighted_sum(weights))
        return total

    def _true_weighted_sum(self, weights: Tensor) -> Gradient:
        """The norms held BatchNorm's statistics constant. The sum is one true pass of the weighted losses."""
        self.parts = []  # makes room
        return gradient_of(self.losses, self._parameters, weights[self.groups.ids]).copy_of_tensors()

    def _guarded_norms(self, total: Tensor, ghosts: list[Squares]) -> Tensor:
        """A ghost norm loses digits where a group's examples pull against each other."""
        mass = torch.stack([squares.mass for squares in ghosts if squares.mass is not None]).sum(0)
        total = total.clamp_(min=0)
        if not self.groups.can_branch:
            # One margin for the rounding of the ghost norms, and one for that of the weighted sum.
            margin = max(squares.rounding for squares in ghosts) * mass.sqrt()
            return (total + 8 * torch.finfo(mass.dtype).eps * mass).sqrt() + margin
        self._cancelled = (total < CANCELLED * mass).nonzero().flatten().tolist()
        norms = total.sqrt()
        for group in self._cancelled:
            norms[group] = self._materialised(group).norm()
        return norms
