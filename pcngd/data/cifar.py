"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from their Python archives."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock

from pcngd.data.download import RESTORE, download
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source
from pcngd.errors import BadInput
from pcngd.store.files import write_atomically

T = TypeVar("T")


def read_cifar10(options: DataOptions) -> Source:
    files = ["batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))]
    meta, test, *train = _locate(Path(options.DataFolder), "cifar-10-batches-py", files, "CIFAR10")
    names = _load(meta, lambda content: _names(content["label_names"]))
    return Source(names, _examples(train, "labels", len(names)), _examples([test], "labels", len(names)))


def read_cifar100(options: DataOptions) -> Source:
    meta, test, train = _locate(Path(options.DataFolder), "cifar-100-python", ["meta", "test", "train"], "CIFAR100")
    names, coarse = _load(meta, lambda content: [_names(content[f"{k}_label_names"]) for k in ("fine", "coarse")])
    pairs = _load(test, lambda content: set(zip(content["fine_labels"], content["coarse_labels"], strict=True)))
    superclasses = {name: sorted(f for f, c in pairs if c == number) for number, name in enumerate(coarse)}
    training, testing = (_examples([path], "fine_labels", len(names)) for path in (train, test))
    return Source(names, training, testing, superclasses=superclasses)


def _locate(root: Path, subfolder: str, files: list[str], name: str) -> list[Path]:
    lacking = None
    for folder in (root / subfolder, root):
        missing = [file for file in files if not (folder / file).is_file()]
        if not missing:
            return [folder / file for file in files]
        if len(missing) < len(files):
            lacking = lacking or folder / missing[0]
    import torchvision  # only now: it takes seconds

    published = getattr(torchvision.datasets, name)
    if lacking and not (root / published.filename).exists():
        raise BadInput(f"{lacking} is missing; {RESTORE}")
    _unpack(download(published.url, published.tgz_md5, root), root / subfolder, files)
    return [root / subfolder / file for file in files]


def _unpack(archive: Path, folder: Path, files: list[str]) -> None:
    """Writes only the files that we name, so the archive has no say in where they go."""
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / ".lock"), tarfile.open(archive) as tar:
            for member in tar:
                name = member.name.rpartition("/")[2]
                content = tar.extractfile(member) if member.isfile() and name in files else None
                if content is not None and not (folder / name).exists():
                    write_atomically(folder / name, content.read())
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise BadInput(
            f"cannot unpack {archive} ({error}); if it is damaged, delete it to download it again."
        ) from None


class ArraysOnly(pickle.Unpickler):
    """Admits what rebuilds a numpy array, and nothing that could run code. torchvision's reader admits all."""

    def find_class(self, module: str, name: str) -> Any:
        admitted = {
            ("numpy", "ndarray"): "named in an array's pickle, but never called",
            ("numpy", "dtype"): _plain_dtype,
            ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
            ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
                shape, order=order
            ),
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        found = admitted.get((module.replace("._core.", ".core."), name))
        if found is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is no array")
        return found


def _plain_dtype(code: bytes | str, *_: object) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_names([code])[0], copy=True)
    if dtype.kind not in "uif":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def _load(path: Path, take: Callable[[dict[str, Any]], T]) -> T:
    try:
        content = ArraysOnly(io.BytesIO(path.read_bytes()), encoding="bytes").load()
        return take(dict(zip(_names(content), content.values(), strict=True)))
    except Exception as error:  # a broken pickle can raise nearly anything
        raise BadInput(f"{path} is truncated or is no CIFAR file ({error}); {RESTORE}") from None


def _examples(paths: list[Path], key: str, classes: int) -> Examples:
    def take(content: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        labels = np.asarray(content[key], dtype=np.int64)
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"its labels are not all from 0 to {classes - 1}")
        return content["data"].reshape(len(labels), 3, 32, 32), labels

    images, labels = zip(*(_load(path, take) for path in paths), strict=True)
    return Examples.of(np.concatenate(images), np.concatenate(labels))


def _names(values: Any) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]
