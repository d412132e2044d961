"""What the engine remembers of one call of a layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import Node

from pcngd.gradients.groups import Groups
from pcngd.gradients.shares import Share


@dataclass(eq=False)
class Call(ABC):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def fits(self, examples: int) -> bool:
        """Whether the input's shape lets each example own a run of its rows."""
        return len(self.input) == examples

    def look_at(self, node: Node) -> None:  # noqa: B027
        """A chance to keep what autograd saved for this call."""

    @abstractmethod
    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        """The weight's share, from the gradient `delta` of the call's output."""

    def bias_rows(self, delta: Tensor, examples: int) -> Tensor:
        """Each example's gradient of the bias. By default, channels come second."""
        return delta.sum(tuple(range(2, delta.ndim))) if delta.ndim > 2 else delta


class TokenCall(Call):
    """A layer that acts on the last dimensions, whatever stands before them."""

    def fits(self, examples: int) -> bool:
        return self.tokens() > 0 and self.tokens() % examples == 0

    def tokens(self) -> int:
        return self.input.shape[:-1].numel()

    def bias_rows(self, delta: Tensor, examples: int) -> Tensor:
        assert self.bias is not None
        return delta.reshape(examples, -1, *self.bias.shape).sum(1)
