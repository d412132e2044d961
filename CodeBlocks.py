"""What a researcher edits: the rules, losses, optimisers, schedules, scores, data sets and networks, each in a table.

`Bricks`, at the end, joins them into one run. Add to a table here, in a `--define` file, or from a script: see
docs/extending.md.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcngd.algorithms.domain import Objective
from pcngd.algorithms.domain.coral import CORAL
from pcngd.algorithms.domain.dann import DANN
from pcngd.algorithms.domain.group_dro import GroupDRO
from pcngd.algorithms.domain.irm import IRM
from pcngd.algorithms.domain.mixup import Mixup
from pcngd.algorithms.domain.vrex import VREx
from pcngd.algorithms.federated import FedAvg, LocalSGD, MinibatchSGD
from pcngd.algorithms.federated.fedpcn import FedPCN
from pcngd.algorithms.federated.fedprox import FedProx
from pcngd.algorithms.federated.scaffold import Scaffold
from pcngd.algorithms.per_class import Rule
from pcngd.algorithms.per_class.lengths import WithLengths
from pcngd.algorithms.per_class.rescaled import Rescaled
from pcngd.config.checks import integer, places
from pcngd.config.entries import BelowOne, NotNegative, chosen_entry
from pcngd.config.options import option
from pcngd.config.training import open_ended
from pcngd.data import READERS
from pcngd.data.samplers import oversampled, proportional, proportional_with_every_class, shuffled, whole_set
from pcngd.errors import BadInput, choose, notice
from pcngd.gradients.gradient import Gradient, cross_entropy
from pcngd.gradients.needs import needs_no_gradients, weighs_each_class_alone
from pcngd.gradients.weighting import GroupStatistics
from pcngd.machine import explain_lack_of_memory, release_freed_memory, set_up_machine
from pcngd.measures.measurer import Measurer
from pcngd.networks.heads import give_loss_its_head
from pcngd.networks.pretrained import Backbone
from pcngd.runner.assembly import assemble
from pcngd.runner.config import as_begun, config_of
from pcngd.runner.definitions import Definitions, run_definitions
from pcngd.runner.naming import run_path
from pcngd.runner.settings import Settings, check_params
from pcngd.runner.stored_networks import stored_network
from pcngd.scores import BUILT_IN_SCORES
from pcngd.seeds import clock_seed
from pcngd.store.folder import RunFolder
from pcngd.training.losses import Loss

__all__ = ["DATASETS", "LOSSES", "MEASURES", "NETS", "OPTIMIZERS", "RULES", "SCHEDULES", "SCORES"]
__all__ += [
    "Bricks",
    "FedAvg",
    "Loss",
    "Net",
    "NetSpec",
    "NetVariables",
    "Objective",
    "Rule",
    "choose_seed",
    "load_net",
]
__all__ += ["CNN", "MLP", "VGG16", "CifarResNet32", "Linear", "MultiPerceptron", "Pretrained", "ResNet18", "ResNet32"]
__all__ += ["StandardResNet18", "bisection", "mean", "open_ended", "option", "unit_norm"]
__all__ += ["oversampled", "proportional", "proportional_with_every_class", "shuffled", "whole_set"]

# ----------------------------------------------------------------------------------------------
# THE RULES (Francazi, Baity-Jesi and Lucchi, ICML 2023)
#
# A step is x ← x − η·d, with d = Σ_l w_l·g_l. Here g_l is the sum of the loss's gradient over class l's examples in
# the batch. A rule is a way to draw batches, and a function that gives the weights w_l. It sees, for each class in
# the batch, `groups.sizes` (its examples), `groups.norms` (‖g_l‖, over all parameters) and `groups.gram` (g_l·g_m).
#
# Every step calls these functions, so an edit here changes the rule. The decorators affect only the speed.
# ----------------------------------------------------------------------------------------------


@needs_no_gradients
def mean(groups: GroupStatistics) -> Tensor:
    """d = Σ g_l / b, for a batch of b examples."""
    return torch.ones_like(groups.sizes, dtype=torch.float64) / groups.sizes.sum()


@weighs_each_class_alone
def unit_norm(groups: GroupStatistics) -> Tensor:
    """d = Σ g_l / ‖g_l‖, where a norm counts as at least 1e-12."""
    return 1 / groups.norms.clamp(min=1e-12)


def over_projection(groups: GroupStatistics, projections: Tensor, floor: float) -> Tensor:
    """d = Σ g_l / (p_l·‖g_l‖), where p_l is the cosine between g_l and class l's gradient on the whole set.

    This is PCNSGD+R's default. p_l is taken again at every step. It keeps its sign, and its size counts as at least
    `floor`, which is 0.01 unless --projection-floor says otherwise.
    """
    floored = projections.abs().clamp(min=floor).copysign(projections)
    return unit_norm(groups) / floored


def times_other_projections(groups: GroupStatistics, projections: Tensor) -> Tensor:
    """d = Σ (Π_{m≠l} p_m)·g_l / ‖g_l‖. This is the form in the authors' code, and `--rescale product` chooses it."""
    others = projections.repeat(len(projections), 1).fill_diagonal_(1)
    return unit_norm(groups) * others.prod(dim=1)


