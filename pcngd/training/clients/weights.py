"""A network's numbers as the flat vectors that travel."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Flat:
    """Some tensors, read and written as one vector. `like` gives its type and device where there is no tensor."""

    def __init__(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        self.tensors = tensors
        self.sizes = [tensor.numel() for tensor in tensors]
        self.empty = like.new_zeros(0)

    @torch.no_grad()
    def read(self) -> Tensor:
        return torch.cat([self.empty, *(tensor.reshape(-1) for tensor in self.tensors)])

    @torch.no_grad()
    def write(self, vector: Tensor) -> None:
        for tensor, part in zip(self.tensors, self.parts(vector), strict=True):
            tensor.copy_(part)

    def stacked(self, vector: Tensor, copies: int) -> list[Tensor]:
        """For each tensor, so many copies of its part. Each lies in memory as the tensor does, one after the other."""
        stacks = []
        for tensor, part in zip(self.tensors, self.parts(vector), strict=True):
            stack = tensor.new_empty_strided((copies, *tensor.shape), (tensor.numel(), *tensor.stride()))
            stacks.append(stack.copy_(part))
        return stacks

    def parts(self, vector: Tensor) -> list[Tensor]:
        """Views of its last dimension, in the tensors' shapes."""
        pieces = vector.split_with_sizes(self.sizes, -1)
        leading = vector.shape[:-1]
        return [piece.view(*leading, *tensor.shape) for tensor, piece in zip(self.tensors, pieces, strict=True)]


def changing_buffers(model: nn.Module, floating: bool) -> list[Tensor]:
    """Such as BatchNorm's statistics (floating) and its counter (not). A layer in evaluation mode keeps its own."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = (buffer for module in model.modules() if module.training for buffer in module.buffers(recurse=False))
    return [buffer for buffer in buffers if id(buffer) in saved and buffer.is_floating_point() == floating]
