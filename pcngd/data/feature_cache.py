"""A frozen network's features on disk, filed under each image's content, so that every split and replica shares them.

A network has a folder of small files, each written whole: an interrupted pass keeps most of its work.
"""

import hashlib
import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from pcngd.data.images.cache import cache_folder
from pcngd.data.source import Examples, blocks
from pcngd.errors import BadInput, notice, say
from pcngd.store.files import write_atomically

IMAGES_IN_A_FILE = 512
KEY_BYTES = 16


def features_of(examples: Examples, network: str, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`compute` takes rows of the inputs. `network` is a name that changes with all else that features depend on."""
    folder = cache_folder().with_name("features") / network
    keys = [_key(image) for block in blocks(examples) for image in block]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            known = _read(folder, set(keys))
            new = {key: row for key, row in zip(keys, examples.rows, strict=True) if key not in known}
            if new:
                say(f"Computing the features of {len(new):,} images into {folder}")
                _add(folder, new, compute, known)
    except OSError as error:
        raise BadInput(
            f"cannot keep features in {folder} ({error.strerror}); make room, or set XDG_CACHE_HOME to another folder."
        ) from None
    return np.stack([known[key] for key in keys])


def _key(image: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()[:KEY_BYTES]


def _read(folder: Path, wanted: set[bytes]) -> dict[bytes, np.ndarray]:
    known: dict[bytes, np.ndarray] = {}
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as stored:
                keys = [key.tobytes() for key in stored["keys"]]
                if not wanted.isdisjoint(keys):
                    known.update(zip(keys, stored["features"], strict=True))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            notice(f"{path} is damaged, and its features are computed again.")
            path.unlink()
    return known


def _add(
    folder: Path, new: dict[bytes, int], compute: Callable[[np.ndarray], np.ndarray], known: dict[bytes, np.ndarray]
) -> None:
    waiting = list(new)
    with tqdm(total=len(new), unit="image", leave=False, disable=None) as progress:
        for start in range(0, len(waiting), IMAGES_IN_A_FILE):
            keys = waiting[start : start + IMAGES_IN_A_FILE]
            features = compute(np.array([new[key] for key in keys]))
            packed = io.BytesIO()
            np.savez(packed, keys=np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES), features=features)
            write_atomically(folder / f"{keys[0].hex()}.npz", packed.getbuffer())
            known.update(zip(keys, features, strict=True))
            progress.update(len(keys))
