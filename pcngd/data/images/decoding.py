"""From an image file to upright pixels of a given size."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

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
    deep: np.ndarray | None  # of a grey image with more than 8 bits: its own values, as floats in one channel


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
        image = ImageOps.exif_transpose(stored)
    deep = None
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image).astype(np.float32)
        if not np.isfinite(values).all():
            raise ValueError("some of its values are NaN or infinite")
        # Bilinear, since a bicubic filter overshoots the range.
        deep = np.asarray(Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR))[None]
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L").resize((width, height), Image.Resampling.BICUBIC)
    return Decoded(np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1), deep)
