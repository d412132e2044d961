"""From an image file to upright pixels of a given size."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pcngd.data.limits import MOST_PIXELS
from pcngd.errors import BadInput

# Pillow knows more, but hands some of them, such as EPS, to another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
THREADS = 4
FILES_AT_ONCE = 64
TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels, which is the limit"


class Decoded(NamedTuple):
    pixels: np.ndarray  # 8 bits. In a deep image, 65535 (or 1.0 among floats) became white
    deep: np.ndarray | None  # of an image with more than 8 bits: its own values, as floats in three channels


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def decode_all(paths: Sequence[Path], shape: tuple[int, ...]) -> Iterator[Decoded | BadInput]:
    """Each image at the `shape` (channels, height, width), or why it cannot be read."""

    def attempt(path: Path) -> Decoded | BadInput:
        try:
            return _decode(path, *shape)
        except Image.DecompressionBombError:
            cause = TOO_LARGE
        except UnidentifiedImageError:
            cause = f"it is damaged, or none of {', '.join(FORMATS)}"
        except Exception as error:  # a broken image can raise nearly anything
            cause = getattr(error, "strerror", None) or str(error)
        return BadInput(f"cannot read the image {path} ({cause}); replace or remove it.")

    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(paths), FILES_AT_ONCE):
            with warnings.catch_warnings(action="ignore"):  # about odd metadata, and sizes within our limit
                decoded = list(pool.map(attempt, paths[start : start + FILES_AT_ONCE]))
            yield from decoded


def _decode(path: Path, channels: int, height: int, width: int) -> Decoded:
    with Image.open(path, formats=FORMATS) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(TOO_LARGE)
        stored.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes much faster at a fraction of its size
        has_deep_colour = bool(re.search(r"'RGBA?;16[BLN]'", str(stored.tile)))
        image = ImageOps.exif_transpose(stored)
    values = None
    if has_deep_colour:
        values = (256 * np.asarray(image, np.float32) + _low_bytes(path))[..., :3]
    elif image.mode.startswith(("I", "F")):
        values = np.asarray(image).astype(np.float32)[..., None]
        if not np.isfinite(values).all():
            raise ValueError("some of its values are NaN or infinite")
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(values[..., 0] * np.float32(255 / white)).clip(0, 255).astype(np.uint8))
    deep = None
    if values is not None:
        # Bilinear, since a bicubic filter overshoots the range.
        planes = (Image.fromarray(plane) for plane in values.transpose(2, 0, 1))
        deep = np.stack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes])
        deep = np.broadcast_to(deep, (3, height, width))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L").resize((width, height), Image.Resampling.BICUBIC)
    return Decoded(np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1), deep)


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of a 16-bit colour. Told the opposite byte order, it gives the low one."""

    def swapped(mode: str) -> str:
        return mode[:-1] + {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[mode[-1]]

    with Image.open(path, formats=FORMATS) as stored:
        tiles: list[Any] = stored.tile
        for place, (*where, how) in enumerate(tiles):
            how = swapped(how) if isinstance(how, str) else (swapped(how[0]), *how[1:])
            tiles[place] = getattr(tiles[place], "_make", tuple)([*where, how])  # plain tuples before Pillow 11
        return np.asarray(ImageOps.exif_transpose(stored))
