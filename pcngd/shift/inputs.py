"""From a data set to each domain's features."""

from dataclasses import dataclass, replace
from math import ceil, prod

import numpy as np
import torch
from torch.nn import functional as F

from pcngd.data.classes import chosen_classes
from pcngd.data.domains import read_domains, sides
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source, blocks, read_source
from pcngd.errors import BadInput, notice
from pcngd.machine import set_up_machine
from pcngd.networks.pretrained import at_backbone_size, cached_features
from pcngd.shift.options import ShiftOptions
from pcngd.shift.sample import Side, TooFew, check_limit, halves, thinned

HALVES = ("half 1", "half 2")
MOST_PIXELS = 1024  # an image of more numbers is averaged down
REDUCED_SIDE = 16  # to this side or less
MOST_NUMBERS = 2**28


@dataclass(frozen=True)
class Domains:
    classes: list[str]
    by_name: dict[str, Side]  # each one's weights sum to 1
    train: list[str]
    test: list[str]


def load(options: ShiftOptions, in_halves: bool, most: int, seed: int) -> Domains:
    data = at_backbone_size(options.data, options.features) if options.features else options.data
    if in_halves:
        classes, found = _random_halves(data, seed)
        train = [HALVES[0]]
        test = [HALVES[1]]
    else:
        classes, found = read_domains(data)
        train, test = sides(data, list(found))
    found = {name: examples for name, examples in found.items() if name in train + test}
    if data.classes:
        classes, found = _of_chosen_classes(data.classes, classes, found)
    check_limit(most, len(classes))
    weights = {}
    for name, examples in found.items():
        count = len(examples.rows)
        if not count:
            raise TooFew(f"domain {name!r} has no example of the classes in use; leave it out.")
        # Before the features, which can be costly. A domain on both sides has to fill two.
        room = most * (train + test).count(name)
        kept, weights[name] = thinned(examples.labels, np.full(count, 1 / count), room, seed)
        found[name] = examples.pick(kept)
    features = _features(options, list(found.values()))
    by_name = {
        name: Side(repr(name), rows, examples.labels, weights[name])
        for (name, examples), rows in zip(found.items(), features, strict=True)
    }
    return Domains(classes, by_name, train, test)


def _random_halves(data: DataOptions, seed: int) -> tuple[list[str], dict[str, Examples]]:
    source = read_source(data)
    examples = replace(source.train, inputs=source.fit(source.train.rows)[0]) if source.fit else source.train
    return source.names, dict(zip(HALVES, map(examples.pick, halves(examples.labels, seed)), strict=True))


def _of_chosen_classes(
    wanted: str, names: list[str], found: dict[str, Examples]
) -> tuple[list[str], dict[str, Examples]]:
    parts = list(found.values())
    everything = replace(parts[0], labels=np.concatenate([part.labels for part in parts]))
    chosen = chosen_classes(Source(names, everything, None), wanted)
    numbers = np.full(len(names), -1)
    for number, members in enumerate(chosen.values()):
        numbers[members] = number
    kept = {}
    for name, part in found.items():
        labels = numbers[part.labels]
        kept[name] = replace(part, labels=labels).pick(np.flatnonzero(labels >= 0))
    return list(chosen), kept


def _features(options: ShiftOptions, parts: list[Examples]) -> list[np.ndarray]:
    """The parts are of one array, so a network is built once for all."""
    rows = np.concatenate([part.rows for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    examples = Examples(parts[0].inputs, rows, labels)
    if options.features:
        if len(examples.inputs.shape) != 4:
            raise BadInput("--features is for images, and these inputs are rows of numbers; leave it out.")
        features = cached_features(options.data, options.features, examples, set_up_machine(options.machine))
    else:
        if options.data.reader.has_image_files:
            notice("these images are compared by coarse pixels; --features timm:resnet18.a1_in1k sees more.")
        columns = _flat(examples.inputs[rows[:1]]).shape[1]
        if len(rows) * columns > MOST_NUMBERS:
            raise BadInput(
                f"{len(rows):,} examples of {columns:,} columns are too many to hold; "
                f"give --max-examples {MOST_NUMBERS // columns // max(2, len(parts))}, or use fewer columns."
            )
        features = np.concatenate([_flat(block) for block in blocks(examples)])
    return np.split(features, np.cumsum([len(part.rows) for part in parts])[:-1])


def _flat(block: np.ndarray) -> np.ndarray:
    if block.ndim == 4 and prod(block.shape[1:]) > MOST_PIXELS:
        window = [ceil(length / REDUCED_SIDE) for length in block.shape[2:]]
        block = F.avg_pool2d(torch.from_numpy(block.astype(np.float32)), window, ceil_mode=True).numpy()
    return block.reshape(len(block), -1)
