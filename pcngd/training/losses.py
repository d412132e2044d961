"""From an entry of LOSSES to the function that a run differentiates: its options, class weights and mixup."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from pcngd.config.entries import Entry
from pcngd.gradients.precision import upcast


@dataclass(frozen=True)
class Loss:
    """An entry of `LOSSES` that is more than one function.

    Args:
        function: From `(logits, targets, counts)` to one value for each example. If it has an argument `head`,
            that gets the run's last layer, so the loss can use the parameters there.
        class_weights: From `counts` to a factor for each class. The factors are scaled to a mean of 1 over the
            training set, and `--reweight-from` defers them.
        head: From `(features, classes)` to a module that replaces the network's last linear layer.

    Example:
        >>> import torch
        >>> loss = Loss(lambda logits, targets, counts: logits[:, 0], class_weights=lambda counts: 1 / counts)
        >>> loss(torch.ones(2, 2), torch.tensor([0, 1]), torch.tensor([8.0, 2.0]))
        tensor([0.6250, 2.5000])
    """

    function: Callable[..., Tensor]
    class_weights: Callable[..., Tensor] | None = None
    head: Callable[[int, int], nn.Module] | None = None

    @property
    def functions(self) -> list[Callable[..., Tensor]]:
        return [part for part in (self.function, self.class_weights) if part]

    def __call__(self, logits: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
        """At the options' defaults."""
        entry = Entry("", self, {})
        return make_loss(entry, counts, entry)(logits, targets)


class Mixed(NamedTuple):
    """The targets of examples that mixup has blended."""

    first: Tensor
    second: Tensor
    second_share: Tensor  # the smaller one, which would be lost in 1 − the larger


def parts_of(entry: Entry) -> Loss:
    if isinstance(entry.definition, Loss):
        return entry.definition
    return Loss(entry.definition)


def make_loss(
    entry: Entry,
    counts: Tensor,
    weights_entry: Entry | None = None,
    weights_apply: Callable[[], bool] = lambda: True,
    head: nn.Module | None = None,
) -> Callable[[Tensor, Any], Tensor]:
    """`counts` holds the classes' training counts, as floats on the device."""
    function = entry.bound(parts_of(entry).function, head=head)
    weights = _class_weights(weights_entry, counts)

    def loss(logits: Tensor, targets: Any) -> Tensor:
        if isinstance(targets, Mixed):
            share = targets.second_share
            return (1 - share) * loss(logits, targets.first) + share * loss(logits, targets.second)
        losses: Tensor = function(upcast(logits), targets, counts)
        if weights is not None and weights_apply():
            return weights[targets] * losses
        return losses

    return loss


def _class_weights(entry: Entry | None, counts: Tensor) -> Tensor | None:
    """The mean example keeps weight 1."""
    formula = parts_of(entry).class_weights if entry else None
    if entry is None or formula is None:
        return None
    weights: Tensor = entry.bound(formula)(counts).to(counts)
    return weights * counts.sum() / (weights * counts).sum()
