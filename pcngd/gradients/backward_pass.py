"""The one backward pass. It computes no weight's gradient, and hands each operation's `grad_output` to its rule."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.checkpoint import GraphExecGroup

from pcngd.gradients.graph import Trace
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.normalisation import with_statistics_held
from pcngd.gradients.operation import Edge, Saved
from pcngd.gradients.precision import rounding
from pcngd.gradients.saturation import without_saturation
from pcngd.gradients.terms import Term

Gradients = Sequence[Tensor | None]  # of a node's outputs


def collect_terms(losses: Tensor, groups: Groups, trace: Trace, keep_graph: bool) -> dict[Edge, list[Term]]:
    """The group gradients of every shared tensor. A guess that turns out wrong blocks what lies behind it."""
    useful = trace.useful_nodes()
    uses = {node: wanted for node, own in trace.uses.items() if (wanted := [u for u in own if u.edge[0] in useful])}
    # Tensors on the meta device have no values that could be wrong.
    doubts = [] if losses.is_meta else [node for node in trace.unconfirmed if node in useful]
    counts = Counter(use.edge for own in uses.values() for use in own)
    terms: dict[Edge, list[Term]] = defaultdict(list)
    seen: dict[Node, Gradients] = {}
    reader = GraphExecGroup()

    def visit(node: Node, grads: Gradients) -> None:
        if doubts:  # code that we do not know may write into a gradient that we still hold
            grads = [None if grad is None else grad.to_dense().clone() for grad in grads]
            seen[node] = grads if node in trace.unconfirmed else ()
        if grads[0] is None:
            return
        saved = Saved(node, reader)
        for use in uses.get(node, ()):
            terms[use.edge].append(use.term(grads[0].to_dense(), saved, groups))
            if counts[use.edge] == 1:
                terms[use.edge][0].materialise()

    _send_back(losses, torch.ones_like(losses), [*{*uses, *doubts}], visit, keep_graph or bool(doubts))
    if doubts:
        _confirm(losses, groups, trace, {node: seen.get(node, ()) for node in doubts})
    for edge, own in terms.items():
        if counts[edge] > 1:
            joined = own[0].joined(own[1:])
            own[:] = own if joined is None else [joined]
            for term in own:
                term.materialise()
    return terms


@contextmanager
def statistics_held(batch_norms: Sequence[Node]) -> Iterator[None]:
    """Backward passes then treat these layers' means and variances as constants."""
    readers: dict[int, GraphExecGroup] = defaultdict(GraphExecGroup)

    def replace(node: Node, grad_inputs: Gradients, grad_outputs: Gradients) -> Gradients:
        if grad_inputs[0] is None or grad_outputs[0] is None:
            return grad_inputs
        saved = Saved(node, readers[torch._C._current_graph_task_id()])
        return with_statistics_held(grad_outputs[0], saved), *grad_inputs[1:]

    with ExitStack() as hooks:
        for node in batch_norms:
            hooks.enter_context(node.register_hook(partial(replace, node)))
        yield


def _send_back(
    losses: Tensor, weights: Tensor, nodes: Sequence[Node], visit: Callable[[Node, Gradients], None], keep_graph: bool
) -> None:
    """Goes as far as these nodes, and shows each one's gradients to `visit` after the user's hooks have acted."""
    if not nodes:
        return
    with without_saturation(losses):
        handles = [node.register_prehook(partial(visit, node)) for node in nodes]
        try:
            torch.autograd.backward(losses, weights, keep_graph, inputs=[GradientEdge(node, 0) for node in nodes])
        finally:
            for handle in handles:
                handle.remove()


def _confirm(losses: Tensor, groups: Groups, trace: Trace, first: dict[Node, Gradients]) -> None:
    """With each group's loss scaled by a factor of its own, each row's gradient must scale by its example's."""
    agree: dict[Node, list[Tensor]] = defaultdict(list)
    scaling = Scaling(losses, groups, trace.graph.dtypes())

    def compare(factors: Tensor, node: Node, grads: Gradients) -> None:
        for output, stride in trace.strides[node].items():
            before, after = first[node][output] if first[node] else None, grads[output]
            if before is not None and after is not None:
                agree[node].append(scaling.holds(before, after.to_dense(), factors, stride))
            elif before is not after:
                agree[node].append(losses.new_zeros((), dtype=torch.bool))

    for factors in scaling.rounds():
        _send_back(losses, factors, list(first), partial(compare, factors), keep_graph=True)
    if agree:
        verdicts = torch.stack([torch.stack(checks).all() for checks in agree.values()]).tolist()
        for node, is_confirmed in zip(agree, verdicts, strict=True):
            if not is_confirmed:
                trace.block(node, trace.unconfirmed[node])


class Scaling:
    """The test that examples stay apart. `dtypes` are those in which the backward pass computes."""

    def __init__(self, losses: Tensor, groups: Groups, dtypes: Collection[torch.dtype]) -> None:
        self.losses, self.groups, self.has_fp16 = losses, groups, torch.float16 in dtypes
        if losses.is_cpu and not self.has_fp16:  # a CPU repeats its sums exactly
            dtypes = [torch.promote_types(dtype, torch.float32) for dtype in dtypes]
        # A GPU adds in any order, and the least precise step then decides how far two passes differ.
        self.tolerance = max(1e-12, *(4 * rounding(dtype, losses.device) for dtype in dtypes))
        # Gradients this small have lost digits to underflow.
        self.negligible = torch.finfo(torch.float16).tiny if self.has_fp16 else 1e-30

    def rounds(self) -> Iterator[Tensor]:
        """Each example's group's factor, in as many rounds as it takes for every two groups to differ in one.

        Powers of two add no rounding. 0 exposes code that counts entries, and 1 would hide code that normalises.
        """
        exponents = [-1, 1] if self.has_fp16 else [exponent for exponent in range(-8, 9) if exponent]
        powers = [sign * 2.0**exponent for sign in (1, -1) for exponent in exponents]
        levels, digit = self.losses.new_tensor([0, *powers]), 1
        while digit < self.groups.count:
            yield levels[self.groups.ids // digit % len(levels)]
            digit *= len(levels)

    def holds(self, before: Tensor, after: Tensor, factors: Tensor, stride: int) -> Tensor:
        before, after = (grad.reshape(-1, len(factors), stride) for grad in (before, after))
        expected = before * factors.to(before.dtype)[:, None]
        # What is not finite says nothing: it is either masked further back, or makes the direction NaN on any path.
        errors, sizes = (values.abs().nan_to_num_(0, 0).amax((0, 2)) for values in (after - expected, expected))
        return (errors <= self.tolerance * sizes + self.negligible * factors.abs()).all()
