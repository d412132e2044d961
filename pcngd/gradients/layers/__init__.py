"""The layers that have a fast rule, by the torch function that computes them.

An entry takes that function's arguments and describes the call, or returns None for a use that
its rule does not cover.
"""

from collections.abc import Callable
from typing import Any

from torch.nn import functional as F

from pcngd.gradients.layers import convolution, embedding, linear, normalisation
from pcngd.gradients.layers.call import Call

LAYERS: dict[Callable[..., Any], Callable[..., Call | None]] = {
    F.linear: linear.linear,
    F.conv1d: convolution.convolution,
    F.conv2d: convolution.convolution,
    F.embedding: embedding.embedding,
    F.group_norm: normalisation.group_norm,
    F.layer_norm: normalisation.layer_norm,
    F.batch_norm: normalisation.batch_norm,
}
