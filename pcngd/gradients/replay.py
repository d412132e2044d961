"""A forward pass that is needed a second time must give what it gave the first time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from pcngd.gradients.weighting import same_draws_afterwards


class Snapshot:
    """The present random state, on the host and on the device of `parameter`, and the values of a model's buffers."""

    def __init__(self, parameter: Tensor, buffers: Iterable[Tensor]) -> None:
        self.device = parameter.device
        self.host_state = torch.get_rng_state()
        self.device_states = get_device_states(parameter)
        self.buffer_values = _values_of(buffers)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to the snapshot, and afterwards returns to the present."""
        present_values = _values_of(self.buffer_values)
        _fill(self.buffer_values)
        with same_draws_afterwards(self.device):
            torch.set_rng_state(self.host_state)
            set_device_states(*self.device_states, device_type=self.device.type)
            yield
        _fill(present_values)


def _values_of(buffers: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {buffer: buffer.clone() for buffer in buffers}


def _fill(buffer_values: dict[Tensor, Tensor]) -> None:
    for buffer, values in buffer_values.items():
        buffer.data.copy_(values)  # BatchNorm's backward pass checks the version of statistics that it never reads
