"""Linear layers, over vectors or sequences."""

from torch import Tensor

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.call import Call, TokenCall
from pcngd.gradients.products import Factors, Products
from pcngd.gradients.shares import Share


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    ordinary = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return LinearCall(input, weight, bias) if ordinary else None


class LinearCall(TokenCall):
    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        return Products(LinearFactors(self.input.to(delta.dtype), delta, len(groups.ids)), groups, must_form)


class LinearFactors(Factors):
    def __init__(self, inputs: Tensor, deltas: Tensor, examples: int) -> None:
        self.fan_in, self.fan_out = inputs.shape[-1], deltas.shape[-1]
        self.inputs = inputs.reshape(examples, -1, self.fan_in)
        self.deltas = deltas.reshape(examples, -1, self.fan_out)
        self.positions = self.inputs.shape[1]

    def patches(self, inputs: Tensor) -> Tensor:
        return inputs
