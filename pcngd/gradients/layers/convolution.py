"""Convolutions in one to three dimensions: plain, grouped, depthwise and transposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.costs import costs_for
from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.normalisation import channel_bias
from pcngd.gradients.operation import Axis, Flow, Operation, Rule
from pcngd.gradients.precision import upcast
from pcngd.gradients.products import Factors, Product
from pcngd.gradients.terms import PerExample, Term

# Torch's own kernel beats products over patches only on large maps, and on a CPU only with few channels.
SMALL_MAP = 64
MANY_CHANNELS = 64
# Multiply-adds that repay the fixed cost of one call of that kernel. A depthwise one is ten times dearer.
WORTH_A_CALL = 3e7
# That kernel takes channels this many at a time, and wastes what a layer lacks.
VECTOR_WIDTH = 8
# A depthwise gradient goes position by position on a map this small. The kernel is quick up to this many taps.
TINY_MAP = 4
FEW_TAPS = 9


@dataclass(frozen=True)
class Geometry:
    weight_shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    channel_groups: int

    def __post_init__(self) -> None:
        for name in ("stride", "padding", "dilation"):  # one value stands for all dimensions
            values = getattr(self, name)
            object.__setattr__(self, name, tuple(values) * (len(self.kernel) // len(values)))

    @property
    def kernel(self) -> Sequence[int]:
        return self.weight_shape[2:]

    def live_taps(self, input_size: Sequence[int], output_size: Sequence[int]) -> list[range]:
        """The taps that can meet the map itself. The others see only padding, and have no gradient."""
        live = []
        for taps, stride, padding, dilation, length, outputs in zip(
            self.kernel, self.stride, self.padding, self.dilation, input_size, output_size, strict=True
        ):
            first = max(0, -(((outputs - 1) * stride - padding) // dilation))
            last = min(taps - 1, (padding + length - 1) // dilation)
            live.append(range(first, last + 1) if first <= last else range(taps))
        return live

    def margins(self, taps: list[range], input_size: Sequence[int], output_size: Sequence[int]) -> list[int]:
        """For `F.pad`: what makes a map exactly as large as the part that these taps read."""
        margins: list[int] = []
        for dim, live in enumerate(taps):
            first = live[0] * self.dilation[dim] - self.padding[dim]
            last = live[-1] * self.dilation[dim] - self.padding[dim] + (output_size[dim] - 1) * self.stride[dim]
            margins = [-first, last + 1 - input_size[dim], *margins]
        return margins

    def with_dead_taps(self, kernels: Tensor, taps: list[range]) -> Tensor:
        """From (…, live taps, channel) to the weight's shape."""
        dead: list[int] = []
        for live, count in zip(taps, self.kernel, strict=True):
            dead = [live.start, count - live.stop, *dead]
        return (F.pad(kernels, (0, 0, *dead)) if any(dead) else kernels).movedim(-1, -1 - len(taps))


def convolution(op: Operation, index: int) -> Flow:
    if op.axis.dim != 0 or op.is_complex():
        return None
    if index != 1:
        return op.along(0, 0) if index == 0 else channel_bias(op, index)
    geometry = Geometry(op.input_shape(1), *map(op.argument, ("stride", "padding", "dilation", "groups")))
    axis = op.axis
    is_transposed = op.argument("transposed")

    def term(grad: Tensor, saved: Any, groups: Groups) -> Term:
        if not is_transposed:
            return weight_term(saved["input"], grad, geometry, axis, groups)
        # A transposed convolution is a plain one, read from its output to its input.
        return weight_term(grad, _padded_to_fit(saved["input"], grad, geometry), geometry, axis, groups)

    return op.shared(1, term)


