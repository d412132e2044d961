"""Watches a forward pass for what the autograd graph does not show. It puts nothing on the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pcngd.gradients.recurrent import CELLS, unrolled

GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[attr-defined,union-attr]
# In channels-last, these end with an `as_strided` that moves nothing.
POOLS = (F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
WATCHED = {Tensor.register_hook, GRAD_FN, *POOLS, *CELLS}


class Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.hooked: set[Node] = set()  # the makers of tensors that were given a hook
        self.reshapes: set[Node] = set()
        self.saw_nodes = False  # the model had a node in hand, and could have hooked any
        self.first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in WATCHED:
            return func(*args, **(kwargs or {}))
        if func in CELLS and not kwargs and isinstance(args[3], bool) and not _is_checkpointed():
            return unrolled(CELLS[func], *args)
        output = func(*args, **(kwargs or {}))
        if func is Tensor.register_hook and args[0].grad_fn is not None:
            self.hooked.add(args[0].grad_fn)
        elif func in POOLS and type(output.grad_fn).__name__ == "AsStridedBackward1":
            self.reshapes.add(output.grad_fn)
        elif func == GRAD_FN:
            self.saw_nodes = True
        return output

    def has_own_hooks(self, node: Node) -> bool:
        """Whether the node may do anything else than what its name says."""
        if node._sequence_nr() < self.first_node:  # type: ignore[attr-defined]  # made before the watch began
            return True
        return self.saw_nodes and any(map(_has_company, (node.register_hook, node.register_prehook)))


def _has_company(register: Callable[[Any], Any]) -> bool:
    """A hook's handle shows the others of its kind."""
    with register(lambda *gradients: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def _is_checkpointed() -> bool:
    """The backward pass would then run the layer again, unwatched, and expect the same operations."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]
