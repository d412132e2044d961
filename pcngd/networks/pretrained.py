"""Pretrained backbones from timm, and data in the form that they were trained on."""

import hashlib
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcngd.data import white_of
from pcngd.data.on_device import Decoder
from pcngd.data.options import DataOptions
from pcngd.data.prepare import Data, prepare
from pcngd.data.source import Encoded, Examples
from pcngd.errors import BadInput, notice
from pcngd.machine import Machine
from pcngd.store import files
from pcngd.store.folder import load_tensors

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
    timm = _timm()
    wanted = architecture.partition(":")[2].strip().lower()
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


def fill_backbone(backbone: Any, checkpoint: Path) -> None:
    """From the run's checkpoint if it has one, so that resuming needs no download."""
    if checkpoint.exists():
        stored = load_tensors(checkpoint).get("model", {})
        try:
            backbone.load_state_dict({key: stored[f"backbone.{key}"] for key in backbone.state_dict()})
        except (KeyError, RuntimeError):
            raise files.Damaged(checkpoint, f"it does not hold this timm's {backbone.card.name}") from None
    else:
        _fill_as_published(backbone)


def _fill_as_published(backbone: Backbone) -> None:
    try:
        with torch.random.fork_rng(devices=[]):
            published = _timm().create_model(backbone.card.name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises many kinds
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise BadInput(
            f"cannot get the weights of timm:{backbone.card.name} ({cause}); check the connection, or download them "
            "on another machine and copy its Hugging Face cache (HF_HOME) here."
        ) from None
    backbone.network.load_state_dict(published.state_dict())


def at_backbone_size(options: DataOptions, architecture: str) -> DataOptions:
    """For readers: image files are decoded at the size that the backbone was trained on, unless another is asked."""
    return options.replaced(image_size=options.image_size or card_of(architecture).side)


def prepare_for_backbone(options: DataOptions, architecture: str) -> Data:
    """The data, with the backbone's own input statistics."""
    card = card_of(architecture)
    data = prepare(at_backbone_size(options, architecture), standardise=False)
    statistics = _input_statistics(data.splits["train"], card, options.Dataset)
    if not options.image_size and not card.side_is_fixed and max(data.shape[1:]) < card.side:
        notice(f"{architecture} was trained on larger images; --image-size {card.side} scales these up to it.")
    preprocessing = data.preprocessing | statistics
    splits = {name: _in_colour(examples, card) for name, examples in data.splits.items()}
    return replace(data, shape=splits["train"].inputs.shape[1:], splits=splits, preprocessing=preprocessing)


def _input_statistics(examples: Examples, card: Card, dataset: str) -> dict[str, list[float]]:
    """Refuses inputs that the backbone cannot take."""
    pixels = examples.inputs
    architecture = f"timm:{card.name}"
    if len(pixels.shape) != 4 or pixels.shape[1] not in (1, card.channels):
        raise BadInput(
            f"{architecture} takes images, grey or with {card.channels} channels, and these inputs have "
            f"shape {pixels.shape[1:]}; use Linear or MultiPerceptron."
        )
    if pixels.dtype.kind == "f":
        notice(f"float inputs are used as they are; {architecture} expects mean {card.mean}, std {card.std}.")
        return {}
    white = white_of(dataset)
    if isinstance(pixels, Encoded):  # image files of more than 8 bits
        white = white_of(dataset, pixels.dtype.itemsize)
    elif pixels.dtype != np.uint8 and not (pixels.min() >= 0 and 1 < pixels.max() <= white):
        raise BadInput(f"{architecture} takes pixels from 0 to {white}; scale the inputs to that range.")
    return {"mean": [white * mean for mean in card.mean], "std": [white * std for std in card.std]}


def _in_colour(examples: Examples, card: Card) -> Examples:
    """A grey image's one channel serves as all three."""
    if examples.inputs.shape[1] == card.channels:
        return examples
    pixels = np.asarray(examples.inputs)
    return replace(examples, inputs=np.broadcast_to(pixels, (len(pixels), card.channels, *pixels.shape[2:])))


def with_features(data: Data, backbone: Any, machine: Machine) -> Data:
    """Runs a frozen backbone once, in place of at every step and every measurement."""
    splits = {}
    for name, examples in data.splits.items():
        here = examples.here()
        rows = examples.rows.copy()
        rows[here] = np.arange(len(here))
        features = _features(examples.pick(here), backbone, data.preprocessing, machine)
        splits[name] = replace(examples, inputs=features, rows=rows, are_features=True)
    return replace(data, splits=splits)


def cached_features(options: DataOptions, architecture: str, examples: Examples, machine: Machine) -> np.ndarray:
    """The features that a run of `architecture` with --freeze trains on, one row for each example."""
    card = card_of(architecture)
    statistics = _input_statistics(examples, card, options.Dataset)
    examples = _in_colour(examples, card)
    with torch.random.fork_rng(devices=[]):
        backbone = Backbone(architecture, examples.inputs.shape[1:], options.image_size)
    _fill_as_published(backbone)
    return _features(examples, backbone, statistics, machine)


@torch.no_grad()
def _features(examples: Examples, backbone: Backbone, statistics: dict[str, Any], machine: Machine) -> np.ndarray:
    backbone.to(machine.device, machine.dtype)
    if not len(examples.rows):
        return torch.empty(0, backbone.width, dtype=machine.dtype).numpy()
    shape = examples.inputs.shape[1:]
    decoder = Decoder(shape, statistics, machine.device, machine.dtype, machine.precision != "fp64")
    at_once = max(1, PIXELS_AT_ONCE // (backbone.size[0] * backbone.size[1]))

    def compute(rows: np.ndarray) -> np.ndarray:
        pieces = np.split(rows, range(at_once, len(rows), at_once))
        return torch.cat([backbone(decoder(decoder.store(examples.inputs[piece]))).cpu() for piece in pieces]).numpy()

    facts = (shape, examples.inputs.dtype.str, statistics, backbone.size, machine.precision, machine.device.type)
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in backbone.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())

    from pcngd.data.feature_cache import features_of  # only now: it needs more than torch and numpy

    return features_of(examples, f"{backbone.card.name}-{digest.hexdigest()[:16]}", compute)