def bisection(groups: GroupStatistics, length: Callable[[Tensor], Tensor]) -> Tensor:
    """d = u·‖m‖ / ‖u‖: the direction u of `unit_norm`, at the length of the direction m of `mean`.

    `length(w)` is ‖Σ w_l·g_l‖.
    """
    scale = length(mean(groups)) / length(unit_norm(groups))
    return unit_norm(groups) * scale.nan_to_num(posinf=0)


# The batches, for n examples in K classes:
#   whole_set                      all n examples
#   proportional                   BS examples, in the classes' proportions; an epoch uses each example once
#   proportional_with_every_class  the same, but a class that would be absent gives one example
#   oversampled                    ⌊BS / K⌋ examples of each class; a class that runs out is reshuffled
#   shuffled                       BS examples of a plain shuffle
# fmt: off
RULES: dict[str, Any] = {
    "GD":          Rule(whole_set,                     mean),
    "SGD":         Rule(proportional,                  mean),
    "SGD+O":       Rule(oversampled,                   mean),
    "PCNGD":       Rule(whole_set,                     unit_norm),
    "PCNSGD":      Rule(proportional_with_every_class, unit_norm),
    "PCNSGD+O":    Rule(oversampled,                   unit_norm),
    "PCNSGD+R":    Rescaled(proportional_with_every_class, inverse=over_projection, product=times_other_projections),
    "BISECTION":   WithLengths(whole_set,              bisection),
    "ShuffledSGD": Rule(shuffled,                      mean),
    # On clients
    "MinibatchSGD": MinibatchSGD,
    "LocalSGD": LocalSGD,
    "FedAvg": FedAvg,
    "FedPCN": FedPCN(unit_norm),
    "FedProx": FedProx,
    "SCAFFOLD": Scaffold,
    # On domains
    "ERM": Objective,
    "IRM": IRM,
    "GroupDRO": GroupDRO,
    "Mixup": Mixup,
    "DANN": DANN,
    "VREx": VREx,
    "CORAL": CORAL,
}
# fmt: on

# ----------------------------------------------------------------------------------------------
# THE LOSSES. Each gives one value for each example. `counts` holds the classes' training counts n_l.
#
# In this table and the next two, an argument whose default is a number is an option: --loss focal:1.5 sets gamma.
# ----------------------------------------------------------------------------------------------


