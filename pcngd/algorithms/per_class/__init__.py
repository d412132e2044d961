"""Per-class rules: a way to draw batches, and a way from the classes' gradients g_l to the direction of a step.

They are from Francazi, Baity-Jesi and Lucchi, ICML 2023. Their formulas and their table stand in CodeBlocks.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcngd.algorithms import Algorithm
from pcngd.config.checks import integer, one_of, positive, text
from pcngd.config.options import Options, option
from pcngd.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pcngd.data.samplers import Sampler
    from pcngd.gradients.batch import BatchGradients
    from pcngd.gradients.gradient import Gradient
    from pcngd.gradients.needs import Needs
    from pcngd.gradients.weighting import GroupStatistics, Weighting


class PerClassOptions(Options):
    first_rule: str | None = option(None, "a rule to begin with, before the run switches to --algorithm", text)
    first_steps: int | None = option(None, "the number of steps that --first-rule takes", integer(1))
    first_lr: float | None = option(None, "the learning rate of --first-rule; by default, LR", positive, tuned=True)
    group_by: str = option(
        "class",
        "the groups whose gradients the rule weighs: class, domain or class+domain",
        one_of(["class", "domain", "class+domain"]),
    )
    mixup: float | None = option(
        None,
        "mixup: blend each example with another of its batch, by a share drawn from Beta(X, X); given alone, X is 1",
        positive,
        alone=1.0,
    )
    sam: float | None = option(
        None,
        "sharpness-aware minimisation: take the direction again at this distance uphill; given alone, at 0.05",
        positive,
        alone=0.05,
    )

    def check(self, others: Mapping[str, Any]) -> None:
        if (self.first_rule is None) != (self.first_steps is None) or (self.first_lr and not self.first_rule):
            raise BadInput("a switch of rules needs both --first-rule and --first-steps.")


@dataclass(frozen=True)
class RuleRun:
    """What a rule may know of its run. On a client, that is of the client's own examples."""

    model: nn.Module
    parameters: list[Tensor]  # the trainable ones, in the order of a flat gradient
    counts: Tensor  # each class's training examples
    step: Callable[[], int]  # the steps completed
    whole_set: Callable[[], Any]  # every class's gradient on all its examples, without dropout: a `GradientMatrix`


class Rule(Algorithm):
    """A per-class update rule: x ← x − η·Σ_l w_l·g_l, where g_l is the gradient of class l's part of the batch.

    Give it `batches` and `weights`. For options or state, subclass it, and write a method `weights`, or a method
    `direction` for a step of any other form. With `unit_norm` as its weights, it is the per-class normalisation of
    Francazi, Baity-Jesi and Lucchi, ICML 2023 (arXiv 2207.00391).

    Args:
        batches: How batches are drawn: `whole_set`, `proportional`, `proportional_with_every_class`, `oversampled`
            or `shuffled`.
        weights: From the batch's `GroupStatistics` to a weight w_l for each class in it.
        options: Other defaults for the options that a subclass declares.

    Example:
        >>> import CodeBlocks
        >>> CodeBlocks.RULES["Tempered"] = Rule(CodeBlocks.oversampled, lambda groups: groups.norms**-0.5)
        >>> bricks = CodeBlocks.Bricks({"algorithm": "Tempered", "Architecture": "Linear"})
        >>> direction = bricks.direction(bricks.draw_batch())
        >>> [tuple(direction[parameter].shape) for parameter in bricks.model.parameters()]
        [(10, 64), (10,)]
    """

    kind = "classes"
    family = PerClassOptions
    run: RuleRun
    batches: Sampler
    gradient_copies = 0  # of all classes' gradients that it holds at once; a run that they do not fit is refused

    def __init__(self, batches: Sampler | None = None, weights: Weighting | None = None, **options: Any) -> None:
        super().__init__(**options)
        if batches is not None:
            self.batches = batches
        if weights is not None:
            self.weights = weights  # type: ignore[method-assign, assignment]

    def weights(self, groups: GroupStatistics) -> Any:
        """Unless the rule was given a function for it: one weight for each class in the batch."""
        raise NotImplementedError

    def direction(self, gradients: BatchGradients) -> Gradient | Tensor:
        """By parameter, or as one flat vector."""
        return gradients.weighted_sum(self.weights)

    def only_weighs(self) -> bool:
        """Whether its step is Σ_l w_l·g_l with the w_l of `weights`, and nothing else."""
        return type(self).direction is Rule.direction

    def needs(self) -> Needs:
        """What a fast path must give `weights`, which it still has to call."""
        from pcngd.gradients.needs import Needs, needs_of

        return needs_of(self.weights) if self.only_weighs() else Needs.ALL_GROUPS

    def cancels_class_weights(self) -> bool:
        from pcngd.gradients.needs import cancels_scale

        return self.only_weighs() and cancels_scale(self.weights)

    def can_approximate(self) -> bool:
        """Whether --batch-norm approximate can serve it, which gives norms and one weighted sum."""
        from pcngd.gradients.needs import Needs

        return self.only_weighs() and self.needs() is not Needs.SIZES

    def whole_set_passes(self, steps: int) -> int:
        """How often it passes over all examples in so many steps, besides its batches."""
        return 0
