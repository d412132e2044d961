"""The bricks of a run: the networks, and `Bricks`, which joins one to its data and its rule."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pcngd.data.prepare import Data, prepare
from pcngd.domains.settings import notice_idle_options
from pcngd.errors import BadInput, choose, notice
from pcngd.gradients.gradient import Gradient
from pcngd.measures.measurer import Measurer
from pcngd.pretrained import Backbone, fill_backbone, prepare_for_backbone, with_features
from pcngd.runs import files
from pcngd.runs.checks import integer, is_pretrained
from pcngd.runs.folder import RunFolder, load_tensors
from pcngd.runs.machine import Machine, explain_lack_of_memory, set_up_machine
from pcngd.runs.naming import run_path
from pcngd.runs.record import RunRecord
from pcngd.runs.seed import clock_seed, seed_everything
from pcngd.runs.settings import Settings, check_params
from pcngd.training.kinds import trainer_for

__all__ = ["CNN", "MLP", "NETS", "VGG16", "Bricks", "Linear", "MultiPerceptron", "Net", "NetSpec", "NetVariables"]
__all__ += ["Pretrained", "ResNet18", "ResNet32", "choose_seed", "load_net"]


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
    """What a network is built for, and the layers that GF and DP ask for."""

    name: str
    shape: tuple[int, ...]  # of one input
    classes: int
    GF: int = 0
    DP: float = 0
    image_size: int | None = None
    freeze: bool = False
    head_width: int | None = None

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

    def dropout(self) -> list[nn.Module]:
        return [nn.Dropout(self.DP)] if self.DP else []


class Net(NetVariables, nn.Module):
    """A subclass takes a `NetSpec`, and either passes its layers up or has a `forward` of its own."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.layers(inputs)
        return logits


def he(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return without_offset(layer)


def xavier(layer: nn.Linear | nn.Conv2d) -> nn.Module:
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
    def __init__(self, spec: NetSpec) -> None:
        super().__init__(nn.Flatten(), nn.Linear(prod(spec.shape), spec.classes))


class MultiPerceptron(Net):
    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            nn.Flatten(),
            *(he(nn.Linear(prod(spec.shape), 32)), nn.ReLU()),
            *(he(nn.Linear(32, 32)), nn.Tanh()),
            xavier(nn.Linear(32, spec.classes)),
        )


class MLP(Net):
    """`MLP:200x200`: a ReLU perceptron with hidden layers of these widths."""

    def __init__(self, spec: NetSpec) -> None:
        sizes = [prod(spec.shape), *hidden_widths(spec.name)]
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise(sizes):
            layers += [xavier(nn.Linear(inputs, outputs)), nn.ReLU(), *spec.dropout()]
        super().__init__(*layers, xavier(nn.Linear(sizes[-1], spec.classes)))


def hidden_widths(name: str) -> list[int]:
    widths = name.lower().partition(":")[2].split("x")
    return [integer(1, 2**16)(width, f"each width in {name} (written as in MLP:200x200)") for width in widths]


class CNN(Net):
    def __init__(self, spec: NetSpec) -> None:
        channels, height, width = spec.image(smallest=4)
        super().__init__(
            # ReLU and max-pooling commute, and this order leaves ReLU a quarter of the work.
            *(he(nn.Conv2d(channels, 16, 5, padding=2)), nn.MaxPool2d(2), nn.ReLU()),
            *(xavier(nn.Conv2d(16, 32, 5, padding=2)), nn.Tanh(), nn.AvgPool2d(2)),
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
                layers += [xavier(nn.Conv2d(channels, width, 3, padding=1)), nn.Tanh(), *spec.group_norm(width)]
                layers += [pool] if place == depth else spec.dropout()
                channels = width
        super().__init__(*layers, nn.Flatten(), *spec.dropout(), xavier(nn.Linear(channels, spec.classes)))


class Residual(nn.Module):
    def __init__(self, spec: NetSpec, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, width, 3, stride, padding=1), *spec.group_norm(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, padding=1), *spec.group_norm(width)),
        )
        self.shortcut = nn.Sequential()
        if stride != 1 or channels != width:
            self.shortcut = nn.Sequential(nn.Conv2d(channels, width, 1, stride), *spec.group_norm(width))

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.body(inputs) + self.shortcut(inputs)
        return total.relu_()


def residual_stages(spec: NetSpec, widths: tuple[int, ...], depth: int) -> list[nn.Module]:
    """Each stage after the first halves the map. The classifier follows."""
    layers: list[nn.Module] = []
    channels = widths[0]
    for width in widths:
        for _ in range(depth):
            layers.append(Residual(spec, channels, width, stride=1 if width == channels else 2))
            channels = width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, spec.classes)]


class ResNet18(Net):
    def __init__(self, spec: NetSpec) -> None:
        if spec.GF == 1 and max(spec.image()[1:]) <= 32:
            notice("with GF=1, GroupNorm erases the 1×1 maps of ResNet18's last stage, and it cannot learn; raise GF.")
        super().__init__(
            *(nn.Conv2d(spec.image()[0], 64, 7, stride=2, padding=3), *spec.group_norm(64), nn.ReLU(inplace=True)),
            nn.MaxPool2d(3, stride=2, padding=1),
            *residual_stages(spec, (64, 128, 256, 512), depth=2),
        )


class ResNet32(Net):
    def __init__(self, spec: NetSpec) -> None:
        super().__init__(
            *(nn.Conv2d(spec.image()[0], 16, 3, padding=1), *spec.group_norm(16), nn.ReLU(inplace=True)),
            *residual_stages(spec, (16, 32, 64), depth=5),
        )


