"""A loss of a sigmoid's output is computed from the sigmoid's input instead.

A sigmoid rounds to 1 from a logit of 17 in fp32, and of 6 in bf16. Autograd saves only that output, so no hook can
recover the gradient, as those of saturation.py do for a softmax. This has to act in the forward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, torch.special.expit)
LOGARITHMS = (torch.log, Tensor.log)
FUNCTIONS = {*SIGMOIDS, *LOGARITHMS, F.binary_cross_entropy}
# These may lie between a sigmoid and its loss, provided that they drop no entry.
KEEP_ORDER = ("Alias", "Select", "Slice", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View")


class LossesFromLogits(TorchFunctionMode):
    """Run the model and the loss within it. It serves `nn.BCELoss` and `log` after a sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._logits: dict[Node, tuple[Tensor, int]] = {}  # each sigmoid's input, with its version

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in FUNCTIONS or not args or "out" in kwargs or is_checkpointed():
            return func(*args, **kwargs)
        if func in SIGMOIDS:
            output = func(*args, **kwargs)
            if output.grad_fn is not None and output.ndim <= 2:  # holding a feature map's input would cost memory
                self._logits[output.grad_fn] = (args[0], args[0]._version)
            return output
        logits = self._logits_behind(args[0])
        if logits is None:
            return func(*args, **kwargs)
        if func in LOGARITHMS:
            return F.logsigmoid(logits)
        return F.binary_cross_entropy_with_logits(logits, *args[1:], **kwargs)

    def __exit__(self, *error: Any) -> None:
        self._logits.clear()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def may_bypass(self, node: Node) -> bool:
        """Whether nothing has to see the gradient that would pass through this node."""
        return True

    def _logits_behind(self, probabilities: Tensor) -> Tensor | None:
        node: Any = probabilities.grad_fn
        while type(node).__name__.rpartition("Backward")[0] in KEEP_ORDER and self.may_bypass(node):
            node = node.next_functions[0][0]
        if node not in self._logits or not self.may_bypass(node):
            return None
        logits, version = self._logits[node]
        if logits._version != version or logits.numel() != probabilities.numel():
            return None
        return logits.to(probabilities).reshape(probabilities.shape)


def is_checkpointed() -> bool:
    """The backward pass would then run the layer again, unwatched, and expect the same operations."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]
