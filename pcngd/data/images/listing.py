"""Finding the images in a folder, in an order that no file system changes."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from pcngd.data.images.decoding import SUFFIXES
from pcngd.errors import BadInput

# What operating systems and archivers leave behind, besides names that begin with a dot.
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def name_of(path: Path) -> str:
    """macOS stores accents apart from their letters. Bytes that are no text are spelled out."""
    return unicodedata.normalize("NFC", path.name).encode(errors="backslashreplace").decode()


def visible(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise BadInput(f"cannot read the folder {folder} ({error.strerror}); check its name and permissions.") from None
    return sorted((path for path in paths if path.name.lower() not in CLUTTER), key=name_of)


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in a circle."""
    real = folder.resolve()
    for path in [] if real in above else visible(folder):
        if path.is_dir():
            yield from files_below(path, (*above, real))
        else:
            yield path


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES
