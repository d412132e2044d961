"""The steps of a graph whose gradients go one way or another by the data's values.

What a probe sees of them on one batch says nothing of the next.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

# These pass each gradient on or drop it,
GATES = ("Relu", "Threshold", "Clamp", "Hard", "Softshrink", "Where", "MaskedFill", "Maximum", "Minimum", "NanToNum")
# these send it to a chosen place along one dimension,
CHOICES = ("MaxBackward", "MinBackward", "Median", "Kthvalue", "Cummax", "Cummin", "Sort", "Topk", "Gather")
# and these can move it to any row.
MOVES = (
    "Index",
    "Scatter",
    "Take",
    "Put",
    "MaskedSelect",
    "MaskedScatter",
    "Roll",
    "Segment",
    "PackPadded",
    "Embedding",
)
CUTS = ("Split", "Slice", "Cat")  # by lengths that may come with the batch


def moves_rows(node: Node) -> bool:
    kind = type(node).__name__
    if not kind.startswith(MOVES + CUTS + CHOICES) or getattr(node, "_saved_dim", 0) != 0:
        return False
    keeps_all = not getattr(node, "_saved_start", 1) and (getattr(node, "_saved_end", 0) or 2**63) > 2**62
    return not keeps_all


@contextmanager
def gates_held_open(nodes: Iterable[Node]) -> Iterator[None]:
    """NaN then reaches every place that the gradient could reach on some batch."""
    with ExitStack() as stack:
        for node in nodes:
            kind = type(node).__name__
            if kind.startswith(GATES):
                stack.enter_context(node.register_hook(partial(_spread, None)))
            elif kind.startswith(CHOICES) and hasattr(node, "_saved_dim"):
                # Autograd reports a negative dimension as an unsigned number.
                stack.enter_context(node.register_hook(partial(_spread, (node._saved_dim + 2**63) % 2**64 - 2**63)))
        yield


def _spread(
    dimension: int | None, passed: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...]:
    if received[0] is None:
        return passed
    marks = 0 * received[0]

    def marked(part: Tensor) -> Tensor:
        if dimension is None:
            return part + marks.sum_to_size(part.shape)
        return part + (marks.sum(dimension, keepdim=True) if marks.ndim == part.ndim else marks.unsqueeze(dimension))

    return tuple(None if part is None else marked(part) for part in passed)
