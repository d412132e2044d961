"""The autograd graph behind a batch's losses."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from pcngd.gradients.layers.elementwise import MAY_BROADCAST, WITHOUT_WEIGHTS
from pcngd.gradients.layers.embedding import gives_sparse_gradient
from pcngd.gradients.layers.shapes import RESHAPES
from pcngd.gradients.operation import Edge, Shapes, is_leaf, stem_of


class Graph:
    def __init__(self, losses: Tensor, parameters: Sequence[Tensor]) -> None:
        root: Any = losses.grad_fn or losses.view_as(losses).grad_fn
        self.root: Edge = (root, losses.output_nr)
        self.edges: dict[Node, Sequence[Any]] = {root: root.next_functions}  # to each node's inputs
        self.nodes = self._sorted_nodes(root)  # each before those that made its inputs
        self.shapes = Shapes()
        self.parameters: dict[Node, Tensor] = {}  # by their leaves
        self.other_leaves: set[Tensor] = set()  # plain tensors that require a gradient
        self._sort_leaves(parameters)

    def behind(self, starts: Iterable[Node]) -> set[Node]:
        """These nodes, and all on which they depend."""
        found = set(starts)
        waiting = list(found)
        while waiting:
            for maker, _ in self.edges[waiting.pop()]:
                if maker is not None and maker not in found:
                    found.add(maker)
                    waiting.append(maker)
        return found

    def keeps_order(self, node: Node) -> bool:
        """Whether each entry of each input lies where the output's does, so that no rule is needed."""
        stem = stem_of(type(node))
        edges = self.edges[node]
        if stem in RESHAPES or (stem in WITHOUT_WEIGHTS and len(edges) == 1):
            return True
        if stem not in MAY_BROADCAST:
            return False
        shape = self.shapes[node][0]
        for maker, output in edges:
            if maker is not None and self.shapes[maker][output] != shape:
                return False
        return 0 not in shape

    def sparse_parameters(self) -> set[Tensor]:
        """Those to which autograd would give a sparse gradient."""
        sparse = {self.edges[node][0][0] for node in self.nodes if gives_sparse_gradient(node)}
        if sparse:
            sparse -= {maker for node in self.nodes if not gives_sparse_gradient(node) for maker, _ in self.edges[node]}
        return {self.parameters[leaf] for leaf in sparse if leaf in self.parameters}

    def dtypes(self) -> set[torch.dtype]:
        return {output.dtype for node in self.nodes for output in node._input_metadata}

    def _sorted_nodes(self, root: Node) -> list[Node]:
        edges = self.edges
        readers: dict[Node, int] = {}
        waiting = [root]
        while waiting:
            for maker, _ in edges[waiting.pop()]:
                if maker in readers:
                    readers[maker] += 1
                elif maker is not None:
                    readers[maker] = 1
                    edges[maker] = maker.next_functions
                    waiting.append(maker)
        nodes = [root]
        for node in nodes:
            for maker, _ in edges[node]:
                if maker is not None:
                    readers[maker] -= 1
                    if not readers[maker]:
                        nodes.append(maker)
        return nodes

    def _sort_leaves(self, parameters: Sequence[Tensor]) -> None:
        trained = set(map(id, parameters))
        for node in self.nodes:
            if type(node).__name__ == "CheckpointFunctionBackward":
                raise ValueError("reentrant checkpointing hides its parameters from autograd; pass use_reentrant=False")
            if not is_leaf(node):
                continue
            tensor = node.variable  # type: ignore[attr-defined]
            if id(tensor) in trained:
                self.parameters[node] = tensor
            elif isinstance(tensor, nn.Parameter):
                raise ValueError(
                    "the loss depends on a parameter outside the model, which would get no gradient; "
                    "make it part of the model, or detach what it computes"
                )
            else:
                self.other_leaves.add(tensor)
