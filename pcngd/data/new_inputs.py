"""Reads new files into the form that a run's own examples had."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.config.checks import is_pretrained
from pcngd.data import arrays, table, white_of
from pcngd.data.images.decoding import Decoded, decode_all, is_image
from pcngd.data.images.folders import files_below
from pcngd.data.images.pictures import TO_16_BITS, stretched
from pcngd.data.options import DataOptions
from pcngd.data.source import Inputs
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

NUMBERS_AT_ONCE = 2**18
MOST_AT_ONCE = 256

Origin = tuple[Path, int | None]  # a file, and a table's line number or an array's index
Block = tuple[list[Origin], np.ndarray]


def new_inputs(path: Path, config: dict[str, Any], options: DataOptions) -> Iterator[Block]:
    if not path.exists():
        raise BadInput(f"there is no file or folder {path}; check its name.")
    at_once = min(MOST_AT_ONCE, max(1, NUMBERS_AT_ONCE // prod(config["input_shape"])))
    is_array = path.suffix.lower() in (".npy", ".npz")
    if "table" in config["preprocessing"]:
        if is_array or is_image(path) or path.is_dir():
            raise BadInput(f"this run was trained on a table, and {path} is none; give it a file like that table.")
        encoded, lines = table.read_new(path, config["preprocessing"]["table"], options)
        return _rows(path, encoded, lines.tolist(), at_once)
    if is_array:
        inputs = _array(path, config)
        return _rows(path, inputs, range(len(inputs)), at_once)
    return _images(path, config, at_once)


def _rows(path: Path, inputs: Inputs, numbers: Sequence[int], at_once: int) -> Iterator[Block]:
    for start in range(0, len(inputs), at_once):
        rows = np.arange(start, min(start + at_once, len(inputs)))
        yield [(path, numbers[row]) for row in rows.tolist()], inputs[rows]


def _array(path: Path, config: dict[str, Any]) -> np.ndarray:
    inputs = arrays.read_new(path)
    shape = tuple(config["input_shape"])
    if is_pretrained(config["Architecture"]) and inputs.shape[1:] == (1, *shape[1:]):
        inputs = np.broadcast_to(inputs, (len(inputs), *shape))
    if inputs.shape[1:] != shape:
        raise BadInput(
            f"the examples in {path} have shape {inputs.shape[1:]}, and the run's had {shape}; "
            "save them alike, with the examples along the first axis."
        )
    trained_on = "integers" if "mean" in config["preprocessing"] else "floats"
    held = "floats" if inputs.dtype.kind == "f" else "integers"
    if held != trained_on:
        raise BadInput(f"{path} holds {held}, and the run was trained on {trained_on}; save the inputs as those were.")
    return inputs


def _images(place: Path, config: dict[str, Any], at_once: int) -> Iterator[Block]:
    shape = tuple(config["input_shape"])
    if len(shape) != 3 or shape[0] not in (1, 3) or "mean" not in config["preprocessing"]:
        raise BadInput(f"this run was trained on arrays that are not plain pixels; save {place} alike, as a .npy file.")
    files = list(files_below(place)) if place.is_dir() else [place]
    paths = list(filter(is_image, files))
    if not paths:
        raise BadInput(f"this run was trained on images, and there is none at {place}; give images or a .npy file.")
    if len(paths) < len(files):
        notice(f"skipped, as no image: {some_of([str(path) for path in files if not is_image(path)])}.")
    decoded = zip(paths, decode_all(paths, shape), strict=True)
    while chunk := list(islice(decoded, at_once)):
        yield [(path, None) for path, _ in chunk], np.stack([_as_trained(image, config) for _, image in chunk])


def _as_trained(image: Decoded | BadInput, config: dict[str, Any]) -> np.ndarray:
    if isinstance(image, BadInput):
        raise image
    limits = config["preprocessing"].get("range")
    if limits is None:  # the run had no deep image, or is from a version that took 65535 for white
        return image.pixels * (white_of(config["Dataset"]) / 255)
    if image.deep is None:
        return image.pixels * TO_16_BITS
    return stretched(image.deep, limits)
