"""A split held on the training device, from which batches are cut without the host's help."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.prepare import blocks
from pcngd.data.source import Examples
from pcngd.errors import notice
from pcngd.runs.machine import Machine

# A split that would take more of the device's memory than this stays where it is.
LARGEST_SHARE = 1 / 3


class Decoder:
    """Turns stored inputs into a network's. Pixels stay bytes until a batch needs them."""

    def __init__(
        self,
        shape: tuple[int, ...],
        preprocessing: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype,
        channels_last: bool,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.channels_last = channels_last and len(shape) == 3
        self.standardises = "mean" in preprocessing
        if self.standardises:
            # At an input's full shape: broadcasting over a last dimension of 3 is slow.
            self.mean, self.std = (
                self.store(np.broadcast_to(np.reshape(preprocessing[key], (-1, *[1] * (len(shape) - 1))), (1, *shape)))
                for key in ("mean", "std")
            )

    def store(self, inputs: np.ndarray) -> Tensor:
        arranged = np.moveaxis(inputs, 1, -1) if self.channels_last else inputs
        kept = np.uint8 if inputs.dtype == np.uint8 else np.float64 if self.dtype == torch.float64 else np.float32
        return torch.from_numpy(np.array(arranged, dtype=kept, order="C")).to(self.device)

    def __call__(self, stored: Tensor) -> Tensor:
        inputs = stored.to(self.dtype, copy=True)
        if self.standardises:
            inputs.sub_(self.mean).div_(self.std)
        return inputs.movedim(-1, 1) if self.channels_last else inputs


class Split:
    """One that is too large for the device is read from its source for each batch, and gives the same numbers."""

    def __init__(self, examples: Examples, classes: int, decoder: Decoder) -> None:
        if examples.are_features:
            decoder = Decoder(examples.inputs.shape[1:], {}, decoder.device, decoder.dtype, channels_last=False)
        self.examples, self.decoder = examples, decoder
        self.counts: list[int] = np.bincount(examples.labels, minlength=classes).tolist()
        self.targets = torch.from_numpy(examples.labels).to(decoder.device)
        self.stored = _stored(examples, decoder)

    def __len__(self) -> int:
        return len(self.targets)

    def first_inputs(self, count: int) -> Tensor:
        return self.take(range(count))[0]

    def take(self, rows: Tensor | range) -> tuple[Tensor, Tensor]:
        """The inputs and the targets."""
        if self.stored is None:
            places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows.cpu().numpy()
            stored = self.decoder.store(self.examples.inputs[self.examples.rows[places]])
            return self.decoder(stored), self.targets[torch.from_numpy(places)]
        if isinstance(rows, range):
            return self.decoder(self.stored[rows.start : rows.stop]), self.targets[rows.start : rows.stop]
        return self.decoder(self.stored.index_select(0, rows)), self.targets.index_select(0, rows)


def _stored(examples: Examples, decoder: Decoder) -> Tensor | None:
    empty = decoder.store(examples.inputs[examples.rows[:0]])
    shape = (len(examples.rows), *empty.shape[1:])
    size = prod(shape) * empty.element_size()
    if size > LARGEST_SHARE * Machine(decoder.device).memory():
        notice(f"a split of {size / 2**30:.1f} GiB is too large for the device's memory, and is read batch by batch.")
        return None
    stored, start = empty.new_empty(shape), 0
    for block in blocks(examples):
        stored[start : start + len(block)] = decoder.store(block)
        start += len(block)
    return stored