def plain_loss(logits: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """−log p_y, the cross-entropy."""
    return cross_entropy(logits, targets)


def focal(logits: Tensor, targets: Tensor, counts: Tensor, gamma: NotNegative = 2.0) -> Tensor:
    """−(1 − p_y)^γ·log p_y (Lin et al., ICCV 2017)."""
    losses = cross_entropy(logits, targets)
    doubt = -torch.expm1(-losses)
    return doubt.clamp(min=torch.finfo(losses.dtype).tiny) ** gamma * losses  # a finite derivative at p_y = 1


def logit_adjustment(logits: Tensor, targets: Tensor, counts: Tensor, strength: NotNegative = 1.0) -> Tensor:
    """The cross-entropy after strength·log(n_k / n) is added to logit k (Menon et al., ICLR 2021)."""
    log_prior = (counts / counts.sum()).log()
    return cross_entropy(logits + strength * log_prior, targets)


def balanced_softmax(logits: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """Logit adjustment at strength 1 (Ren et al., NeurIPS 2020)."""
    return logit_adjustment(logits, targets, counts, strength=1.0)


class CosineHead(nn.Linear):
    """LDAM's last layer: 30·cos between the features and each class's weights."""

    SCALE = 30

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes, bias=False)
        # The rows begin at unit length, since the layer's gradient is inversely proportional to their length.
        self.weight = nn.Parameter(F.normalize(torch.randn_like(self.weight), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        return self.SCALE * F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=1))


def ldam(logits: Tensor, targets: Tensor, counts: Tensor, margin: NotNegative = 0.5) -> Tensor:
    """The cross-entropy with the true class's cosine lowered by margin·(n_min / n_y)^¼ (Cao et al., NeurIPS 2019)."""
    margins = CosineHead.SCALE * margin * (counts.min() / counts) ** 0.25
    return cross_entropy(logits - F.one_hot(targets, len(counts)) * margins, targets)


def inverse_frequency(counts: Tensor) -> Tensor:
    """Class l weighs 1 / n_l."""
    return 1 / counts


def effective_number(counts: Tensor, beta: BelowOne = 0.999) -> Tensor:
    """Class l weighs 1 / (1 − β^n_l) (Cui et al., CVPR 2019)."""
    return 1 / (1 - beta ** counts.double())


LOSSES: dict[str, Any] = {
    "cross-entropy": plain_loss,
    "inverse-frequency": Loss(plain_loss, class_weights=inverse_frequency),
    "effective-number": Loss(plain_loss, class_weights=effective_number),
    "focal": focal,
    "balanced-softmax": balanced_softmax,
    "logit-adjustment": logit_adjustment,
    "ldam": Loss(ldam, head=CosineHead),
}

# ----------------------------------------------------------------------------------------------
# THE OPTIMISERS. Each gets the rule's direction d in place of the gradient.
# ----------------------------------------------------------------------------------------------


def sgd(parameters: list[Tensor], lr: float, momentum: float = 0, weight_decay: float = 0) -> Any:
    if not momentum and not weight_decay:
        return None  # x ← x − η·d needs no optimiser, and torch.optim takes seconds to load
    return torch.optim.SGD(parameters, lr, momentum, weight_decay=weight_decay)


OPTIMIZERS: dict[str, Any] = {
    "sgd": sgd,
    "adam": lambda parameters, lr, weight_decay=0: torch.optim.Adam(parameters, lr, weight_decay=weight_decay),
    "adamw": lambda parameters, lr, weight_decay=0: torch.optim.AdamW(parameters, lr, weight_decay=weight_decay),
}

# ----------------------------------------------------------------------------------------------
# THE SCHEDULES. Each gives the factor on LR after `step` completed steps. `horizon` is --horizon, or the budget.
# ----------------------------------------------------------------------------------------------


def cosine(step: int, horizon: int) -> float:
    """From 1 to 0, along half a cosine."""
    return (1 + math.cos(math.pi * min(step / horizon, 1))) / 2


def long_tail_steps(step: int, horizon: int) -> float:
    """The long-tail recipe, here over 200 epochs: 5 of warm-up, and a division by 100 at 160 and again at 180."""
    warm_up = min(1, (step + 1) / max(1, horizon / 40))
    divisions = (step / horizon >= 0.8) + (step / horizon >= 0.9)
    return warm_up * 0.01**divisions


@open_ended
def decades(step: int, horizon: int, steps_per_epoch: float) -> float:
    """The authors' schedule: a division by 10 from the 8th epoch on, and again from the 80th and the 800th."""
    epoch = step // steps_per_epoch + 1
    divisions = (epoch >= 8) + (epoch >= 80) + (epoch >= 800)
    return 0.1**divisions


SCHEDULES: dict[str, Any] = {
    "constant": open_ended(lambda step, horizon: 1.0),
    "cosine": cosine,
    "step": long_tail_steps,
    "inverse": lambda step, horizon: 1 / (1 + step / horizon),
    "decades": decades,
}

# ----------------------------------------------------------------------------------------------
# THE SCORES, MEASURES AND DATA SETS
# ----------------------------------------------------------------------------------------------

# Yours is a function from a whole split's logits and targets to a number or a list. pcngd/scores.py has ours.
SCORES: dict[str, Any] = dict(BUILT_IN_SCORES)

# Yours is a function from the network to a number or a list. It is taken at every measurement.
MEASURES: dict[str, Callable[[Any], Any]] = {}

# Yours is a function from DataFolder to {"train": a torch Dataset, "test": another}.
DATASETS: dict[str, Any] = dict(READERS)

# ----------------------------------------------------------------------------------------------
# WHAT NETWORKS ARE MADE OF
# ----------------------------------------------------------------------------------------------


class NetVariables:
    """The measures taken of a network: the rows of its `metrics.jsonl`."""

    def __init__(self) -> None:
        super().__init__()
        self.measurements: list[dict[str, Any]] = []

    def record(self, measurement: dict[str, Any]) -> None:
        self.measurements.append(measurement)

    def curve(self, key: str) -> list[Any]:
        """One measure over time, such as `curve("test/recall")` against `curve("step")`."""
        return [measurement.get(key) for measurement in self.measurements]


@dataclass(frozen=True)
class NetSpec:
    """What a network is built for, and the layers that its options ask for.

    Args:
        name: The Architecture, such as MLP:200x200.
        shape: The shape of one input.
        classes: The number of logits that the network must return.
        GF: The channels in each GroupNorm group, or 0 for no GroupNorm.
        DP: The dropout probability.
        image_size: --image-size, for a network that resizes images itself.
        freeze: --freeze, for a pretrained network.
        head_width: --head-width, for a pretrained network.
        norm: `group` or `batch`, as --norm says.

    Example:
        >>> NetSpec("Mine", (3, 32, 32), classes=10, DP=0.5).dropout()
        [Dropout(p=0.5, inplace=False)]
    """

    name: str
    shape: tuple[int, ...]
    classes: int
    GF: int = 0
    DP: float = 0
    image_size: int | None = None
    freeze: bool = False
    head_width: int | None = None
    norm: str = "group"

    def image(self, smallest: int = 1) -> tuple[int, ...]:
        """Channels, height and width."""
        if len(self.shape) != 3 or min(self.shape[1:]) < smallest:
            raise BadInput(
                f"{self.name} takes images of shape (channels, height, width), at least {smallest}×{smallest}, "
                f"and these inputs have shape {self.shape}; use Linear or MultiPerceptron."
            )
        return self.shape

    def group_norm(self, channels: int) -> list[nn.Module]:
        if self.GF and channels % self.GF:
            *most, last = (str(size) for size in range(1, channels + 1) if channels % size == 0)
            raise BadInput(
                f"GF={self.GF} does not divide the {channels} channels of a layer of {self.name}; "
                f"use {', '.join(most)} or {last}, or 0 for no GroupNorm."
            )
        return [nn.GroupNorm(channels // self.GF, channels)] if self.GF else []

    def normalisation(self, channels: int) -> list[nn.Module]:
        """As --norm and GF say."""
        return [nn.BatchNorm2d(channels)] if self.norm == "batch" else self.group_norm(channels)

    def dropout(self) -> list[nn.Module]:
        return [nn.Dropout(self.DP)] if self.DP else []


class Net(NetVariables, nn.Module):
    """A subclass takes a `NetSpec`, and either passes its layers up or has a `forward` of its own."""

    ignores: tuple[str, ...] = ()  # those of GF, DP and norm for which it has no layers, so that they name no folder

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.ignores = vars(cls).get("ignores", ())  # a subclass may have added such layers

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.layers(inputs)
        return logits


def he(layer: nn.Linear | nn.Conv2d, keep_bias: bool = False) -> nn.Module:
    """He's initialisation. The bias becomes zero, unless it is kept as torch drew it."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer if keep_bias else without_offset(layer)


def xavier(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """Xavier's initialisation, with a zero bias."""
    nn.init.xavier_normal_(layer.weight)
    return without_offset(layer)


def without_offset(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


# ----------------------------------------------------------------------------------------------
# DEFINE NN ARCHITECTURE: write a class here, and put its name in NETS.
# ----------------------------------------------------------------------------------------------


class Linear(Net):
    ignores = ("GF", "DP", "norm")

    def __init__(self, spec: NetSpec) -> None:
        super().__init__(nn.Flatten(), nn.Linear(math.prod(spec.shape), spec.classes))


class MultiPerceptron(Net):
    ignores = ("GF", "DP", "norm")

    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            nn.Flatten(),
            he(nn.Linear(math.prod(spec.shape), 32), keep_bias=True),
            nn.ReLU(),
            he(nn.Linear(32, 32), keep_bias=True),
            nn.Tanh(),
            xavier(nn.Linear(32, spec.classes)),
        )


class MLP(Net):
    """`MLP:200x200`: a ReLU perceptron with hidden layers of these widths."""

    ignores = ("GF", "norm")

    @staticmethod
    def checked_name(widths: str) -> str:
        check = integer(1, 2**16)
        what = f"each width in MLP:{widths} (written as in MLP:200x200)"
        return "x".join(str(check(width, what)) for width in widths.split("x"))

    def __init__(self, spec: NetSpec) -> None:
        widths = self.checked_name(spec.name.lower().partition(":")[2]).split("x")
        sizes = [math.prod(spec.shape), *map(int, widths)]
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise(sizes):
            layers += [xavier(nn.Linear(inputs, outputs)), nn.ReLU(), *spec.dropout()]
        super().__init__(*layers, xavier(nn.Linear(sizes[-1], spec.classes)))


class OneLogitMLP(MLP):
    """`OneLogitMLP:390x390`: for two classes. Its one output is the second's logit, and the first's is 0."""

    ignores = MLP.ignores

    def __init__(self, spec: NetSpec) -> None:
        if spec.classes != 2:
            raise BadInput(
                f"{spec.name} is for two classes, not {spec.classes}; use MLP:…, or keep two with --classes."
            )
        super().__init__(replace(spec, classes=1))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.pad(super().forward(inputs), (1, 0))


class CNN(Net):
    ignores = ("GF", "DP", "norm")

    def __init__(self, spec: NetSpec) -> None:
        channels, height, width = spec.image(smallest=4)
        super().__init__(
            he(nn.Conv2d(channels, 16, 5, padding=2)),
            nn.MaxPool2d(2),  # it commutes with ReLU, and this order leaves ReLU a quarter of the work
            nn.ReLU(),
            he(nn.Conv2d(16, 32, 5, padding=2)),
            nn.Tanh(),
            nn.AvgPool2d(2),
            nn.Flatten(),
            xavier(nn.Linear(32 * (height // 4) * (width // 4), spec.classes)),
        )


class VGG16(Net):
    STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions

    def __init__(self, spec: NetSpec) -> None:
        channels = spec.image()[0]
        layers: list[nn.Module] = []
        for stage, (width, depth) in enumerate(self.STAGES, start=1):
            pool = nn.AdaptiveAvgPool2d(1) if stage == len(self.STAGES) else nn.MaxPool2d(2, ceil_mode=True)
            for place in range(1, depth + 1):
                layers += [xavier(nn.Conv2d(channels, width, 3, padding=1)), nn.Tanh(), *spec.normalisation(width)]
                layers += [pool] if place == depth else spec.dropout()
                channels = width
        super().__init__(*layers, nn.Flatten(), *spec.dropout(), xavier(nn.Linear(channels, spec.classes)))


class Residual(nn.Module):
    def __init__(self, spec: NetSpec, channels: int, width: int, relu_before_sum: bool) -> None:
        super().__init__()
        stride = width // channels
        self.body = nn.Sequential(
            nn.Conv2d(channels, width, 3, stride, padding=1),
            *spec.normalisation(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            *spec.normalisation(width),
        )
        if relu_before_sum:
            self.body.append(nn.ReLU(inplace=True))
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(channels, width, 1, stride), *spec.normalisation(width))

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.body(inputs) + self.shortcut(inputs)
        return total.relu_()


def residual_stages(
    spec: NetSpec, widths: tuple[int, ...], depth: int, relu_before_sum: bool = False
) -> list[nn.Module]:
    """Each stage after the first doubles the channels and halves the map. The classifier follows."""
    if spec.GF == 1 and widths[-1] == 512 and max(spec.image()[1:]) <= 32:
        notice(f"with GF=1, GroupNorm erases the 1×1 maps of {spec.name}'s last stage, and it cannot learn; raise GF.")
    layers: list[nn.Module] = []
    channels = widths[0]
    for width in widths:
        for _ in range(depth):
            layers.append(Residual(spec, channels, width, relu_before_sum))
            channels = width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, spec.classes)]


class ResNet18(Net):
    """The authors': the stem pools before it normalises, and each block has a ReLU before its sum too."""

    ignores = ("DP",)

    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            nn.Conv2d(spec.image()[0], 64, 7, stride=2, padding=3),
            nn.MaxPool2d(3, stride=2, padding=1),
            *spec.normalisation(64),
            nn.ReLU(inplace=True),
            *residual_stages(spec, (64, 128, 256, 512), depth=2, relu_before_sum=True),
        )


class StandardResNet18(Net):
    """The usual ImageNet layout, with biases on its convolutions."""

    ignores = ("DP",)

    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            nn.Conv2d(spec.image()[0], 64, 7, stride=2, padding=3),
            *spec.normalisation(64),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
            *residual_stages(spec, (64, 128, 256, 512), depth=2),
        )


class ResNet32(Net):
    ignores = ("DP",)

    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            nn.Conv2d(spec.image()[0], 16, 3, padding=1),
            *spec.normalisation(16),
            nn.ReLU(inplace=True),
            *residual_stages(spec, (16, 32, 64), depth=5),
        )


class PaddedResidual(nn.Module):
    """Its shortcut has no weights: it skips pixels, and pads the channels with zeros."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.stride = width // channels
        self.padding = (width - channels) // 2
        self.body = nn.Sequential(
            he(nn.Conv2d(channels, width, 3, self.stride, padding=1, bias=False)),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            he(nn.Conv2d(width, width, 3, padding=1, bias=False)),
            nn.BatchNorm2d(width),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        shortcut = inputs
        if self.stride > 1:
            shortcut = F.pad(inputs[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(self.body(inputs) + shortcut)


class CifarResNet32(Net):
    """He et al.'s, on which the long-tail literature reports: 464,154 parameters for ten classes."""

    ignores = ("GF", "DP", "norm")

    def __init__(self, spec: NetSpec) -> None:
        widths = [16] * 6 + [32] * 5 + [64] * 5
        super().__init__(
            he(nn.Conv2d(spec.image()[0], 16, 3, padding=1, bias=False)),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            *(PaddedResidual(channels, width) for channels, width in pairwise(widths)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            he(nn.Linear(64, spec.classes)),
        )


class Torchvision(Net):
    """`torchvision:NAME`: that classifier, with random weights. --image-size scales the images for it."""

    ignores = ("GF", "DP", "norm")

    @staticmethod
    def checked_name(name: str) -> str:
        from torchvision import models

        return choose(name, models.list_models(models), "torchvision classifier")

    def __init__(self, spec: NetSpec) -> None:
        from torchvision import models

        name = spec.name.partition(":")[2]
        channels, height, _ = spec.image()
        side = spec.image_size or height
        if channels not in (1, 3):
            raise BadInput(f"{spec.name} takes grey or colour images, and these have {channels} channels; use CNN.")
        options: dict[str, Any] = {}
        if name.startswith("vit_"):
            options = {"image_size": side}
        elif name in ("googlenet", "inception_v3"):
            options = {"aux_logits": False, "init_weights": True}
        try:
            super().__init__(models.get_model(name, num_classes=spec.classes, **options))
        except AssertionError as error:
            raise BadInput(f"{spec.name} cannot take {side}×{side} images ({error}); give --image-size 224.") from None
        self.side = spec.image_size

    def forward(self, inputs: Tensor) -> Tensor:
        if self.side and inputs.shape[2:] != (self.side, self.side):
            inputs = F.interpolate(inputs, self.side, mode="bilinear")
        return super().forward(inputs.expand(-1, 3, -1, -1))


class Pretrained(Net):
    """`timm:NAME`: that network's backbone, under a new last layer, and with --head-width a hidden one."""

    ignores = ("GF", "norm")
    checked_name = staticmethod(str)  # timm takes seconds to import, so the name is looked up later

    def __init__(self, spec: NetSpec) -> None:
        backbone = Backbone(spec.name, spec.image(), spec.image_size)
        hidden = [xavier(nn.Linear(backbone.width, spec.head_width)), nn.ReLU()] if spec.head_width else []
        super().__init__(*hidden, *spec.dropout(), nn.Linear(spec.head_width or backbone.width, spec.classes))
        self.backbone = backbone.requires_grad_(not spec.freeze)

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes images, or the features that the backbone made of them."""
        return super().forward(inputs if inputs.ndim == 2 else self.backbone(inputs))


NETS: dict[str, Any] = {
    "Linear": Linear,
    "MultiPerceptron": MultiPerceptron,
    "CNN": CNN,
    "VGG16": VGG16,
    "ResNet18": ResNet18,
    "StandardResNet18": StandardResNet18,
    "ResNet32": ResNet32,
    "CifarResNet32": CifarResNet32,
}
NET_FAMILIES = {
    "MLP:200x200": MLP,
    "OneLogitMLP:390x390": OneLogitMLP,
    "torchvision:NAME": Torchvision,
    "timm:NAME": Pretrained,
}

# ----------------------------------------------------------------------------------------------
# THE BRICKS
# ----------------------------------------------------------------------------------------------


def definitions(files: Iterable[str] = ()) -> Definitions:
    """The tables above, once these --define files have added to them."""
    run_definitions(files)
    return Definitions(NETS, NET_FAMILIES, RULES, DATASETS, MEASURES, LOSSES, OPTIMIZERS, SCHEDULES, SCORES)


def checked(params: Mapping[str, Any]) -> Settings:
    return check_params(params, definitions(places(params.get("define") or [], "--define")))


def choose_seed(params: Mapping[str, Any]) -> int:
    """The seed that was asked for, or else the one that this run began with, or else a new one."""
    settings = checked(params)
    if settings.run.seed is not None:
        return settings.run.seed

    def stored_or_new() -> int:
        stored = RunFolder(run_path(settings)).stored_config()
        return clock_seed() if stored is None else int(stored["seed"])

    return set_up_machine(settings.machine).broadcast(stored_or_new)


def new_net(options: Mapping[str, Any], shape: tuple[int, ...], classes: int) -> Any:
    name, build = definitions().network(options["Architecture"])
    layer_options = {field.name: options[field.name] for field in fields(NetSpec)[3:] if field.name in options}
    net = build(NetSpec(name, shape, classes, **layer_options))
    if not isinstance(net, nn.Module):
        raise BadInput(f"NETS[{name!r}] gives a {type(net).__name__}; give a function from a NetSpec to an nn.Module.")
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise BadInput(f"NETS[{name!r}] gives a network with no trainable parameter; give it a layer with weights.")
    if options.get("has_loss_head"):
        loss = chosen_entry(options["loss"], LOSSES, "--loss")
        give_loss_its_head(net, classes, loss.definition.head, loss.name)
    if not isinstance(net, NetVariables):  # it keeps its own class, and gains these
        variables = NetVariables()
        vars(net).update(measurements=variables.measurements, record=variables.record, curve=variables.curve)
    return net


def load_net(run_folder: str | PathLike[str], which: str = "last") -> Net:
    """A finished run's network, on the CPU and in evaluation mode.

    It needs no data, and runs no code that the folder names: register a network of your own first.

    Args:
        run_folder: The folder that holds the run's config.json, such as `bricks.folder`.
        which: `last` for the final weights, or `best` for those with the best validation macro recall.

    Returns:
        The network. Its `measurements` and `curve(key)` give the run's measurements.
    """
    net: Any
    net, measurements = stored_network(Path(run_folder).expanduser(), which, new_net)
    net.measurements += measurements
    return net.eval()  # type: ignore[no-any-return]


class Bricks:
    """Everything one run needs. Making it checks `params` and reads the data, and writes no result.

    Args:
        params: MainBlock.py's nine arguments and its options, by name and with underscores. Each has a default.

    Attributes:
        model: The network, with its `measurements`.
        loaders: A `DataLoader` for each class, which yields that class's part of each batch.
        folder: The run's folder.
        config: What the run's config.json will hold.

    Example:
        >>> bricks = Bricks({"algorithm": "PCNSGD", "classes": "3,8", "imbalance": 5, "seed": 1})
        >>> batch = next(zip(*bricks.loaders))
        >>> bricks.update(bricks.direction(batch))
        >>> [len(targets) for inputs, targets in batch]
        [37, 7]
    """

    def __init__(self, params: Mapping[str, Any]) -> None:
        settings = checked({**params, "seed": choose_seed(params)})
        settings.notice_idle_options()
        machine = set_up_machine(settings.machine)
        folder = RunFolder(run_path(settings))
        stored = machine.broadcast(folder.stored_config)  # None for a new run
        settings = as_begun(settings, stored)
        with explain_lack_of_memory("keep fewer examples with --majority or --classes"):
            # A ClassTrainer (pcngd/training/by_class.py), unless the algorithm is on clients or domains.
            self._trainer, origin = assemble(settings, new_net, machine, folder.path, stored)
        release_freed_memory()
        self._measurer = Measurer(self._trainer, settings.measuring, SCORES, MEASURES, stored)
        self.model: Any = self._trainer.model
        self.loaders = self._trainer.class_loaders()
        self.folder = folder.path
        self.config = config_of(settings, definitions(), self._measurer, origin, stored)

        from pcngd.runner.record import RunRecord  # only now: the networks and rules need torch and numpy alone

        measurements: Any = self.model.measurements
        self._record = RunRecord(settings, self._measurer, folder, self.config, measurements)

    def open_run(self) -> AbstractContextManager[None]:
        """Takes the run's folder, and restores its checkpoint if it has one."""
        return self._record.open()

    def remaining_steps(self) -> Iterable[int]:
        """The numbers of the steps still to take; none for a finished run. A `break` ends a valid, shorter run."""
        return self._record.remaining_steps()

    def draw_batch(self) -> Any:
        """What the next step trains on: a batch, or a round's clients."""
        return self._trainer.draw_batch()

    def direction(self, batch: Any) -> Gradient:
        """The rule's d, as a dict from each parameter to its part.

        Args:
            batch: What `draw_batch` returns, or one `(inputs, targets)` for each class, as `loaders` yield them.
        """
        return self._trainer.direction(batch)

    def update(self, direction: Gradient) -> None:
        """Takes the step x ← x − η·d, or lets the optimiser take its own."""
        with self._measurer.watching_step():
            self._trainer.update(direction)

    def measure_if_due(self) -> None:
        """At the steps that the run's options choose, saves a checkpoint and takes a measurement."""
        measurement = self._record.measure_if_due()
        if measurement is not None:
            self.model.record(measurement)
