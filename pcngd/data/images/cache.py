"""Decoded images on disk, so that each is decoded once and a set need not fit in memory.

A data set has one cache file for each image size: all the pixels, then a stamp for each image. Images of more than
8 bits have a second file, with their own values. A file is only ever replaced whole, so a run that is reading the old
one goes on undisturbed.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock
from tqdm import tqdm

from pcngd.data.images.decoding import decode_all
from pcngd.errors import BadInput, say

DECODING = f"3, Pillow {PIL.__version__}"  # raise the number when decoding.py gives other pixels
STAMP_BYTES = 16  # the last says whether the image is deep


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pcngd", "images")


@dataclass(frozen=True)
class Cache:
    """Of the `pixels` of some images, or of their `deep` values."""

    owner: Path  # the data set's folder or list
    side: int
    deep: bool = False

    @property
    def file(self) -> Path:
        name = hashlib.sha256(os.fsencode(self.owner.resolve())).hexdigest()[:16]
        return cache_folder() / f"{name}-{self.side}.{'deep' if self.deep else 'pixels'}"

    def read(self, paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
        """The images, mapped from disk as (n, 3, side, side), and whether each is deep."""
        stamps = list(map(self._stamp, paths))
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file.with_suffix(".lock")):
                images, known = self._open()
                if [stamp[:-1].tobytes() for stamp in known] != stamps:
                    self._rewrite(paths, stamps)
                    images, known = self._open()
        except OSError as error:
            raise BadInput(
                f"cannot keep {len(paths) * 3 * self.side**2 / 2**20:,.0f} MiB of decoded images in {self.file.parent} "
                f"({error.strerror}); make room, lower --image-size, or set XDG_CACHE_HOME to another folder."
            ) from None
        return images, known[:, -1].astype(bool)

    def _stamp(self, path: Path) -> bytes:
        """Changes with the file. The change time also tells of an edit that put the modification time back."""
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise BadInput(f"cannot read the image {path} ({cause}); replace or remove it.") from None
        facts = (DECODING, os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return hashlib.sha256(ascii(facts).encode()).digest()[: STAMP_BYTES - 1]

    def _open(self) -> tuple[np.ndarray, np.ndarray]:
        shape = (3, self.side, self.side)
        dtype = np.dtype(np.float32 if self.deep else np.uint8)
        size = prod(shape) * dtype.itemsize
        count, rest = divmod(self.file.stat().st_size if self.file.exists() else 0, size + STAMP_BYTES)
        if rest or not count:
            return np.empty((0, *shape), dtype), np.empty((0, STAMP_BYTES), np.uint8)
        images, stamps = np.split(np.asarray(np.memmap(self.file, np.uint8, "r")), [count * size])
        return images.view(dtype).reshape(count, *shape), stamps.reshape(count, STAMP_BYTES)

    def _rewrite(self, paths: Sequence[Path], stamps: list[bytes]) -> None:
        """Keeps the good images even if some are broken, so that mending those costs no second decoding."""
        old_images, old_stamps = self._open()
        known = {stamp[:-1].tobytes(): place for place, stamp in enumerate(old_stamps)}
        new = [path for path, stamp in zip(paths, stamps, strict=True) if stamp not in known]
        say(f"Decoding {len(new):,} new or changed images into {self.file}")
        decoded = decode_all(new, (3, self.side, self.side))
        written = []
        broken = []
        partial = self.file.with_suffix(".partial")  # one name, so that what a killed run left is overwritten
        try:
            with partial.open("wb") as file:
                for stamp in tqdm(stamps, unit="image", leave=False, disable=None):
                    if stamp in known:
                        file.write(old_images[known[stamp]].tobytes())
                        written.append(old_stamps[known[stamp]].tobytes())
                    elif isinstance(image := next(decoded), BadInput):
                        broken.append(str(image))
                    else:
                        file.write(np.asarray(image.deep if self.deep else image.pixels).tobytes())
                        written.append(stamp + bytes([image.deep is not None]))
                file.write(b"".join(written))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.file)
        finally:
            partial.unlink(missing_ok=True)
        if len(broken) > 10:
            broken[10:] = [f"{len(broken) - 10:,} more images are broken."]
        if broken:
            raise BadInput("\n".join(broken))
