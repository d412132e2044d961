"""The one-pass engine: every group's gradient from one forward and one backward pass.

The backward pass computes only the gradients δ of the layers' outputs. Row i of δ belongs to
example i, so each layer's rule gets the groups' norms, and then their weighted sum, from δ and the
layer's input. A parameter that no rule covers exactly gets one backward pass for each group.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.gradients.groups import Groups
from pcngd.gradients.independence import independent_taps
from pcngd.gradients.loop import Gradient, Loss, Weigh, gradient_of
from pcngd.gradients.shares import Formed, Share, full_precision, widen
from pcngd.gradients.tape import Tap, Tape, walk

# A Gram sum below this fraction of its terms has lost too many digits to be trusted.
CANCELLED = 1e-2
# A weight used twice has its groups' gradients formed, if they hold no more numbers than this.
MOST_FORMED = 2**27


@dataclass(eq=False)
class Pass:
    """A forward pass over a batch, ready to give its groups' gradients."""

    logits: Any
    losses: Tensor
    groups: Groups
    taps: list[Tap]
    fast: set[Tensor]  # parameters that the taps cover
    slow: list[Tensor]

    def weighted_sum(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """Σ_l weigh(‖g_l‖)·g_l, and the norms."""
        with full_precision(self.losses):
            shares = self._shares(must_form=False)
            squares = sum((share.squared_norms for share in shares.values()), self._zeros())
            cancelled, margin = self._doubts(shares, squares)
            own_passes, squares = Gradient(), squares.clamp(min=0)
            for group in range(self.groups.count) if self.slow else cancelled:
                gradient = self.one_group(group, [*self.slow, *shares] if group in cancelled else self.slow)
                squares[group] = gradient.squared_norm() + (0 if group in cancelled else squares[group])
                own_passes.add(gradient, weigh(squares[group].sqrt() + margin[group]))
            norms = squares.sqrt()
            weights = weigh(norms + margin)
            if cancelled:
                weights[cancelled] = 0
            total = Gradient((parameter, share.weighted_sum(weights)) for parameter, share in shares.items())
            total.add(own_passes)
            return total, norms

    def stacked(self) -> Gradient:
        """Every group's gradient, along a new first dimension of each parameter."""
        with full_precision(self.losses):
            stacks = Gradient((parameter, share.stacked()) for parameter, share in self._shares(must_form=True).items())
            for group in range(self.groups.count if self.slow else 0):
                for parameter, part in self.one_group(group, self.slow).items():
                    if parameter not in stacks:
                        stacks[parameter] = part.new_zeros(self.groups.count, *part.shape)
                    stacks[parameter][group] = part
            return stacks

    def one_group(self, group: int, parameters: list[Tensor]) -> Gradient:
        """By a backward pass of its own, through the joint forward pass."""
        return gradient_of(self.losses, parameters, self.groups.ids == group, keep_graph=True)

    def _doubts(self, shares: dict[Tensor, Share], squares: Tensor) -> tuple[list[int], Tensor]:
        """The groups whose Gram sums cancelled, which get a pass of their own, and a margin for each norm."""
        masses = [share.gram_mass for share in shares.values() if share.gram_mass is not None]
        if not masses:
            return [], self._zeros()
        mass = sum(masses, self._zeros())
        if self.groups.can_branch:
            return (squares < CANCELLED * mass).nonzero().flatten().tolist(), self._zeros()
        # Gram sums are in fp64 here. The margin is for rounding in the weighted sum, so that a
        # gradient which cancels gives a shorter step, and never a longer one.
        return [], 4 * max(
            torch.finfo(torch.promote_types(tap.dtype, torch.float32)).eps for tap in self.taps
        ) * mass.sqrt()

    def _zeros(self) -> Tensor:
        return self.losses.new_zeros(self.groups.count, dtype=torch.float64)

    def _shares(self, must_form: bool) -> dict[Tensor, Share]:
        uses = Counter(parameter for tap in self.taps for parameter in tap.parameters())
        shares: dict[Tensor, Share] = {}
        for tap, delta in self._deltas():
            for parameter in tap.parameters():
                if parameter not in self.fast:
                    continue
                if parameter is tap.call.weight:
                    share = tap.call.weight_share(delta, self.groups, must_form or uses[parameter] > 1)
                else:
                    share = Formed(self.groups.add_up(tap.call.bias_rows(delta, len(self.losses))))
                shares[parameter] = (
                    Formed(shares[parameter].stacked() + share.stacked()) if parameter in shares else share
                )
        return shares

    def _deltas(self) -> Iterator[tuple[Tap, Tensor]]:
        if not self.taps:
            return
        edges: list[Any] = [tap.edge for tap in self.taps]
        deltas = list(torch.autograd.grad(self.losses, edges, torch.ones_like(self.losses), True, allow_unused=True))
        for tap in self.taps:
            delta = deltas.pop(0)  # so that it is freed once its layer is done
            if delta is not None:
                yield tap, widen(delta)


def forward(
    model: nn.Module,
    inputs: Any,
    targets: Any,
    loss: Loss,
    groups: Groups,
    use_rules: bool = True,
    parameters: list[Tensor] | None = None,
) -> Pass:
    """Runs the model, and sorts its parameters into those with an exact fast rule and the rest."""
    parameters = parameters or trainable(model)
    examples = len(groups.ids)
    with torch.enable_grad():
        with Tape(parameters if use_rules else [], examples) as tape:
            logits = model(inputs)
        losses = checked_losses(loss(logits, targets), examples)
    graph = walk(losses, tape.taps)
    if any(node.name() == "CheckpointFunctionBackward" for node in graph.nodes):
        raise ValueError("reentrant checkpointing hides its parameters from autograd; pass use_reentrant=False")
    if any(isinstance(leaf, nn.Parameter) for leaf in graph.other_uses.difference(parameters)):
        raise ValueError(
            "the loss depends on a parameter outside the model, which would get no gradient; "
            "make it part of the model, or detach what it computes"
        )

    # A hook on a parameter acts only in autograd's own pass.
    slow = {parameter for parameter in parameters if parameter in graph.other_uses or parameter._backward_hooks}
    uses = Counter(parameter for tap in graph.taps for parameter in tap.parameters())
    slow.update(p for p, times in uses.items() if times > 1 and p.numel() * groups.count > MOST_FORMED)
    for tap, independent in zip(graph.taps, independent_taps(model, losses, graph, groups), strict=True):
        if not independent or tap.call.input._version != tap.input_version:
            slow.update(tap.parameters())
    taps = [tap for tap in graph.taps if not slow.issuperset(tap.parameters())]
    return Pass(logits, losses, groups, taps, set(uses) - slow, [p for p in parameters if p in slow])


def trainable(model: nn.Module) -> list[Tensor]:
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no trainable parameter; set requires_grad on at least one")
    if any(parameter.is_complex() for parameter in parameters):
        raise ValueError("complex parameters are not supported; store them as pairs of reals (torch.view_as_real)")
    return parameters


def checked_losses(losses: Tensor, examples: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != (examples,):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"loss must return one value for each of the {examples} examples, not {found}; "
            "use reduction='none', and sum over any further dimensions"
        )
    if not losses.requires_grad:
        raise ValueError("the loss does not depend on any trainable parameter; is it detached, or in inference mode?")
    return losses
