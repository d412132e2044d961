"""Decoded images on disk, so that each is decoded once and a set need not fit in memory.

A folder has one cache file for each image size: all the pixels, then a stamp for each image. The file is only ever
replaced whole, so a run that is reading the old one goes on undisturbed.
"""

import hashlib
import os
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock
from tqdm import tqdm

from pcngd.data.images.decoding import decode_all
from pcngd.errors import BadInput, say

DECODING = f"1, Pillow {PIL.__version__}"  # raise the number when decoding.py gives other pixels
STAMP_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pcngd", "images")


def cached_pixels(root: Path, paths: Sequence[Path], side: int) -> np.ndarray:
    """The images, mapped from disk as (n, 3, side, side)."""
    shape, stamps = (3, side, side), [_stamp(path, root) for path in paths]
    cache = cache_folder() / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]}-{side}.pixels"
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache.with_suffix(".lock")):
            pixels, known = _open(cache, shape)
            if known != stamps:
                _rewrite(cache, paths, stamps, dict(zip(known, pixels, strict=True)), shape)
                pixels, _ = _open(cache, shape)
    except OSError as error:
        raise BadInput(
            f"cannot keep {len(paths) * prod(shape) / 2**20:,.0f} MiB of decoded images in {cache.parent} "
            f"({error.strerror}); make room, lower --image-size, or set XDG_CACHE_HOME to another folder."
        ) from None
    return pixels


def _stamp(path: Path, root: Path) -> bytes:
    """Changes with the file. The change time also tells of an edit that put the modification time back."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"cannot read the image {path} ({error.strerror}); replace or remove it.") from None
    facts = (DECODING, path.parts[len(root.parts) :], status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).digest()[:STAMP_BYTES]


def _open(cache: Path, shape: tuple[int, ...]) -> tuple[np.ndarray, list[bytes]]:
    count, rest = divmod(cache.stat().st_size if cache.exists() else 0, prod(shape) + STAMP_BYTES)
    if rest or not count:
        return np.empty((0, *shape), np.uint8), []
    pixels, stamps = np.split(np.asarray(np.memmap(cache, np.uint8, "r")), [count * prod(shape)])
    return pixels.reshape(count, *shape), [stamp.tobytes() for stamp in stamps.reshape(count, STAMP_BYTES)]


def _rewrite(
    cache: Path, paths: Sequence[Path], stamps: list[bytes], known: dict[bytes, np.ndarray], shape: tuple[int, ...]
) -> None:
    """Keeps the good images even if some are broken, so that mending those costs no second decoding."""
    new = [path for path, stamp in zip(paths, stamps, strict=True) if stamp not in known]
    say(f"Decoding {len(new):,} new or changed images into {cache}")
    decoded = decode_all(new, shape)
    written, broken = [], []
    partial = cache.with_suffix(".partial")  # one name, so that what a killed run left is overwritten
    try:
        with partial.open("wb") as file:
            for stamp in tqdm(stamps, unit="image", leave=False, disable=None):
                pixels = known[stamp] if stamp in known else next(decoded)
                if isinstance(pixels, BadInput):
                    broken.append(str(pixels))
                else:
                    file.write(pixels.tobytes())
                    written.append(stamp)
            file.write(b"".join(written))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(cache)
    finally:
        partial.unlink(missing_ok=True)
    if broken:
        more = [f"{len(broken) - 10:,} more images are broken."] if len(broken) > 10 else []
        raise BadInput("\n".join([*broken[:10], *more]))
