"""Keeps the gradient of a well-fitted example right, whoever wrote the loss.

The gradient of cross-entropy at the true class's logit is p − 1. In fp32 it rounds to 0 once that logit
leads by about 17, while the other entries stay accurate, and normalising magnifies what is left. So the
nodes of the autograd graph that make this subtraction get hooks, which compute the same gradient without it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import GraphExecGroup
from torch.utils.hooks import RemovableHandle

from pcngd.gradients.operation import Saved, signed, stem_of
from pcngd.gradients.precision import upcast

Gradients = Sequence[Tensor | None]
# From the gradients of a node's input and of its output, and its saved tensors, to a better one of its input.
Repair = Callable[[Tensor, Tensor, Saved], Tensor]

MEAN_REDUCTION = 1  # as autograd saves it


@contextmanager
def without_saturation(losses: Tensor) -> Iterator[None]:
    """Within this block, backward passes from `losses` are accurate at any margin.

    It repairs softmax, log_softmax, logsumexp and binary cross-entropy with logits, wherever they stand
    between the model's last layer and the losses. Other gradients change by rounding at most.

    Args:
        losses: The tensor from which the backward passes start.

    Example:
        >>> import torch
        >>> logits = torch.tensor([[30.0, 0.0]], requires_grad=True)
        >>> loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0]))
        >>> with without_saturation(loss):
        ...     loss.backward()
        >>> logits.grad
        tensor([[-9.3576e-14,  9.3576e-14]])
    """
    handles: list[RemovableHandle] = []
    for node in _nodes_after_last_layer(losses):
        stem = stem_of(type(node))
        if stem in REPAIRS:
            handles.append(node.register_hook(partial(_repaired, REPAIRS[stem], node)))
        elif stem == "Logsumexp":
            handles += _repair_logsumexp(node)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _nodes_after_last_layer(losses: Tensor) -> list[Node]:
    """Those further back, such as attention's softmax, scale a gradient that is already right."""
    nodes = [losses.grad_fn] if losses.grad_fn else []
    found = set(nodes)
    for node in nodes:
        stem = stem_of(type(node))
        if stem in ("Addmm", "Convolution"):
            continue
        makers = [maker for maker, _ in node.next_functions if maker is not None]
        if stem in ("Mm", "Bmm") and len(makers) == 2:  # a product with a constant may be part of the loss
            continue
        for maker in makers:
            if maker not in found:
                found.add(maker)
                nodes.append(maker)
    return nodes


def _repaired(repair: Repair, node: Node, grad_inputs: Gradients, grad_outputs: Gradients) -> Gradients | None:
    grad_input = grad_inputs[0]
    grad_output = grad_outputs[0]
    if grad_input is None or grad_output is None or grad_input.is_nested or not grad_input.numel():
        return None
    return repair(grad_input, grad_output, Saved(node, GraphExecGroup())), *grad_inputs[1:]


def _softmax(grad_logits: Tensor, grad_output: Tensor, saved: Saved) -> Tensor:
    """The gradient sums to zero over the classes, so the leading class's entry is minus the sum of the others."""
    dim = signed(saved["dim"])
    leader = saved["result"].max(dim, keepdim=True).indices
    others = grad_logits.scatter(dim, leader, 0)
    return others.scatter(dim, leader, others.sum(dim, keepdim=True).neg_())


def _binary_cross_entropy(grad_logits: Tensor, grad_output: Tensor, saved: Saved) -> Tensor:
    """σ(z) − t, as (1 − t)·σ(z) − t·σ(−z)."""
    logits = upcast(saved["self"])
    targets = upcast(saved["target"])
    towards_one = targets * logits.neg().sigmoid()
    if saved["pos_weight"] is not None:
        towards_one = towards_one * saved["pos_weight"]
    gradient = ((1 - targets) * logits.sigmoid() - towards_one) * grad_output
    if saved["weight"] is not None:
        gradient = gradient * saved["weight"]
    if saved["reduction"] == MEAN_REDUCTION:
        gradient = gradient / logits.numel()
    return gradient.to(grad_logits.dtype)


def _repair_logsumexp(node: Any) -> list[RemovableHandle]:
    """In logsumexp(z) − z_y, the subtraction happens where autograd adds up the two gradients of z."""
    maker, output = node.next_functions[0]
    if len(node._saved_dim) != 1:
        return []
    dim = signed(node._saved_dim[0])
    pending: list[tuple[Tensor, Tensor, Tensor]] = []

    def remember(grad_inputs: Gradients, grad_outputs: Gradients) -> None:
        if grad_inputs[0] is not None and grad_outputs[0] is not None and grad_inputs[0].numel():
            leader = Saved(node, GraphExecGroup())["self"].argmax(dim, keepdim=True)
            pending[:] = [(leader, grad_inputs[0], grad_outputs[0].reshape(leader.shape))]

    def replace(grads: Gradients) -> Gradients | None:
        total = grads[output]
        if not pending or total is None:
            return None
        leader, shares, whole = pending.pop()
        # The leader's share is the whole less the others' shares. The large numbers must cancel first.
        from_elsewhere = total.gather(dim, leader) - shares.gather(dim, leader)
        others = shares.scatter(dim, leader, 0).sum(dim, keepdim=True)
        total = total.scatter(dim, leader, (from_elsewhere + whole - others).to(total.dtype))
        return *grads[:output], total, *grads[output + 1 :]

    return [node.register_hook(remember), maker.register_prehook(replace)]


REPAIRS: dict[str | None, Repair] = {
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "BinaryCrossEntropyWithLogits": _binary_cross_entropy,
}