def _padded_to_fit(outputs: Tensor, inputs: Tensor, geometry: Geometry) -> Tensor:
    """An `output_padding` of a whole stride gives the plain convolution more outputs, which count as zeros."""
    margins: list[int] = []
    for dim, taps in enumerate(geometry.kernel):
        room = inputs.shape[2 + dim] + 2 * geometry.padding[dim] - geometry.dilation[dim] * (taps - 1) - 1
        margins = [0, room // geometry.stride[dim] + 1 - outputs.shape[2 + dim], *margins]
    return F.pad(outputs, margins) if any(margins) else outputs


def weight_term(inputs: Tensor, grad_outputs: Tensor, geometry: Geometry, axis: Axis, groups: Groups) -> Term:
    examples = len(groups.ids)
    shape = geometry.weight_shape
    costs = costs_for(grad_outputs)
    if shape[1] == 1 and 1 < geometry.channel_groups == shape[0]:
        work = grad_outputs.numel() * prod(geometry.kernel) / groups.count
        if prod(geometry.kernel) > FEW_TAPS or 10 * work < WORTH_A_CALL or costs.is_gpu:
            grad_outputs = costs.operand(grad_outputs)
            by_image = depthwise_by_image(inputs.to(grad_outputs.dtype), grad_outputs, geometry)
            rows = axis.by_example(upcast(by_image), examples)
            return PerExample((rows.sum(1) if rows.shape[1] > 1 else rows).flatten(1), shape, groups)
    inputs, grad_outputs = (axis.by_example(maps.movedim(1, -1), examples) for maps in (inputs, grad_outputs))
    return Product(ConvolutionFactors(inputs, grad_outputs, geometry), groups)


def depthwise_by_image(inputs: Tensor, grad_outputs: Tensor, geometry: Geometry) -> Tensor:
    """Each image's gradient is its map, convolved with its own `grad_output` as the kernel."""
    images, channels, *input_size = inputs.shape
    output_size = grad_outputs.shape[2:]
    taps = geometry.live_taps(input_size, output_size)
    margins = geometry.margins(taps, input_size, output_size)
    counts = list(map(len, taps))
    if prod(output_size) <= TINY_MAP and not costs_for(inputs).is_gpu:
        windows = _windows(F.pad(inputs.movedim(1, -1), (0, 0, *margins)), output_size, counts, geometry)
        kernels = inputs.new_zeros(images, *counts, channels)
        grads = grad_outputs.movedim(1, -1)
        for position in product(*map(range, output_size)):
            at: Any = (slice(None), *position)
            kernels.addcmul_(windows[at], grads[at].view(images, *[1] * len(taps), channels))
        return geometry.with_dead_taps(kernels, taps)
    padding = margins[-2::-2]
    if margins[::2] != margins[1::2] or min(padding) < 0:
        inputs = F.pad(inputs, margins)
        padding = [0] * len(taps)
    planes = inputs.flatten(0, 1)[None]
    filters = grad_outputs.flatten(0, 1)[:, None]
    kernels = torch.convolution(
        planes, filters, None, geometry.dilation, padding, geometry.stride, False, [0] * len(taps), images * channels
    )
    return geometry.with_dead_taps(kernels.reshape(images, channels, *counts).movedim(1, -1), taps)


class ConvolutionFactors(Factors):
    """Maps are held as (example, image, position…, channel), and patches as (tap…, channel)."""

    def __init__(self, inputs: Tensor, grad_outputs: Tensor, geometry: Geometry) -> None:
        self.inputs = inputs
        self.grad_outputs = grad_outputs
        self.geometry = geometry
        input_size = inputs.shape[2:-1]
        self.output_size = grad_outputs.shape[2:-1]
        self.positions = prod(grad_outputs.shape[1:-1])
        self.has_ghost_norm = geometry.channel_groups == 1
        self.fan_out, self.channels = geometry.weight_shape[:2]
        is_thin = min(self.fan_out, self.channels) < MANY_CHANNELS
        # The kernel's result has the maps' precision, and a weighted sum could overflow fp16.
        suits_kernel = is_thin if not self.costs.is_gpu else grad_outputs.dtype != torch.float16
        has_many_patches = prod(self.output_size) > SMALL_MAP and prod(geometry.kernel) > 1
        self.may_use_kernel = not self.has_ghost_norm or (has_many_patches and suits_kernel)
        # These make patches after all where a call of the kernel does not pay.
        has_few_channels = self.channels < VECTOR_WIDTH
        self.may_use_patches = self.has_ghost_norm and (has_few_channels or self.costs.is_gpu)
        self.taps = list(map(range, geometry.kernel))
        if not self.may_use_kernel:
            self.taps = geometry.live_taps(input_size, self.output_size)
        self.counts = list(map(len, self.taps))
        self.margins = geometry.margins(self.taps, input_size, self.output_size)
        self.fan_in = prod(self.counts) * self.channels

    def patches(self, inputs: Tensor) -> Tensor:
        images = inputs.flatten(0, 1)
        if max(self.margins) > 0 or min(self.margins[::2]) < 0:
            images = F.pad(images, (0, 0, *self.margins))
        return _windows(images, self.output_size, self.counts, self.geometry)

    def to_weight(self, gradients: Tensor) -> Tensor:
        return self.geometry.with_dead_taps(gradients.unflatten(-1, (*self.counts, self.channels)), self.taps)

    def form(self, inputs: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        if not self.may_use_kernel:
            return super().form(inputs, grad_outputs, count)
        if not self.may_use_patches or self._is_worth_a_call(len(inputs) // count):
            return self._form_by_kernel(inputs.flatten(0, 1), grad_outputs.flatten(0, 1), count)
        if self.costs.is_gpu:
            return super().form(inputs, grad_outputs, count)
        return self._form_from_planes(inputs.flatten(0, 1), grad_outputs, count)

    def rows_at_once(self, group_size: int) -> int:
        if self.may_use_kernel and self._is_worth_a_call(group_size):
            return group_size  # one group at a time needs no copy
        # The kernel makes no patches, so it has room for more rows.
        room = self.counts[0] if self.may_use_kernel and not self.may_use_patches else 1
        return room * super().rows_at_once(group_size)

    def _is_worth_a_call(self, rows: int) -> bool:
        patch_numbers = rows * self.positions * self.fan_in
        if self.costs.is_gpu:  # the kernel spares writing the patches and reading them back
            return self.has_ghost_norm and patch_numbers * self.costs.stored > 5 * self.costs.call
        work = patch_numbers * self.fan_out
        return (work if self.has_ghost_norm else 10 * work) > WORTH_A_CALL

    def _form_from_planes(self, images: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        """With a few channels, as in a first layer, it is faster to copy whole rows of one channel."""
        planes = F.pad(images.movedim(-1, 1).contiguous(), self.margins).movedim(1, -1)
        windows = _windows(planes, self.output_size, self.counts, self.geometry).unflatten(0, (count, -1))
        first_tap = 2 + len(self.taps)
        patches = windows.permute(0, *range(first_tap, windows.ndim), *range(1, first_tap))
        products = patches.reshape(count, self.fan_in, -1) @ grad_outputs.reshape(count, -1, self.fan_out)
        return products.mT.contiguous()

    def _form_by_kernel(self, images: Tensor, grad_outputs: Tensor, count: int) -> Tensor:
        """Side by side along the channels, the runs of rows are the groups of one grouped convolution."""
        geometry = self.geometry
        _, gradients, _ = torch.ops.aten.convolution_backward(
            _side_by_side(grad_outputs, count),
            _side_by_side(images, count),
            images.new_empty(count * self.fan_out, *geometry.kernel, self.channels).movedim(-1, 1),
            None,
            geometry.stride,
            geometry.padding,
            geometry.dilation,
            False,
            [0] * len(self.taps),
            count * geometry.channel_groups,
            (False, True, False),
        )
        formed: Tensor = gradients.movedim(1, -1).reshape(count, self.fan_out, self.fan_in)
        return formed


def _windows(padded: Tensor, output_size: Sequence[int], taps: Sequence[int], geometry: Geometry) -> Tensor:
    """A view of (image, position…, channel) maps with shape (image, position…, tap…, channel)."""
    image, *steps, channel = padded.stride()
    between_positions = (step * stride for step, stride in zip(steps, geometry.stride, strict=True))
    between_taps = (step * dilation for step, dilation in zip(steps, geometry.dilation, strict=True))
    shape = (len(padded), *output_size, *taps, padded.shape[-1])
    return padded.as_strided(shape, (image, *between_positions, *between_taps, channel))


def _side_by_side(maps: Tensor, count: int) -> Tensor:
    if count == 1:
        return maps.movedim(-1, 1)
    return maps.unflatten(0, (count, -1)).movedim(0, -2).flatten(-2).movedim(-1, 1)


RULES: dict[str, Rule] = {"Convolution": convolution}
