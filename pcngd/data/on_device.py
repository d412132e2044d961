"""A split held on the training device, from which batches are cut without the host's help."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcngd.data.prepare import blocks
from pcngd.data.source import Examples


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
    def __init__(self, examples: Examples, classes: int, decoder: Decoder) -> None:
        self.decoder = decoder
        self.counts: list[int] = np.bincount(examples.labels, minlength=classes).tolist()
        self.targets = torch.from_numpy(examples.labels).to(decoder.device)
        empty = decoder.store(examples.inputs[:0])
        self.stored = empty.new_empty(len(examples.rows), *empty.shape[1:])
        start = 0
        for block in blocks(examples):
            self.stored[start : start + len(block)] = decoder.store(block)
            start += len(block)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor | range) -> tuple[Tensor, Tensor]:
        """The inputs and the targets."""
        if isinstance(rows, range):
            return self.decoder(self.stored[rows.start : rows.stop]), self.targets[rows.start : rows.stop]
        return self.decoder(self.stored.index_select(0, rows)), self.targets.index_select(0, rows)
