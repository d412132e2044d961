"""Micro-batches are held one at a time. One that is needed again runs again, exactly as it did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from pcngd.gradients.engine import Slowdown
from pcngd.gradients.gradient import Gradient
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import Groups
from pcngd.gradients.weighting import GroupGradients, Weigh, same_draws_afterwards
from pcngd.library.local import Whole, Work
from pcngd.library.nested import map_tensors


class Draws:
    """The random state of this moment, on the host and on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.device, self.on_host, self.on_devices = like.device, torch.get_rng_state(), get_device_states(like)

    @contextmanager
    def again(self) -> Iterator[None]:
        with same_draws_afterwards(self.device):
            torch.set_rng_state(self.on_host)
            set_device_states(*self.on_devices, device_type=self.device.type)
            yield


class Replayed:
    """A whole batch that runs when it is asked for a gradient. Only its first run draws anew and moves the buffers."""

    def __init__(self, work: Work, groups: Groups, approximate: bool) -> None:
        self.work, self.groups, self.approximate = work, groups, approximate
        self.slowdown: Slowdown | None = None
        self.sparse: set[Tensor] = set()
        self.reached: set[Tensor] = set()  # the parameters on which the loss depends
        self._whole: Whole | None = None
        self._draws: Draws | None = None
        self._first_buffers: dict[Tensor, Tensor] = {}
        self._outputs: tuple[Tensor, Any] | None = None

    def sweep(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        whole = self._held()
        self.release()  # a sweep uses it up
        return whole.sweep(weigh)

    def at_once(self) -> GroupGradients:
        return self._held().at_once()

    def rows(self, groups: np.ndarray) -> Tensor:
        return self._held().rows(groups)

    def outputs(self) -> tuple[Tensor, Any]:
        """Before any gradient was asked for, they take a forward pass of their own."""
        if self._outputs is None:
            with self._running(), torch.no_grad():
                logits = self.work.run(self.work.inputs)
                self._outputs = map_tensors(Tensor.detach, (self.work.loss(logits, self.work.targets), logits))
        return self._outputs

    def release(self) -> None:
        self._whole = None

    def _held(self) -> Whole:
        if self._whole is None:
            with self._running():
                whole = self._whole = Whole(self.work, self.groups, self.approximate)
            self._outputs, self.slowdown, self.sparse = whole.outputs(), whole.slowdown, whole.sparse
            self.reached = self.reached or set(Graph(whole.done.losses, self.work.parameters).parameters.values())
        return self._whole

    @contextmanager
    def _running(self) -> Iterator[None]:
        buffers = {buffer: buffer.clone() for buffer in self.work.model.buffers()}
        if self._draws is None:
            self._draws, self._first_buffers = Draws(self.work.parameters[0]), buffers
            yield
            return
        _fill(self._first_buffers)
        with self._draws.again():
            yield
        _fill(buffers)


def _fill(buffers: dict[Tensor, Tensor]) -> None:
    for buffer, values in buffers.items():
        buffer.data.copy_(values)  # BatchNorm's backward pass checks the version of statistics that it never reads
