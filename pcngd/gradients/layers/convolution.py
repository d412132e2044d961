"""Convolutions in one and two dimensions, grouped and depthwise ones included."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.groups import Groups
from pcngd.gradients.layers.call import Call
from pcngd.gradients.products import Factors, Products
from pcngd.gradients.shares import Share

Size = int | Sequence[int]

# On a CPU, the library's own kernel beats products over patches only on large maps with few channels.
SMALL_MAP, MANY_CHANNELS = 64, 64
# Multiply-adds that repay the fixed cost of one call of that kernel.
WORTH_A_CALL = 3e7
# That kernel takes channels this many at a time, and wastes what a layer lacks.
VECTOR_WIDTH = 8


@dataclass(frozen=True)
class Axis:
    """A convolution's geometry along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    def live_taps(self, length: int, outputs: int) -> range:
        """The taps that can meet the map itself. The others see only padding, and have no gradient."""
        first = max(0, -(((outputs - 1) * self.stride - self.before) // self.dilation))
        last = min(self.taps - 1, (self.before + length - 1) // self.dilation)
        return range(first, last + 1) if first <= last else range(self.taps)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Call | None:
    if input.ndim != weight.ndim:
        return None
    axes = []
    for index, taps in enumerate(weight.shape[2:]):
        spacing = _along(dilation, index)
        if isinstance(padding, str):
            padded = spacing * (taps - 1) if padding == "same" else 0
        else:
            padded = 2 * _along(padding, index)
        axes.append(Axis(taps, _along(stride, index), spacing, padded // 2, padded - padded // 2))
    return ConvolutionCall(input, weight, bias, axes[0] if len(axes) == 2 else Axis(), axes[-1], groups)


def _along(size: Size, index: int) -> int:
    return size if isinstance(size, int) else size[index % len(size)]


@dataclass(eq=False)
class ConvolutionCall(Call):
    down: Axis
    across: Axis
    channel_groups: int

    def weight_share(self, delta: Tensor, groups: Groups, must_form: bool) -> Share:
        return Products(ConvolutionFactors(self, delta), groups, must_form)


class ConvolutionFactors(Factors):
    """Maps are held as (example, row, column, channel), and patches as (row, column, channel)."""

    def __init__(self, call: ConvolutionCall, delta: Tensor) -> None:
        self.call = call
        self.inputs, self.deltas = _channels_last(call.input.to(delta.dtype)), _channels_last(delta)
        height, width = self.deltas.shape[1:3]
        self.positions = height * width
        self.has_gram_form = call.channel_groups == 1
        self.fan_out, self.channels = call.weight.shape[:2]
        thin = self.positions > SMALL_MAP and min(self.fan_out, self.channels) < MANY_CHANNELS
        self.may_use_kernel = not self.has_gram_form or (thin and delta.is_cpu)
        self.rows, self.columns = range(call.down.taps), range(call.across.taps)
        if not self.may_use_kernel:
            self.rows = call.down.live_taps(self.inputs.shape[1], height)
            self.columns = call.across.live_taps(self.inputs.shape[2], width)
        self.fan_in = len(self.rows) * len(self.columns) * self.channels
        self.is_narrow = self.has_gram_form and self.may_use_kernel and self.channels < VECTOR_WIDTH

    def patches(self, inputs: Tensor) -> Tensor:
        return self._windows(F.pad(inputs, (0, 0, *self._padding()))).reshape(-1, self.fan_in)

    def to_weight(self, gradients: Tensor) -> Tensor:
        call, rows, columns = self.call, self.rows, self.columns
        kernels = gradients.unflatten(-1, (len(rows), len(columns), self.channels))
        dead = (columns.start, call.across.taps - columns.stop, rows.start, call.down.taps - rows.stop)
        kernels = (F.pad(kernels, (0, 0, *dead)) if any(dead) else kernels).movedim(-1, -3)
        return kernels if call.weight.ndim == 4 else kernels.squeeze(-2)

    def form(self, inputs: Tensor, deltas: Tensor, tiles: int) -> Tensor:
        if not self.may_use_kernel:
            return super().form(inputs, deltas, tiles)
        if self.is_narrow and not self._is_worth_a_call(len(inputs) // tiles):
            return self._form_from_planes(inputs, deltas, tiles)
        return self._form_by_kernel(inputs, deltas, tiles)

    def rows_at_once(self, tile_size: int) -> int:
        if self.may_use_kernel and self._is_worth_a_call(tile_size):
            return tile_size  # one tile at a time needs no copy
        # The kernel makes no patches, so it has room for more rows.
        room = len(self.rows) if self.may_use_kernel and not self.is_narrow else 1
        return room * super().rows_at_once(tile_size)

    def _is_worth_a_call(self, rows: int) -> bool:
        return self.inputs.is_cpu and rows * self.positions * self.fan_in * self.fan_out > WORTH_A_CALL

    def _padding(self) -> tuple[int, int, int, int]:
        return self.call.across.before, self.call.across.after, self.call.down.before, self.call.down.after

    def _windows(self, padded: Tensor) -> Tensor:
        """A view of shape (example, row, column, tap's row, tap's column, channel)."""
        down, across = self.call.down, self.call.across
        padded = padded[:, self.rows[0] * down.dilation :, self.columns[0] * across.dilation :]
        example, row, column, channel = padded.stride()
        shape = (len(padded), *self.deltas.shape[1:3], len(self.rows), len(self.columns), self.channels)
        moves = (row * down.stride, column * across.stride, row * down.dilation, column * across.dilation)
        return padded.as_strided(shape, (example, *moves, channel))

    def _form_from_planes(self, inputs: Tensor, deltas: Tensor, tiles: int) -> Tensor:
        """With a few channels, as in a first layer, it is faster to copy whole rows of one channel."""
        planes = F.pad(inputs.movedim(-1, 1).contiguous(), self._padding()).movedim(1, -1)
        patches = self._windows(planes).unflatten(0, (tiles, -1)).permute(0, 4, 5, 6, 1, 2, 3)
        products = patches.reshape(tiles, self.fan_in, -1) @ deltas.reshape(tiles, -1, self.fan_out)
        return products.mT.contiguous()

    def _form_by_kernel(self, inputs: Tensor, deltas: Tensor, tiles: int) -> Tensor:
        """Side by side along the channels, the tiles are the groups of one grouped convolution."""
        down, across = self.call.down, self.call.across
        if (down.before, across.before) != (down.after, across.after):
            inputs = F.pad(inputs, (0, 0, 0, across.after - across.before, 0, down.after - down.before))
        kernels = inputs.new_empty(tiles * self.fan_out, down.taps, across.taps, self.channels).movedim(-1, 1)
        _, gradients, _ = torch.ops.aten.convolution_backward(
            _side_by_side(deltas, tiles),
            _side_by_side(inputs, tiles),
            kernels,
            None,
            (down.stride, across.stride),
            (down.before, across.before),
            (down.dilation, across.dilation),
            False,
            (0, 0),
            tiles * self.call.channel_groups,
            (False, True, False),
        )
        return gradients.movedim(1, -1).reshape(tiles, self.fan_out, self.fan_in)


def _channels_last(maps: Tensor) -> Tensor:
    return (maps if maps.ndim == 4 else maps.unsqueeze(2)).movedim(1, -1)


def _side_by_side(maps: Tensor, tiles: int) -> Tensor:
    if tiles == 1:
        return maps.movedim(-1, 1)
    return maps.unflatten(0, (tiles, -1)).movedim(0, -2).flatten(-2).movedim(-1, 1)
