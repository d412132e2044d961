"""What each domain rule minimises. R_e is the mean loss on training domain e."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.errors import BadInput
from pcngd.gradients.gradient import Loss, cross_entropy
from pcngd.gradients.precision import upcast
from pcngd.runs.seed import MIXING
from pcngd.runs.settings import Settings


@dataclass(frozen=True)
class Task:
    """What an objective is made for."""

    network: nn.Module
    last_linear: nn.Linear | None
    loss: Loss
    domains: int
    settings: Settings


@dataclass(frozen=True)
class DomainBatch:
    """The training domains' examples, one domain after the other."""

    inputs: Tensor
    targets: Tensor
    sizes: tuple[int, ...]

    def means(self, values: Tensor) -> Tensor:
        """From a value for each example to one for each domain."""
        return torch.stack([part.mean() for part in values.split(self.sizes)])


class Objective(nn.Module):
    """ERM: the mean of R_e.

    A subclass's parameters are trained with the network. Its buffers resume, and `measures` shows them.
    """

    fewest_examples = 1  # of each domain in a batch

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.settings = task, task.settings

    def forward(self, batch: DomainBatch, step: int) -> Tensor:
        return self.risks(batch).mean()

    def risks(self, batch: DomainBatch) -> Tensor:
        return batch.means(self.task.loss(self.task.network(batch.inputs), batch.targets))

    def scale(self, step: int) -> float:
        """What multiplies the whole objective, weight decay included."""
        return 1.0

    def restarts_optimiser(self, step: int) -> bool:
        return False

    def measures(self) -> dict[str, Tensor]:
        return {}


class IRM(Objective):
    """The mean of R_e + λ·(∂R_e(w·logits)/∂w at w = 1)². Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019."""

    fewest_examples = 2

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.penalties = nn.Buffer(torch.full((task.domains,), torch.nan))

    def forward(self, batch: DomainBatch, step: int) -> Tensor:
        logits = upcast(self.task.network(batch.inputs))
        w = logits.new_ones(len(logits), 1, requires_grad=True)  # one for each example, so one pass serves all domains
        losses = self.task.loss(w * logits, batch.targets)
        (slopes,) = torch.autograd.grad(losses.sum(), w, create_graph=True)
        if self.settings.whole_set:
            penalties = batch.means(slopes).square()
        else:  # a batch's own square would also penalise its variance
            penalties = torch.stack([part[::2].mean() * part[1::2].mean() for part in slopes.split(batch.sizes)])
        self.penalties.copy_(penalties.detach())
        return (batch.means(losses) + self.weight(step) * penalties).mean()

    def weight(self, step: int) -> float:
        return 1.0 if step < self.settings.irm_warmup else self.settings.irm_weight

    def scale(self, step: int) -> float:
        return 1 / max(1, self.weight(step)) if self.settings.irm_switch == "divide" else 1.0

    def restarts_optimiser(self, step: int) -> bool:
        return self.settings.irm_switch == "reset" and step == self.settings.irm_warmup

    def measures(self) -> dict[str, Tensor]:
        return {"domains/penalty": self.penalties}


class GroupDRO(Objective):
    """Σ q_e·R_e, after q_e ← q_e·exp(η·R_e), normalised. Sagawa, Koh, Hashimoto and Liang, 2020."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.log_q = nn.Buffer(torch.zeros(task.domains))  # q itself would underflow

    def forward(self, batch: DomainBatch, step: int) -> Tensor:
        risks = self.risks(batch)
        self.log_q.copy_((self.log_q + self.settings.dro_rate * risks.detach()).log_softmax(0))
        return (self.log_q.exp() * risks).sum()

    def measures(self) -> dict[str, Tensor]:
        return {"domains/weight": self.log_q.softmax(0)}


class Mixup(Objective):
    """The loss on λ·x_i + (1 − λ)·x_j, with labels mixed alike. Zhang, Cissé, Dauphin and Lopez-Paz, 2018."""

    def forward(self, batch: DomainBatch, step: int) -> Tensor:
        drawn, device = self.draw(batch.sizes, step), batch.inputs.device
        partners, own = (torch.from_numpy(values).to(device, non_blocking=True) for values in drawn)
        own = own.to(batch.inputs.dtype)
        mixed = torch.lerp(batch.inputs[partners], batch.inputs, own.view(-1, *[1] * (batch.inputs.ndim - 1)))
        logits, loss = self.task.network(mixed), self.task.loss
        return batch.means(own * loss(logits, batch.targets) + (1 - own) * loss(logits, batch.targets[partners])).mean()

    def draw(self, sizes: tuple[int, ...], step: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's partner and λ. The domains form a random ring, and each mixes with the next, at a λ of its own."""
        assert self.settings.seed is not None
        rng, alpha = np.random.default_rng([self.settings.seed, MIXING, step]), self.settings.mixup_alpha
        ring, starts = rng.permutation(len(sizes)), np.cumsum([0, *sizes])
        following = np.roll(ring, -1)[np.argsort(ring)]
        partners = [
            starts[other] + np.resize(rng.permutation(sizes[other]), size)
            for size, other in zip(sizes, following, strict=True)
        ]
        return np.concatenate(partners), np.repeat(rng.beta(alpha, alpha, len(sizes)), sizes)


class DANN(Objective):
    """ERM, while the last layer's inputs work against a classifier of their domain. Ganin et al., 2016.

    With D that classifier's loss, it descends D, and the network descends the mean of R_e − λ·D.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        head, width = task.last_linear, self.settings.dann_width
        before = {p for p in task.network.parameters() if p.requires_grad} - set(head.parameters() if head else ())
        if head is None or (not before and task.domains > 1):
            fix = "add --head-width 256" if self.settings.freeze else "use a network with a hidden layer, as MLP:256"
            raise BadInput(
                f"DANN adapts the inputs of a last linear layer, and {self.settings.Architecture} trains none; {fix}."
            )
        self.classifier = nn.Sequential(nn.Linear(head.in_features, width), nn.ReLU(), nn.Linear(width, task.domains))
        self.recognised = nn.Buffer(torch.full((task.domains,), torch.nan))

    def forward(self, batch: DomainBatch, step: int) -> Tensor:
        head, received = self.task.last_linear, []
        assert head is not None
        with head.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            risks = self.risks(batch)
        features = received[-1].reshape(len(batch.targets), -1, head.in_features).mean(1)
        # The same values, with the gradient reversed and weighted.
        logits = self.classifier(features.detach() - self.weight(step) * (features - features.detach()))
        domains = torch.cat([batch.targets.new_full((size,), number) for number, size in enumerate(batch.sizes)])
        self.recognised.copy_(batch.means((logits.argmax(1) == domains).double()))
        return (risks + batch.means(cross_entropy(logits, domains))).mean()

    def weight(self, step: int) -> float:
        ramp = self.settings.dann_ramp
        return self.settings.dann_weight * (step / ramp if step < ramp else 1)

    def measures(self) -> dict[str, Tensor]:
        return {"domains/recognised": self.recognised}
