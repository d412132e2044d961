"""Rules that try to beat the long-tail baselines. Use them with `--define experiments/variants.py`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from CodeBlocks import RULES, Rule, bisection, option, oversampled, proportional_with_every_class
from pcngd.algorithms.per_class.lengths import WithLengths


class ClassMomentum(Rule):
    """v_l ← β·v_l + g_l, and d = Σ v_l/‖v_l‖. Averaging first makes a small class's direction less noisy."""

    beta: float = option(0.9, "the share of a class's velocity that it keeps", tuned=True)

    def start(self) -> None:
        self.velocity: Any = 0

    def direction(self, gradients: Any) -> Tensor:
        self.velocity = self.beta * self.velocity + gradients.matrix().rows
        return F.normalize(self.velocity, dim=1).sum(0)


def tempered(groups: Any) -> Tensor:
    """d = Σ g_l/√‖g_l‖: half-way between SGD and PCNSGD."""
    weights: Tensor = groups.norms.clamp(min=1e-12) ** -0.5
    return weights


def floored(groups: Any) -> Tensor:
    """As PCNSGD, but a norm counts as at least a tenth of the largest, so that a fitted class stops pushing."""
    weights: Tensor = 1 / groups.norms.clamp(min=groups.norms.max() / 10).clamp(min=1e-12)
    return weights


def thirds(groups: Any) -> Tensor:
    """The head, the middle and the tail of the classes each get a step of unit length."""
    third = 3 * torch.arange(len(groups.norms), device=groups.norms.device) // len(groups.norms)
    members = F.one_hot(third, 3).to(groups.gram.dtype)
    squared_norms: Tensor = (members.T @ groups.gram @ members).diagonal()
    return squared_norms.clamp(min=1e-24).rsqrt()[third]


for suffix, batches in {"": proportional_with_every_class, "+O": oversampled}.items():
    RULES[f"ClassMomentum{suffix}"] = ClassMomentum(batches)
    RULES[f"Tempered{suffix}"] = Rule(batches, tempered)
RULES["Floored+O"] = Rule(oversampled, floored)
RULES["Thirds+O"] = Rule(oversampled, thirds)
RULES["Bisection-batch+O"] = WithLengths(oversampled, bisection)
