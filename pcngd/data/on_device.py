"""A split held on the training device, from which batches are cut without the host's help."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.source import Examples, blocks
from pcngd.errors import notice
from pcngd.gradients.microbatches import even_chunks, share_of
from pcngd.machine import Machine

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
        self.device = device
        self.dtype = dtype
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

    def __init__(self, examples: Examples, classes: int, decoder: Decoder, held: np.ndarray | None = None) -> None:
        """With `held`, this process keeps the inputs of those rows alone, and taking another row is an error."""
        if examples.are_features:
            decoder = Decoder(examples.inputs.shape[1:], {}, decoder.device, decoder.dtype, channels_last=False)
        self.examples = examples
        self.decoder = decoder
        self.counts: list[int] = np.bincount(examples.labels, minlength=classes).tolist()
        self.targets = torch.from_numpy(examples.labels).to(decoder.device)
        self.held = held
        self._places = None
        self.stored = _stored(examples if held is None else examples.pick(held), decoder)
        if held is not None:
            places = np.full(len(self), len(held))
            places[held] = np.arange(len(held))
            self._places = torch.from_numpy(places).to(decoder.device)

    def __len__(self) -> int:
        return len(self.targets)

    def first_inputs(self, count: int) -> Tensor:
        if self.held is None:
            return self.take(range(count))[0]
        return self.take(torch.from_numpy(np.resize(self.held, count)).to(self.targets.device))[0]

    def pieces(self, machine: Machine, most: int) -> Sequence[Tensor | range]:
        """This process's part of the rows."""
        if self.held is None:
            return even_chunks(share_of(len(self), machine.rank, machine.processes), most)
        return torch.from_numpy(self.held).to(self.targets.device).split(most) if len(self.held) else []

    def classes_among(self, rows: np.ndarray) -> list[int]:
        classes: list[int] = np.unique(self.examples.labels[rows]).tolist()
        return classes

    def release_source(self) -> None:
        """Lets go of the reader's copy of the inputs, where it is no longer needed."""
        if self.stored is not None:
            self.examples = replace(self.examples, inputs=np.empty(0))

    def take(self, rows: Tensor | range) -> tuple[Tensor, Tensor]:
        """The inputs and the targets."""
        if self.stored is None:
            places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows.cpu().numpy()
            stored = self.decoder.store(self.examples.inputs[self.examples.rows[places]])
            return self.decoder(stored), self.targets[torch.from_numpy(places)]
        if isinstance(rows, range):
            assert self._places is None
            return self.decoder(self.stored[rows.start : rows.stop]), self.targets[rows.start : rows.stop]
        stored = self.stored.index_select(0, rows if self._places is None else self._places[rows])
        return self.decoder(stored), self.targets.index_select(0, rows)


def _stored(examples: Examples, decoder: Decoder) -> Tensor | None:
    empty = decoder.store(examples.inputs[examples.rows[:0]])
    shape = (len(examples.rows), *empty.shape[1:])
    size = prod(shape) * empty.element_size()
    if size > LARGEST_SHARE * Machine(decoder.device).memory():
        notice(f"a split of {size / 2**30:.1f} GiB is too large for the device's memory, and is read batch by batch.")
        return None
    stored = empty.new_empty(shape)
    start = 0
    for block in blocks(examples):
        stored[start : start + len(block)] = decoder.store(block)
        start += len(block)
    return stored
