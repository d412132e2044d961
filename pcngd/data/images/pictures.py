"""A data set's decoded images. Those of more than 8 bits are scaled by the range of the training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.data.copies import digests_of
from pcngd.data.images.cache import Cache
from pcngd.data.options import DataOptions
from pcngd.data.source import Encoded
from pcngd.errors import say

DEFAULT_SIDE = 64
DEEP_WHITE = 65535
TO_16_BITS = np.uint16(257)  # from 8


@dataclass(frozen=True)
class Pictures:
    pixels: np.ndarray  # of all images, in 8 bits
    is_deep: np.ndarray
    deep: np.ndarray  # the values of those that are

    @classmethod
    def read(cls, owner: Path, paths: Sequence[Path], options: DataOptions) -> "Pictures":
        side = options.image_size or DEFAULT_SIDE
        pixels, is_deep = Cache(owner, side).read(paths)
        is_deep &= not options.private  # the range would be a fact about the clients' data
        deep = np.empty((0, 3, side, side), np.float32)
        if is_deep.any():
            deep, _ = Cache(owner, side, deep=True).read(list(compress(paths, is_deep)))
        return cls(pixels, is_deep, deep)

    @classmethod
    def joined(cls, parts: Sequence["Pictures"]) -> "Pictures":
        """In memory."""
        return cls(*(np.concatenate([vars(part)[name] for part in parts]) for name in ("pixels", "is_deep", "deep")))

    def digests(self) -> np.ndarray:
        digests = digests_of(self.pixels).copy()
        digests[self.is_deep] = digests_of(self.deep)
        return digests

    def extremes(self, rows: np.ndarray) -> list[float]:
        """The least and the greatest value in the deep images among `rows`, if there are any."""
        places = np.flatnonzero(np.isin(np.flatnonzero(self.is_deep), rows))
        values = [extreme(self.deep[place]) for place in places for extreme in (np.min, np.max)]
        return [float(min(values)), float(max(values))] if values else []

    def scaled(self, extremes: list[float]) -> tuple[Encoded, dict[str, Any]]:
        """All images in 16 bits, from black at the least of `extremes` to white at the greatest."""
        limits = [min(extremes, default=0.0), max(extremes, default=float(DEEP_WHITE))]
        say(f"Images of more than 8 bits are scaled so that {limits[0]:g} is black and {limits[1]:g} is white.")
        places = self.is_deep.cumsum() - 1

        def encode(rows: np.ndarray) -> np.ndarray:
            images = self.pixels[rows] * TO_16_BITS
            is_deep = self.is_deep[rows]
            images[is_deep] = stretched(self.deep[places[rows[is_deep]]], limits)
            return images

        return Encoded(self.pixels.shape, encode, np.dtype(np.uint16)), {"range": limits}


def stretched(values: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """In 16 bits, from black at the first limit to white at the second."""
    black, white = limits
    shares = (values.astype(float) - black) / (white - black or 1)
    return np.rint(DEEP_WHITE * shares.clip(0, 1)).astype(np.uint16)
