"""Rules for the operations that take weights, and for the rest. `rule_for` finds a node's."""

from pcngd.gradients.layers import convolution, elementwise, embedding, linear, normalisation, shapes
from pcngd.gradients.operation import Rule, stem_of

# By the node's name, which is that of its aten operation.
RULES: dict[str, Rule] = {
    **shapes.RULES,
    **elementwise.RULES,
    **linear.RULES,
    **convolution.RULES,
    **normalisation.RULES,
    **embedding.RULES,
}


def rule_for(kind: type) -> Rule | None:
    return RULES.get(stem_of(kind) or "")
