"""Pretrained backbones from timm, and data in the form that they were trained on."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

from pcngd.data import white_of
from pcngd.data.on_device import Decoder
from pcngd.data.prepare import Data, prepare
from pcngd.data.source import Examples
from pcngd.errors import BadInput, notice
from pcngd.runs import files
from pcngd.runs.folder import load_tensors
from pcngd.runs.machine import Machine
from pcngd.runs.naming import run_path
from pcngd.runs.settings import Settings

PIXELS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Card:
    """What timm knows of a network without a download."""

    name: str
    channels: int
    side: int
    side_is_fixed: bool
    mean: tuple[float, ...]  # of pixels from 0 to 1
    std: tuple[float, ...]


def _timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise BadInput("pretrained networks need timm, which is not installed; run `pip install timm`.") from None
    module: ModuleType = timm
    return module


def card_of(architecture: str) -> Card:
    timm, wanted = _timm(), architecture.partition(":")[2].strip().lower()
    known = {name.lower(): name for name in (*timm.list_models(), *timm.list_pretrained())}
    found = timm.models.get_pretrained_cfg(known[wanted]) if wanted in known else None
    if found is None or not found.has_weights:
        nearest = get_close_matches(wanted, timm.list_pretrained(), n=1, cutoff=0.5)
        hint = f" Did you mean timm:{nearest[0]}?" if nearest else ""
        raise BadInput(f"timm has no pretrained network {wanted!r}.{hint} timm.list_pretrained() lists them all.")
    channels, side = found.input_size[:2]
    return Card(known[wanted], channels, side, found.fixed_input_size, found.mean, found.std)


class Backbone(nn.Module):
    """A timm network without its classifier. It has random weights until `fill_backbone` or a run's replace them.

    It is always in evaluation mode: BatchNorm keeps its statistics, so no example's output depends on another.
    """

    def __init__(self, architecture: str, shape: tuple[int, ...], side: int | None) -> None:
        super().__init__()
        self.card = card_of(architecture)
        side = side or (self.card.side if self.card.side_is_fixed else None)
        self.size = (side, side) if side else shape[1:]
        self.network = _timm().create_model(self.card.name, pretrained=False, num_classes=0)
        self._caching = [module for module in self.network.modules() if hasattr(module, "attention_bias_cache")]
        self.eval()
        try:
            with torch.no_grad():
                self.width: int = self(torch.zeros(1, *shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise BadInput(
                f"{architecture} cannot take images of {self.size[0]}×{self.size[1]} ({error}); "
                f"give --image-size {self.card.side}."
            ) from None

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=images.shape[2] > self.size[0])
        # In evaluation mode, LeViT and its kin keep a copy of some weights that outlives a change to them.
        for module in self._caching:
            module.attention_bias_cache.clear()
        features: Tensor = self.network(images)
        return features


def fill_backbone(backbone: Backbone, settings: Settings) -> None:
    """From the run's checkpoint if it has one, so that resuming needs no download."""
    checkpoint = run_path(settings) / files.CHECKPOINT
    if checkpoint.exists():
        stored = load_tensors(checkpoint).get("model", {})
        try:
            backbone.load_state_dict({key: stored[f"backbone.{key}"] for key in backbone.state_dict()})
        except (KeyError, RuntimeError):
            raise files.Damaged(checkpoint, f"it does not hold this timm's {backbone.card.name}") from None
        return
    try:
        with torch.random.fork_rng(devices=[]):
            published = _timm().create_model(backbone.card.name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises many kinds
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise BadInput(
            f"cannot get the weights of {settings.Architecture} ({cause}); check the connection, or download them "
            "on another machine and copy its Hugging Face cache (HF_HOME) here."
        ) from None
    backbone.network.load_state_dict(published.state_dict())


def prepare_for_backbone(settings: Settings) -> Data:
    """The data, with the backbone's own input statistics. A grey image's one channel serves as all three."""
    card = card_of(settings.Architecture)
    data = prepare(replace(settings, image_size=settings.image_size or card.side), standardise=False)
    if len(data.shape) != 3 or data.shape[0] not in (1, card.channels):
        raise BadInput(
            f"{settings.Architecture} takes images, grey or with {card.channels} channels, and these inputs have "
            f"shape {data.shape}; use Linear or MultiPerceptron."
        )
    if not settings.image_size and not card.side_is_fixed and max(data.shape[1:]) < card.side:
        notice(f"{settings.Architecture} was trained on larger images; --image-size {card.side} scales these up to it.")
    pixels, white = data.splits["train"].inputs, white_of(settings.Dataset)
    assert isinstance(pixels, np.ndarray)
    statistics = {"mean": [white * mean for mean in card.mean], "std": [white * std for std in card.std]}
    if pixels.dtype.kind == "f":
        notice(f"float inputs are used as they are; {settings.Architecture} expects mean {card.mean}, std {card.std}.")
        statistics = {}
    elif pixels.dtype != np.uint8 and not (pixels.min() >= 0 and 1 < pixels.max() <= white):
        raise BadInput(f"{settings.Architecture} takes pixels from 0 to {white}; scale the inputs to that range.")
    shape = (card.channels, *data.shape[1:])
    splits = {
        name: replace(examples, inputs=np.broadcast_to(np.asarray(examples.inputs), (len(examples.inputs), *shape)))
        for name, examples in data.splits.items()
    }
    return replace(data, shape=shape, splits=splits, preprocessing=statistics)


@torch.no_grad()
def with_features(data: Data, backbone: Backbone, machine: Machine) -> Data:
    """Runs a frozen backbone once, in place of at every step and every measurement."""
    backbone.to(machine.device, machine.dtype)
    decoder = Decoder(data.shape, data.preprocessing, machine.device, machine.dtype, machine.precision != "fp64")
    at_once = max(1, PIXELS_AT_ONCE // (backbone.size[0] * backbone.size[1]))
    splits = {}
    for name, examples in data.splits.items():
        features = torch.empty(len(examples.rows), backbone.width, dtype=machine.dtype)
        for start in trange(0, len(features), at_once, desc=f"{name} features", leave=False, disable=None):
            images = decoder.store(examples.inputs[examples.rows[start : start + at_once]])
            features[start : start + at_once] = backbone(decoder(images))
        splits[name] = replace(Examples.of(features.numpy(), examples.labels, examples.groups), are_features=True)
    return replace(data, splits=splits)