class Pretrained(Net):
    """`timm:NAME`: that network's backbone, under a new last layer, and with --head-width a hidden one."""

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
    "ResNet32": ResNet32,
}

# ----------------------------------------------------------------------------------------------
# THE BRICKS
# ----------------------------------------------------------------------------------------------

NET_SETTINGS = ("GF", "DP", "image_size", "freeze", "head_width")  # those that a NetSpec holds


def checked(params: Mapping[str, Any]) -> Settings:
    settings = check_params(params)
    if is_pretrained(settings.Architecture):
        return replace(settings, Architecture=settings.Architecture.strip().lower())
    if settings.Architecture.strip().upper().startswith("MLP:"):
        return replace(settings, Architecture="MLP:" + "x".join(map(str, hidden_widths(settings.Architecture))))
    known = [*NETS, "MLP:200x200", "timm:NAME"]
    return replace(settings, Architecture=choose(settings.Architecture, known, "Architecture"))


def choose_seed(params: Mapping[str, Any]) -> int:
    """The seed that was asked for, or else the one that this run began with, or else a new one."""
    settings = checked(params)
    if settings.seed is not None:
        return settings.seed

    def stored_or_new() -> int:
        stored = RunFolder(run_path(settings)).stored_seed()
        return clock_seed() if stored is None else stored

    return set_up_machine(settings).from_first(stored_or_new)


def new_net(spec: NetSpec) -> Net:
    family = Pretrained if is_pretrained(spec.name) else MLP if spec.name.startswith("MLP:") else None
    net: Net = (family or NETS[choose(spec.name, NETS, "Architecture")])(spec)
    return net


def build_net(spec: NetSpec) -> Net:
    net = new_net(spec)
    for setting, layer in (("GF", nn.GroupNorm), ("DP", nn.Dropout)):
        if getattr(spec, setting) and not any(isinstance(module, layer) for module in net.modules()):
            notice(f"{spec.name} has no {layer.__name__} layer, so {setting}={getattr(spec, setting)} changes nothing.")
    return net


def net_and_data(settings: Settings, seed: int, machine: Machine) -> tuple[Net, Data]:
    name = settings.Architecture
    data = prepare_for_backbone(settings) if is_pretrained(name) else prepare(settings)
    seed_everything(seed)
    net = build_net(NetSpec(name, data.shape, len(data.names), **{key: getattr(settings, key) for key in NET_SETTINGS}))
    if isinstance(net, Pretrained):
        fill_backbone(net.backbone, settings)
        if settings.freeze and settings.augment == "none":
            data = with_features(data, net.backbone, machine)
    return net, data


def load_net(run_folder: str | PathLike[str]) -> Net:
    """A finished run's network with its measurements, on the CPU and in evaluation mode. It needs no data."""
    folder = Path(run_folder).expanduser()
    config = config_of_finished_run(folder)
    layers = {key: config[key] for key in NET_SETTINGS if key in config}
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        net = new_net(NetSpec(config["Architecture"], tuple(config["input_shape"]), len(config["classes"]), **layers))
    net.to(torch.float64 if config.get("precision") == "fp64" else torch.float32)
    try:
        net.load_state_dict(load_tensors(folder / files.WEIGHTS))
    except RuntimeError:
        raise BadInput(
            f"{folder / files.WEIGHTS} does not fit {config['Architecture']} as now defined; restore its definition."
        ) from None
    net.measurements += files.read_metrics(folder)
    return net.eval()


def config_of_finished_run(folder: Path) -> dict[str, Any]:
    if not (folder / files.CONFIG).is_file():
        example = next(folder.glob(f"**/Sample*/{files.CONFIG}"), folder / "…" / "Sample1" / files.CONFIG).parent
        raise BadInput(f"{folder} is not a run's folder; give one that holds {files.CONFIG}, such as {example}.")
    state = files.read_status(folder)["state"]
    if state != "finished":
        fix = "run it again with a lower LR" if state == "diverged" else "its command, run again, finishes it"
        raise BadInput(f"the run in {folder} is {state}, so it has no final network; {fix}.")
    needed = files.read_object(folder / files.CONFIG, "Architecture", "input_shape", "preprocessing")
    return files.read_config(folder) | needed


class Bricks:
    """Everything one run needs. Making it checks `params` and reads the data, and writes no result."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        seed = choose_seed(params)
        settings = replace(checked(params), seed=seed)
        machine = set_up_machine(settings)
        notice_idle_options(settings)
        with explain_lack_of_memory("keep fewer examples with --majority or --classes"):
            self.model, data = net_and_data(settings, seed, machine)
            self._trainer = trainer_for(self.model, data, settings, machine)
        self._measurer = Measurer(self._trainer)
        self._record = RunRecord(self._trainer, self._measurer, self.model.measurements)
        self.loaders = self._trainer.class_loaders()
        self.folder = self._record.folder.path

    def open_run(self) -> AbstractContextManager[None]:
        """Takes the run's folder, and restores its checkpoint if it has one."""
        return self._record.open()

    def remaining_steps(self) -> Iterable[int]:
        """The numbers of the steps still to take; none for a finished run."""
        return self._record.remaining_steps()

    def draw_batch(self) -> Any:
        """What the next step trains on: a batch, or a round's clients."""
        return self._trainer.draw_batch()

    def direction(self, batch: Any) -> Gradient:
        """The rule's d, as a dict from each parameter to its part."""
        return self._trainer.direction(batch)

    def update(self, direction: Gradient) -> None:
        with self._measurer.watching_step():
            self._trainer.update(direction)

    def measure_if_due(self) -> None:
        measurement = self._record.measure_if_due()
        if measurement is not None:
            self.model.record(measurement)
