"""The table of rules: for each operation, where the examples lie in its inputs' gradients."""

from pcngd.gradients.layers import convolution, elementwise, embedding, linear, normalisation, shapes
from pcngd.gradients.operation import Rule

# By the node's name, which is that of its aten operation.
RULES: dict[str, Rule] = {
    **shapes.RULES,
    **elementwise.RULES,
    **linear.RULES,
    **convolution.RULES,
    **normalisation.RULES,
    **embedding.RULES,
}
