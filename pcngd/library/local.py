"""This process's batch, taken whole or in chunks."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pcngd.gradients import engine
from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.groups import Groups, consecutive_groups
from pcngd.gradients.loop import Gradient, Loss, Weigh
from pcngd.gradients.shares import widen
from pcngd.library.nested import map_tensors, take_rows


class LocalBatch(Protocol):
    def weighted_sum(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        """Σ_l weigh(‖g_l‖)·g_l, and the norms."""

    def rows(self, groups: range) -> Tensor:
        """These groups' gradients, flattened."""

    def outputs(self) -> tuple[Tensor, Any]:
        """Each example's loss, and the model's output, once every group has been gone through."""


class Whole:
    def __init__(self, model: nn.Module, inputs: Any, targets: Any, loss: Loss, groups: Groups) -> None:
        self.parameters = engine.trainable(model)
        self.done = engine.forward(model, inputs, targets, loss, groups, parameters=self.parameters)

    def weighted_sum(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        return self.done.weighted_sum(weigh)

    def rows(self, groups: range) -> Tensor:
        if len(groups) < self.done.groups.count:
            return torch.stack([self.done.one_group(group, self.parameters).flat(self.parameters) for group in groups])
        stacks = self.done.stacked()
        parts = (stacks[p] if p in stacks else widen(p.new_zeros(len(groups), *p.shape)) for p in self.parameters)
        return torch.cat([part.reshape(len(groups), -1) for part in parts], dim=1)

    def outputs(self) -> tuple[Tensor, Any]:
        return self.done.losses.detach(), map_tensors(Tensor.detach, self.done.logits)


class Chunked:
    def __init__(self, model: nn.Module, inputs: Any, targets: Any, loss: Loss, groups: Groups, size: int) -> None:
        self.model, self.inputs, self.targets, self.loss = model, inputs, targets, loss
        self.ids, self.count, self.device = groups.ids.cpu(), groups.count, groups.ids.device
        self.method = Method(self._noted_loss, size)
        self._taken: list[Tensor] = []
        self._results: list[tuple[Tensor, Any]] = []
        self._refuse_coupling()

    def weighted_sum(self, weigh: Weigh) -> tuple[Gradient, Tensor]:
        gradients = self._gradients(range(self.count))
        return gradients.weighted_sum(weigh), gradients.norms

    def rows(self, groups: range) -> Tensor:
        return self._gradients(groups).matrix().rows

    def outputs(self) -> tuple[Tensor, Any]:
        back = torch.cat(self._taken).argsort()
        losses, logits = map_tensors(lambda *parts: torch.cat(parts)[back.to(parts[0].device)], *self._results)
        return losses, logits

    def _gradients(self, groups: range) -> BatchGradients:
        members = ((self.ids >= groups.start) & (self.ids < groups.stop)).nonzero().flatten()
        order = members[self.ids[members].argsort(stable=True)]
        numbers, sizes = self.ids[order].unique(return_counts=True)

        def fetch(rows: range) -> tuple[Any, Any]:
            self._taken.append(order[rows.start : rows.stop])
            return self._take(self.inputs, self._taken[-1]), self._take(self.targets, self._taken[-1])

        batch = Batch(fetch, tuple(sizes.tolist()), (numbers - groups.start).to(self.device), len(groups))
        return BatchGradients(self.model, batch, self.method)

    def _take(self, value: Any, rows: Tensor) -> Any:
        return take_rows(value, rows, len(self.ids))

    def _noted_loss(self, logits: Any, targets: Any) -> Tensor:
        losses = self.loss(logits, targets)
        self._results.append(map_tensors(Tensor.detach, (losses, logits)))
        return losses

    def _refuse_coupling(self) -> None:
        """The first example's loss must be the same in any company: its own, its group's, another group's."""
        coupled = any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in self.model.modules())
        if not coupled:
            alike = (self.ids == self.ids[0]).long()
            company = torch.stack([torch.tensor(0), alike.nonzero()[-1, 0], alike.argmin()])
            alone, mixed = self._trial(torch.zeros_like(company)), self._trial(company)
            fewer = self.loss(
                take_rows(alone.logits, torch.arange(2), 3), self._take(self.targets, company[:1].repeat(2))
            )
            tolerance = max(1e-5, 4 * torch.finfo(fewer.dtype).eps)
            others = torch.stack([mixed.losses[0], fewer[0]])
            coupled = not torch.allclose(others, alone.losses[0], rtol=tolerance, atol=1e-7, equal_nan=True)
        if coupled:
            raise ValueError(
                "this model or loss mixes the examples of a batch or changes with each call (as BatchNorm and "
                "spectral norm do in training), so chunks would give other gradients; leave chunk_size out, or put "
                "such layers in evaluation mode"
            )

    def _trial(self, rows: Tensor) -> engine.Pass:
        inputs, targets = self._take(self.inputs, rows), self._take(self.targets, rows)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            return engine.forward(self.model, inputs, targets, self.loss, consecutive_groups((3,), self.device), False)
