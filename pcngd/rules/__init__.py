"""The update rules. Each is a way to draw batches and a way to combine the classes' gradients."""

from dataclasses import dataclass

from pcngd.rules.batches import Dealer, oversampled, proportional, proportional_with_every_class, whole_set
from pcngd.rules.combine import Combine, mean, unit_norm, unit_projection


@dataclass(frozen=True)
class Rule:
    batches: Dealer
    combine: Combine


# fmt: off
RULES = {
    "GD":       Rule(whole_set,                     mean),
    "SGD":      Rule(proportional,                  mean),
    "SGD+O":    Rule(oversampled,                   mean),
    "PCNGD":    Rule(whole_set,                     unit_norm),
    "PCNSGD":   Rule(proportional_with_every_class, unit_norm),
    "PCNSGD+O": Rule(oversampled,                   unit_norm),
    "PCNSGD+R": Rule(proportional_with_every_class, unit_projection),
}
# fmt: on
