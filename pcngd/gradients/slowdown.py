"""What users are told when some of their model cannot be served by one pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from torch import Tensor, nn
from torch.autograd.graph import Node

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.shapes import KEEP_NORMS
from pcngd.gradients.operation import is_leaf, stem_of
from pcngd.gradients.trace import BATCH_NORM, Trace

MOST_NAMED = 3
# A shared computation is slow if it is most of the graph, or if repeated for each group it is this many graphs.
HEAVY = 8
UNNOTICED_NUMBERS = 2**21


@dataclass(frozen=True)
class Slowdown:
    """Why some parameters cost a pass for each group."""

    cause: str
    parameters: list[Tensor]

    def message(self, model: nn.Module, approximate: str) -> str:
        """`approximate` is how the caller spells that choice for BatchNorm."""
        slow = set(self.parameters)
        names = [name for name, parameter in model.named_parameters() if parameter in slow]
        listed = ", ".join(names[:MOST_NAMED])
        if len(names) > MOST_NAMED:
            listed += f" and {len(names) - MOST_NAMED} more"
        way_out = "freeze these parameters, or write that operation so that each example keeps its own row"
        if self.cause == BATCH_NORM:
            way_out = f"use GroupNorm, put BatchNorm in evaluation mode, or ask for {approximate}"
        elif any(isinstance(module, nn.RNNBase) for module in model.modules()):
            way_out += " (give a recurrent layer padded sequences, not packed ones, and do not checkpoint it)"
        return (
            f"the gradients of {listed} cost a backward pass for each group, since {self.cause}. "
            f"The result is exact. For one pass, {way_out}."
        )


def slowdown_of(trace: Trace, groups: Groups) -> Slowdown | None:
    slow = trace.slow_parameters()
    if slow:
        return Slowdown(next(iter(slow.values())), list(slow))
    heavy = _heavy_shared_parameters(trace, groups)
    return Slowdown("all examples share a large tensor that is computed from them", heavy) if heavy else None


def _heavy_shared_parameters(trace: Trace, groups: Groups) -> list[Tensor]:
    """Those behind a shared computation that is too large to repeat for each group unnoticed."""
    useful = trace.useful_nodes()
    shared = useful.intersection(trace.shared)
    computed = [node for node in shared if not is_leaf(node) and stem_of(type(node)) not in KEEP_NORMS]

    def size(nodes: Sequence[Node]) -> int:
        return sum(prod(trace.graph.shapes[node][0]) for node in nodes)

    repeated = groups.count * size(computed)
    if repeated <= UNNOTICED_NUMBERS or repeated <= min(HEAVY, groups.count / 2) * size(trace.graph.nodes):
        return []
    behind = trace.graph.behind(computed) & useful
    return [parameter for leaf, parameter in trace.graph.parameters.items() if leaf in behind]


@contextmanager
def with_checkpointing_explained() -> Iterator[None]:
    """Selective checkpointing recomputes a region only once, and the engine is a second reader of its tensors."""
    try:
        yield
    except RuntimeError as error:
        if "selective activation checkpoint" not in str(error):
            raise
        raise ValueError(
            "selective activation checkpointing lets each saved tensor be read only once, and the groups' gradients "
            "need it again; call checkpoint(..., use_reentrant=False) without context_fn"
        ) from error
