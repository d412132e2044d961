"""Watches a forward pass for what the autograd graph does not show. It puts nothing on the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from pcngd.gradients.recurrent import CELLS, STEPS, one_step, unrolled
from pcngd.gradients.sigmoids import FUNCTIONS, LossesFromLogits, is_checkpointed

GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[attr-defined,union-attr]
# In channels-last, these end with an `as_strided` that moves nothing.
POOLS = (F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
# These act on single entries, and may do so in place. On a view, the graph then shows a nameless `CopySlices`.
IN_PLACE = {
    *(F.dropout, F.elu, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.mish, F.relu, F.relu6, F.selu, F.silu),
    *(torch.relu_, Tensor.relu_, Tensor.sigmoid_, Tensor.tanh_, Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_),
}
MAKE_LEAVES = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
WATCHED = {Tensor.register_hook, GRAD_FN, torch.arange, *MAKE_LEAVES, *POOLS, *CELLS, *STEPS, *IN_PLACE, *FUNCTIONS}


class Watch(LossesFromLogits):
    def __init__(self) -> None:
        super().__init__()
        self.hooked: set[Node] = set()  # the makers of tensors that were given a hook
        self.in_order: set[Node] = set()  # nodes that leave each entry in its place, though their names do not say so
        self.new_leaves: set[Tensor] = set()  # tensors that began to require a gradient during the watch
        self.counters: dict[Tensor, int] = {}  # made by `torch.arange(n)`, with their versions
        self.saw_nodes = False  # the model had a node in hand, and could have hooked any
        torch.clear_autocast_cache()  # its casts of the weights would be nodes from before the watch
        self.first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in WATCHED and args:
            return self._watched(func, args, kwargs)
        output = func(*args, **kwargs)
        if kwargs.get("requires_grad"):
            self.new_leaves.add(output)
        return output

    def counts_up(self, indices: Tensor) -> bool:
        """Whether the tensor is known to hold 0, 1, 2 and so on, without a look at its values."""
        return indices in self.counters and self.counters[indices] == indices._version

    def may_bypass(self, node: Node) -> bool:
        return node not in self.hooked and not self.saw_nodes

    def has_own_hooks(self, node: Node) -> bool:
        """Whether the node may do anything else than what its name says."""
        if node._sequence_nr() < self.first_node:  # type: ignore[attr-defined]  # made before the watch began
            return True
        return self.saw_nodes and any(map(_has_company, (node.register_hook, node.register_prehook)))

    def _watched(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in IN_PLACE:
            return self._entry_by_entry(func, args, kwargs)
        if func in CELLS and not kwargs and isinstance(args[3], bool) and _may_unroll(args):
            return unrolled(CELLS[func], *args)
        if func in STEPS and not kwargs and _may_unroll(args):
            return one_step(*args)
        if func in FUNCTIONS:
            return super().__torch_function__(func, (), args, kwargs)
        output = func(*args, **kwargs)
        if func is Tensor.register_hook and args[0].grad_fn is not None:
            self.hooked.add(args[0].grad_fn)
        elif func in POOLS and type(output.grad_fn).__name__ == "AsStridedBackward1":
            self.in_order.add(output.grad_fn)
        elif func is torch.arange and len(args) == 1 and kwargs.keys() <= {"device", "dtype"}:
            self.counters[output] = 0
        elif func is torch.arange and kwargs.get("requires_grad"):
            self.new_leaves.add(output)
        elif func in MAKE_LEAVES:
            self.new_leaves.add(args[0])
        elif func == GRAD_FN:
            self.saw_nodes = True
        return output

    def _entry_by_entry(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A linear layer's output over a sequence is a view of a whole tensor, so `x += table` comes here."""
        target = args[0]
        base = target._base
        if base is None or "other" in kwargs or not _is_all_of(target, base) or is_checkpointed():
            return func(*args, **kwargs)
        before = base.grad_fn
        # Broadcasting gets a node of its own, for which there is a rule.
        output = func(target, *(_expanded(value, target) for value in args[1:]), **kwargs)
        if base.grad_fn is not before and type(target.grad_fn).__name__ == "AsStridedBackward0":
            self.in_order.update((base.grad_fn, target.grad_fn))
        return output


def _is_all_of(view: Tensor, base: Tensor) -> bool:
    is_plain = view.layout == torch.strided and not view.is_nested and view.dtype == base.dtype
    is_whole = is_plain and (view.storage_offset(), view.numel()) == (base.storage_offset(), base.numel())
    return is_whole and view.is_contiguous() and base.is_contiguous()


def _expanded(value: Any, like: Tensor) -> Any:
    return value.to(like.device).expand_as(like) if isinstance(value, Tensor) and value.requires_grad else value


def _has_company(register: Callable[[Any], Any]) -> bool:
    """A hook's handle shows the others of its kind."""
    with register(lambda *gradients: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def _may_unroll(args: tuple[Any, ...]) -> bool:
    needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in tree_leaves(args))
    return needs_gradient and torch.is_grad_enabled() and not is_checkpointed()
