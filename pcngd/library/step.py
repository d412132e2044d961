"""One step's direction, from one batch or from several that are normalised together."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.gradients.gradient import Gradient, Loss, trainable
from pcngd.gradients.independence import has_batch_norm_in_training
from pcngd.gradients.joint import JointGradients
from pcngd.gradients.weighting import Weighting, inverse_norms, weights_from
from pcngd.library import misuse
from pcngd.library.calls import caller
from pcngd.library.chunks import ChunkedBatch
from pcngd.library.membership import labels_of, membership_of
from pcngd.library.micro_batch import MicroBatch, Work
from pcngd.library.replicas import no_sync, replicas_of, unwrapped


class Step:
    """`add` each micro-batch, and then take the `direction`. The arguments are those of `pcngd.backward`."""

    def __init__(
        self,
        model: nn.Module,
        num_groups: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        chunk_size: int | None = None,
        weights: Weighting | None = None,
        batch_norm: str = "exact",
        synchronise: bool = True,
    ) -> None:
        check_options(num_groups, chunk_size, weights, batch_norm)
        self.num_groups = num_groups
        self.chunk_size = chunk_size
        self.weights = weights
        self.model = unwrapped(model)
        self.replicas = replicas_of(model) if synchronise else None
        self.parameters = trainable(self.model)
        self.device = self.parameters[0].device
        if self.device.type == "mps":
            raise ValueError("norms are summed in fp64, which MPS lacks; move the model to the CPU or to CUDA")
        misuse.refuse_opacus(self.model, self.parameters)
        self.approximate = batch_norm == "approximate" and (not chunk_size or has_batch_norm_in_training(self.model))
        self.scale = None if scaler is None else scaler.scale(torch.ones((), device=self.device))
        self.batches: list[MicroBatch] = []

    def add(
        self,
        inputs: Any,
        targets: Any,
        loss: Loss | None = None,
        groups: Tensor | None = None,
        unpack: bool = False,
        forward: Callable[..., Any] | None = None,
    ) -> MicroBatch:
        """Nothing runs yet. `forward` will be called in place of the model."""
        members = membership_of(labels_of(targets, groups, loss), self.num_groups)
        run = caller(self.model if forward is None else forward, inputs, unpack)
        groups_are_targets = groups is None
        work = Work(
            self.model,
            self.parameters,
            run,
            inputs,
            targets,
            loss,
            members,
            groups_are_targets,
            self.scale,
            self.approximate,
        )
        if self.chunk_size and self.chunk_size < len(members.ids):
            self.batches.append(ChunkedBatch(work, self.chunk_size))
        else:
            self.batches.append(MicroBatch(work))
        return self.batches[-1]

    def direction(self) -> tuple[Gradient, Tensor]:
        """Σ_l w_l·g_l, and by group number the norm of the group's mean gradient."""
        sizes, holders = self._census()
        present = holders.nonzero()[0]
        with no_sync(self.model):
            gradients = self._joint_gradients(present, split=(holders[present] > 1).nonzero()[0].tolist())
            if self.weights is None:
                direction, norms = gradients.sum_in_turn(self._to_unit_length)
            else:
                direction, norms = self._weighted_sum(self.weights, gradients, present, sizes[present])
        for batch in self.batches:
            batch.finish()
        self._warn_of_surprises()
        mean_norms = self.unscaled(norms) / self._on_device(np.maximum(sizes[present], 1))
        if len(present) < len(sizes):
            mean_norms = mean_norms.new_zeros(len(sizes)).index_copy_(0, self._on_device(present), mean_norms)
        return self._as_autograd_gives(direction), mean_norms

    def unscaled(self, value: Any) -> Any:
        """Without the GradScaler's factor."""
        if self.scale is None:
            return value
        return value / self.scale

    def _census(self) -> np.ndarray:
        """Two rows by group number, over all processes: its examples, and the micro-batches that hold it."""
        memberships = [batch.work.members for batch in self.batches]
        count = self.num_groups or max(int(members.numbers[-1]) + 1 for members in memberships)
        if self.replicas and self.num_groups is None:
            count = self.replicas.highest(count)
        census = np.zeros((2, count), np.int64)
        for members in memberships:
            census[0, members.numbers] += members.sizes
            census[1, members.numbers] += 1
        if self.replicas:
            census = self.replicas.all_reduce(self._on_device(census)).cpu().numpy()
        return census

    def _joint_gradients(self, present: np.ndarray, split: list[int]) -> JointGradients:
        pieces = []
        for batch in self.batches:
            pieces += batch.pieces(present.searchsorted(batch.work.members.numbers).tolist())
        all_reduce = self.replicas.all_reduce if self.replicas else None
        gradients = JointGradients(
            pieces, len(present), split, self.parameters, all_reduce, self.approximate, self.model.buffers
        )
        if len(self.batches) > 1 and max(map(len, gradients.blocks_of_pieces(split))) > 2:
            misuse.warn(
                "the gradients of the groups that these micro-batches share do not fit in memory together, so each "
                "micro-batch runs several times. The result is exact. For one run, take a larger batch in place of "
                "accumulating (with chunk_size=, if it does not fit)."
            )
        return gradients

    def _to_unit_length(self, norms: Tensor, places: Any) -> Tensor:
        return _with_overflows(inverse_norms(self.unscaled(norms)), norms)

    def _weighted_sum(
        self, weighting: Weighting, gradients: JointGradients, numbers: np.ndarray, sizes: np.ndarray
    ) -> tuple[Gradient, Tensor]:
        groups = gradients.at_once()
        scale = 1 if self.scale is None else self.scale
        rows = sizes.nonzero()[0]  # a group of ignored examples alone is not present
        weights = weights_from(
            weighting,
            groups,
            self._on_device(rows),
            self._on_device(numbers[rows]),
            self._on_device(sizes[rows]),
            self.parameters[0].dtype,
            scale,
        )
        return groups.weighted_sum(_with_overflows(weights, groups.norms)), groups.norms

    def _as_autograd_gives(self, direction: Gradient) -> Gradient:
        """Nothing for a parameter that no loss reaches, and a sparse gradient for a sparse embedding."""
        if not self.replicas:
            reached = set().union(*(batch.reached for batch in self.batches))
            for parameter in direction.keys() - reached:
                del direction[parameter]
        for batch in self.batches:
            for parameter in batch.sparse.intersection(direction):
                if not direction[parameter].is_sparse:
                    direction[parameter] = direction[parameter].to_sparse(1)
        return direction

    def _warn_of_surprises(self) -> None:
        slowdown = next((batch.slowdown for batch in self.batches if batch.slowdown), None)
        if slowdown:
            misuse.warn(slowdown.message(self.model, 'batch_norm="approximate"'))
        batch = self.batches[0]
        if batch.loss_watch.has_class_weights and batch.work.groups_are_targets and self.weights is None:
            misuse.warn(
                "the loss has class weights, and normalising each class's gradient cancels them. To weight the "
                "classes, pass weights=lambda groups: class_weights[groups.numbers] / groups.norms"
            )

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def check_options(num_groups: int | None, chunk_size: int | None, weights: Weighting | None, batch_norm: str) -> None:
    if num_groups is not None and num_groups < 1:
        raise ValueError(f"num_groups must be at least 1, not {num_groups}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if batch_norm not in ("exact", "approximate"):
        raise ValueError(f"batch_norm must be 'exact' or 'approximate', not {batch_norm!r}")
    if weights is not None and not callable(weights):
        raise ValueError("weights must be a function of the groups, such as lambda groups: groups.norms ** -0.5")


def _with_overflows(weights: Tensor, norms: Tensor) -> Tensor:
    """An infinite norm must reach `.grad` as NaN, for a scaler or a user to see, and not as a weight of zero."""
    return weights + 0 * norms
