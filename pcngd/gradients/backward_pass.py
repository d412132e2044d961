"""The one backward pass. It computes no weight's gradient, and hands each operation's `grad_output` to its rule."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.checkpoint import GraphExecGroup

from pcngd.gradients.confirmation import Gradients, Scaling
from pcngd.gradients.gradient import weighted_loss
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.normalisation import with_statistics_held
from pcngd.gradients.operation import Edge, Saved, SharedUse, is_custom, name_of
from pcngd.gradients.saturation import without_saturation
from pcngd.gradients.terms import Term
from pcngd.gradients.trace import Trace


class BackwardPass:
    """Call `collect_terms` once. Further passes follow only where the trace had to guess."""

    def __init__(self, losses: Tensor, groups: Groups, trace: Trace) -> None:
        self.losses = losses
        self.groups = groups
        self.trace = trace
        useful = trace.useful_nodes()
        self.uses: dict[Node, list[SharedUse]] = defaultdict(list)
        for node, uses in trace.uses.items():
            for use in uses:
                if use.edge[0] in useful:
                    self.uses[node].append(use)
        self.use_counts = Counter(use.edge for uses in self.uses.values() for use in uses)
        self.doubts: set[Node] = set()  # nodes whose strides are guesses
        self.custom: list[Node] = []  # users' own functions
        if not losses.is_meta:  # the meta device has no values that could be wrong
            self.doubts = useful.intersection(trace.unconfirmed)
            self.custom = list(filter(is_custom, useful.union(trace.blocked)))
        self.terms: dict[Edge, list[Term]] = defaultdict(list)
        self.first_gradients: dict[Node, Gradients] = {}  # of the doubts' outputs
        self.reader = GraphExecGroup()

    def collect_terms(self) -> dict[Edge, list[Term]]:
        """The group gradients of every shared tensor. A guess that turns out wrong blocks what lies behind it."""
        trace = self.trace
        keep_graph = bool(self.doubts or self.custom or trace.held or trace.slow_parameters())
        first_results: dict[Node, Gradients] = {}
        with self._same_draws_afterwards() if self.custom else nullcontext():
            with _recording(self.custom, first_results):
                nodes = {*self.uses, *self.doubts, *self.custom}
                self._send_back(torch.ones_like(self.losses), nodes, self._visit, keep_graph)
            if self.doubts:
                self._confirm_guesses()
        if self.custom and (trace.blocked or trace.held or not trace.shared.keys().isdisjoint(self.custom)):
            self._require_repeatable(first_results)
        for edge, terms in self.terms.items():
            if self.use_counts[edge] > 1:
                joined = terms[0].joined(terms[1:])
                if joined is not None:
                    terms[:] = [joined]
                for term in terms:
                    term.materialise()
        return self.terms

    def _visit(self, node: Node, grads: Gradients) -> None:
        if self.doubts:  # code that we do not know may write into a gradient that we still hold
            grads = _copies(grads)
            if node in self.doubts:
                self.first_gradients[node] = grads
        if grads[0] is None or node not in self.uses:
            return
        grad_output = grads[0].to_dense()
        saved = Saved(node, self.reader)
        for use in self.uses[node]:
            term = use.term(grad_output, saved, self.groups)
            self.terms[use.edge].append(term)
            if self.use_counts[use.edge] == 1:
                term.materialise()

    def _send_back(
        self, weights: Tensor, nodes: Collection[Node], visit: Callable[[Node, Gradients], None], keep_graph: bool
    ) -> None:
        """Goes as far as these nodes, and shows each one's gradients to `visit` after the user's hooks have acted."""
        if not nodes:
            return
        ends = [GradientEdge(node, 0) for node in (*nodes, *self._bases_of_changed_views())]
        with without_saturation(self.losses):
            handles = [node.register_prehook(partial(visit, node)) for node in nodes]
            try:
                torch.autograd.backward(weighted_loss(self.losses, weights), None, keep_graph, inputs=ends)
            finally:
                for handle in handles:
                    handle.remove()

    def _bases_of_changed_views(self) -> list[Node]:
        """Autograd fails on a pass that ends at a view which was then changed in place, short of the view's base."""
        if not self.doubts and not self.custom:
            return []
        edges = self.trace.graph.edges
        bases = (edges[node][0][0] for node in edges if type(node).__name__ == "CopySlices")
        return [base for base in bases if base is not None]

    def _confirm_guesses(self) -> None:
        """With each group's loss scaled by a factor of its own, each row's gradient must scale by its example's."""
        checks: dict[Node, list[Tensor]] = defaultdict(list)
        scaling = Scaling(self.losses, self.groups, self.trace.graph.dtypes())

        def compare(factors: Tensor, node: Node, grads: Gradients) -> None:
            for output, stride in self.trace.strides[node].items():
                first = self.first_gradients[node][output] if node in self.first_gradients else None
                checks[node].append(scaling.holds(first, grads[output], factors, stride))

        for factors in scaling.rounds():
            self._send_back(factors, self.doubts, partial(compare, factors), keep_graph=True)
        if not checks:
            return
        verdicts = torch.stack([torch.stack(of_node).all() for of_node in checks.values()]).tolist()
        for node, is_confirmed in zip(checks, verdicts, strict=True):
            if not is_confirmed:
                self.trace.block(node, self.trace.unconfirmed[node])

    def _require_repeatable(self, first_results: dict[Node, Gradients]) -> None:
        """The slow way runs a function's `backward` once for each group, so the first run must leave it as it was."""
        results: dict[Node, Gradients] = {}
        with _recording(self.custom, results):
            self._send_back(torch.ones_like(self.losses), self.custom, lambda node, grads: None, keep_graph=True)
        scaling = Scaling(self.losses, self.groups, self.trace.graph.dtypes())
        for node, first in first_results.items():
            if not all(map(scaling.is_unchanged, first, results.get(node, ()))):
                raise ValueError(
                    f"{name_of(node)} gives another gradient when it runs a second time, and the groups' gradients "
                    "take several backward passes through it; make its backward leave the tensors in ctx unchanged "
                    "(compute out of place, or clone them first)"
                )

    def _same_draws_afterwards(self) -> AbstractContextManager[None]:
        """A function that rounds or drops its gradient at random then repeats itself too."""
        return torch.random.fork_rng([self.losses.device] if self.losses.is_cuda else [])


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


@contextmanager
def _recording(nodes: Sequence[Node], results: dict[Node, Gradients]) -> Iterator[None]:
    """Puts into `results` the gradients that these nodes give their inputs."""

    def record(node: Node, grad_inputs: Gradients, grad_outputs: Gradients) -> None:
        results[node] = _copies(grad_inputs)

    with ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(partial(record, node)))
        yield


def _copies(grads: Gradients) -> Gradients:
    return [None if grad is None else grad.to_dense().clone() for grad in grads]
