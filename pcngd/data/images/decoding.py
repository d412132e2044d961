"""From an image file to upright 8-bit pixels of a given size."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pcngd.data.limits import MOST_PIXELS
from pcngd.errors import BadInput

# Pillow knows more, but hands some of them, such as EPS, to another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
THREADS, FILES_AT_ONCE = 4, 64
TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels, which is the limit"


def decode_all(paths: Sequence[Path], shape: tuple[int, ...]) -> Iterator[np.ndarray | BadInput]:
    """Each image as an array of `shape` (channels, height, width), or why it cannot be read."""

    def attempt(path: Path) -> np.ndarray | BadInput:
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


def _decode(path: Path, channels: int, height: int, width: int) -> np.ndarray:
    with Image.open(path, formats=FORMATS) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(TOO_LARGE)
        stored.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes much faster at a fraction of its size
        image = _in_8_bits(ImageOps.exif_transpose(stored))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L").resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not all from 0 to {white}, so its white is unknown")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
