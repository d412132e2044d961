"""A user's own data set: a function from DataFolder to map-style torch Datasets of (image or tensor, label)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from tqdm import trange

from pcngd.data.arrays import source_from
from pcngd.data.file_names import SPLIT_NAMES
from pcngd.data.options import DataOptions
from pcngd.data.source import Source
from pcngd.errors import BadInput

HOW = 'return {"train": …, "test": …}, each a torch Dataset of (image or tensor, label)'


def read(options: DataOptions) -> Source:
    what = f"DATASETS[{options.Dataset!r}]"
    try:
        given = options.definition(options.DataFolder)
    except (OSError, RuntimeError) as error:  # torchvision's way to say that files are missing
        raise BadInput(f"{what} cannot read {options.DataFolder} ({error}); check DataFolder.") from None
    named = given if isinstance(given, Mapping) else {"train": given}
    datasets = {SPLIT_NAMES.get(str(name).lower()): dataset for name, dataset in named.items()}
    if None in datasets or "train" not in datasets:
        raise BadInput(f"{what} names the splits {', '.join(map(repr, named))}; {HOW}, and perhaps a valid split.")
    arrays = {}
    for split, dataset in datasets.items():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise BadInput(f"the {split} split of {what} is empty, or no map-style Dataset; {HOW}.")
        arrays[f"x_{split}"], arrays[f"y_{split}"] = _examples(
            dataset, options.image_size, f"the {split} split of {what}"
        )
    source = source_from(arrays, what, options.classes)
    names = getattr(datasets["train"], "classes", None)
    if isinstance(names, list | tuple) and all(name.isdecimal() and int(name) < len(names) for name in source.names):
        source.names[:] = [str(names[int(number)]) for number in source.names]
    return source


def _examples(dataset: Any, side: int | None, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Each example is read once, so a random transform would be frozen; --augment draws anew at every step."""
    inputs = []
    labels = []
    for index in trange(len(dataset), unit="example", leave=False, disable=None):
        example = dataset[index]
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise BadInput(f"example {index} of {what} is no pair; {HOW}.")
        inputs.append(_pixels(example[0], side) if isinstance(example[0], Image.Image) else np.asarray(example[0]))
        labels.append(np.asarray(example[1]))
        if inputs[-1].shape != inputs[0].shape:
            shapes = f"{inputs[0].shape} and {inputs[-1].shape}"
            raise BadInput(f"{what} has examples of shapes {shapes}; give --image-size for images, or make them alike.")
    if side and not isinstance(dataset[0][0], Image.Image) and inputs[0].shape[-2:] != (side, side):
        raise BadInput(f"--image-size resizes images, and {what} gives tensors; resize them there, or leave it out.")
    return np.stack(inputs), np.stack(labels)


def _pixels(image: Image.Image, side: int | None) -> np.ndarray:
    """Channels first. With --image-size all are in colour, as the images of a folder are."""
    image = ImageOps.fit(image.convert("RGB"), (side, side)) if side else image
    pixels = np.asarray(image if image.mode in ("L", "I", "F", "I;16") else image.convert("RGB"))
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
