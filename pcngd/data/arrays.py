"""A user's own arrays, from one `.npz` file."""

import zipfile
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from pcngd.data.classes import warn_of_strays
from pcngd.data.copies import digests_of
from pcngd.data.file_names import SPLITS, split_in, words_in
from pcngd.data.limits import LONGEST_SIDE, check_classes, check_columns
from pcngd.data.options import DataOptions
from pcngd.data.signatures import format_of
from pcngd.data.source import UNKNOWN, Examples, Source
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

HOW = "save it with numpy.savez(path, x_train=…, y_train=…, x_test=…, y_test=…)"
NO_CLASS = -100  # as in torch
ROLES = {
    **dict.fromkeys(["x", "images", "inputs", "features", "data"], "x"),
    **dict.fromkeys(["y", "labels", "label", "targets"], "y"),
    **dict.fromkeys(["domain", "domains"], "domain"),
}


def read(options: DataOptions) -> Source:
    path = Path(options.DataFolder)
    arrays = _load(path)
    _check_keys(arrays, path, [] if "x_valid" in arrays else ["test"])
    return source_from(arrays, path, options.classes)


def source_from(arrays: dict[str, np.ndarray], path: Path | str, classes: str | None = None) -> Source:
    """`path` says where they came from. With `classes`, that option alone decides which labels count."""
    inputs, labels = _checked(arrays, path)
    if _channels_come_last(inputs["train"]):
        notice(f"x_train has shape {inputs['train'].shape}: read as images with their channels last.")
        inputs = {split: np.moveaxis(x, -1, 1) for split, x in inputs.items()}
    kept = {
        split: np.arange(len(y)) if classes else _labelled(y, f"y_{split} in {path}") for split, y in labels.items()
    }
    names = np.unique(np.concatenate([labels[split][rows] for split, rows in kept.items()]))
    check_classes(len(names), str(path), "give each example its class, not a measurement")
    types = [x.dtype for x in inputs.values()]
    # A copy may have been saved with less precision.
    compared = min(types) if types[0].kind == "f" else np.result_type(*types)
    examples = {}
    for split, rows in kept.items():
        digests = digests_of(example.astype(compared, copy=False) for example in inputs[split])
        numbers = np.searchsorted(names, labels[split][rows])
        examples[split] = Examples(inputs[split], rows, numbers, digests=digests[rows])
    source = Source([str(name) for name in names], examples["train"], examples.get("test"), examples.get("valid"))
    warn_of_strays(source.names, source.train.labels, lambda at: f"y_train[{kept['train'][at]}] of {path}", classes)
    has_domains = any(f"domain_{split}" in arrays for split in inputs)
    return _with_domains(source, examples, arrays, path) if has_domains else source


def read_splits(path: Path) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], int]:
    """A client's inputs and labels by split, and how many lack a label. Plain `x` and `y` are for training."""
    arrays = {{"x": "x_train", "y": "y_train"}.get(key, key): array for key, array in _load(path).items()}
    arrays = {key: array for key, array in arrays.items() if array.size or key.endswith("train")}
    _check_keys(arrays, path, [])
    inputs, labels = _checked(arrays, path)
    if len({x.dtype for x in inputs.values()}) > 1:
        raise BadInput(f"the splits of {path} hold different types of numbers; save them alike.")
    inputs = {split: np.moveaxis(x, -1, 1) if _channels_come_last(x) else x for split, x in inputs.items()}
    kept = {split: _has_label(y) for split, y in labels.items()}
    found = {split: (inputs[split][rows], labels[split][rows]) for split, rows in kept.items()}
    return found, sum(int((~rows).sum()) for rows in kept.values())


def _check_keys(arrays: dict[str, np.ndarray], path: Path, needed: list[str]) -> None:
    """The training split, the `needed` ones, and any that is there in part must have both inputs and labels."""
    for split in SPLITS:
        missing = [key for key in (f"x_{split}", f"y_{split}") if key not in arrays]
        if len(missing) == 1 or (missing and split in ("train", *needed)):
            with zipfile.ZipFile(path) as archive:
                held = [name.removesuffix(".npy") for name in archive.namelist()]
            raise BadInput(f"{path} lacks {missing[0]} (it holds {some_of(held, 12) or 'nothing'}); {HOW}.")


def _usual_key(key: str) -> str | None:
    """x_valid for X_val or val_images, and so on. None for an array that is not read."""
    role = next((ROLES[word] for word in words_in(key) if word in ROLES), None)
    if role is None or len(words_in(key)) > 2 or any(map(str.isdigit, key)):
        return None
    if len(words_in(key)) == 1:
        return role
    return split_in(key) and f"{role}_{split_in(key)}"


def _checked(arrays: dict[str, np.ndarray], path: Path | str) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The inputs and the labels, by split."""
    splits = [split for split in ("train", "test", "valid") if f"x_{split}" in arrays]
    inputs = {split: _inputs(arrays[f"x_{split}"], f"x_{split} in {path}") for split in splits}
    labels = {split: _labels(arrays[f"y_{split}"], f"y_{split} in {path}") for split in splits}
    for split in splits:
        x = inputs[split]
        y = labels[split]
        if len(x) != len(y):
            raise BadInput(f"{path} has {len(x)} rows in x_{split} and {len(y)} in y_{split}; give one label for each.")
        if x.shape[1:] != inputs["train"].shape[1:] or (x.dtype.kind == "f") != (inputs["train"].dtype.kind == "f"):
            kinds = [f"{part.dtype} of shape {part.shape[1:]}" for part in (x, inputs["train"])]
            raise BadInput(f"examples in x_{split} are {kinds[0]}, and in x_train {kinds[1]}; save them alike.")
        if y.dtype.kind != labels["train"].dtype.kind:
            raise BadInput(f"one of y_train and y_{split} in {path} holds text and the other numbers; save them alike.")
    return inputs, labels


def _has_label(y: np.ndarray) -> np.ndarray:
    """Among text, numpy and pandas write a missing label as nan or <NA>."""
    return ~np.isin(y, ["nan", "<NA>", str(NO_CLASS)] if y.dtype.kind == "U" else [NO_CLASS])


def _labelled(y: np.ndarray, what: str) -> np.ndarray:
    """The rows that have a class."""
    rows = np.flatnonzero(_has_label(y))
    if not len(rows):
        raise BadInput(f"every label of {what} is NaN or {NO_CLASS}, which is no class; give the real labels.")
    if len(rows) < len(y):
        notice(
            f"{len(y) - len(rows):,} labels of {what} are NaN or {NO_CLASS}; their examples are left out.", "warning"
        )
    return rows


def _with_domains(
    source: Source, splits: dict[str, Examples], arrays: dict[str, np.ndarray], path: Path | str
) -> Source:
    """All splits in one array, since a domain may have rows in several."""
    written = {}
    for split, examples in splits.items():
        key = f"domain_{split}"
        if key in arrays:
            written[split] = _domains(arrays[key], len(examples.inputs), f"{key} in {path}")[examples.rows]
        elif split == "valid":
            notice(f"{path} has no domain_valid, so all of x_valid is taken to be from the training domains.")
        else:
            raise BadInput(f"{path} has domains but lacks {key}; save both domain_train and domain_test, or neither.")
    if len({domains.dtype.kind == "U" for domains in written.values()}) > 1:
        raise BadInput(f"some domains in {path} are text and others numbers; save them alike.")
    found = np.unique(np.concatenate(list(written.values())))
    groups = [
        np.searchsorted(found, written[split]) if split in written else np.full(len(examples.rows), UNKNOWN)
        for split, examples in splits.items()
    ]
    inputs = np.concatenate([part.inputs[part.rows] for part in splits.values()])
    labels = np.concatenate([part.labels for part in splits.values()])
    sizes = {split: len(examples.rows) for split, examples in splits.items()}
    digests = np.concatenate([np.asarray(part.digests) for part in splits.values()])
    whole = Source.of_parts(source.names, Examples.of(inputs, labels, np.concatenate(groups), digests), sizes)
    names = [str(name).removesuffix(".0") if found.dtype.kind == "f" else str(name) for name in found]
    return replace(whole, group_names=names)


def _domains(domains: np.ndarray, count: int, what: str) -> np.ndarray:
    if domains.shape not in ((count,), (count, 1)):
        raise BadInput(f"{what} has shape {domains.shape} for {count} examples; give one domain for each.")
    kind = domains.dtype.kind
    if kind not in "US" and (kind not in "fiub" or not np.isfinite(domains).all()):
        raise BadInput(f"{what} holds values that are neither finite numbers nor text; give each example its domain.")
    return (np.char.decode(domains, "utf-8", "replace") if kind == "S" else domains).reshape(count)


def _load(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise BadInput(f"for Arrays, DataFolder must be a .npz file, and there is no file {path}; {HOW}.")
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            form = format_of(file.read(2**10))
        raise BadInput(f"{path} is {form or 'truncated, or is no .npz file'}; {HOW}.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys: dict[str, str] = {}
            for key in sorted(archive, key=lambda key: key != _usual_key(key)):
                if usual := _usual_key(key):
                    keys.setdefault(usual, key)
            for key in keys.values():
                _check_size(archive.zip, key, f"{key} in {path}")
            if keys and (unread := [key for key in archive if key not in keys.values()]):
                notice(f"{path} also holds {some_of(unread)}, which is not used.")
            return {usual: np.asarray(archive[key]) for usual, key in keys.items()}
    except BadInput:
        raise
    except MemoryError:
        raise BadInput(f"{path} is too large for this machine's memory; save fewer or smaller examples.") from None
    except Exception as error:  # a broken archive can raise nearly anything
        if "allow_pickle" in str(error):
            raise BadInput(
                f"{path} holds Python objects, which could run code when loaded; "
                "save text labels with .astype(str), and inputs with .astype(float)."
            ) from None
        raise BadInput(f"{path} is damaged ({error}); {HOW}.") from None


def _check_size(archive: zipfile.ZipFile, key: str, what: str) -> None:
    """From the array's header, before its content is unpacked."""
    with archive.open(f"{key}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)[0]
    if len(shape) == 2:
        check_columns(shape[1], what)
    if prod(shape[1:]) > 3 * LONGEST_SIDE**2:
        raise BadInput(
            f"{what} has examples of shape {shape[1:]}, and the limit is the size of a colour image of "
            f"{LONGEST_SIDE}×{LONGEST_SIDE}; scale them down."
        )


def read_new(path: Path) -> np.ndarray:
    """Inputs to predict on, arranged as `read` arranges them: a `.npy` file, or `x` or `x_test` in a `.npz` file."""
    if path.suffix.lower() == ".npz":
        arrays = _load(path)
        x = arrays.get("x", arrays.get("x_test"))
        if x is None:
            raise BadInput(f"{path} holds neither x nor x_test; save the inputs with numpy.savez(path, x=…).")
    else:
        try:
            x = np.lib.format.open_memmap(path, mode="r")  # refuses Python objects
        except Exception as error:  # a broken header can raise nearly anything
            raise BadInput(f"{path} is no array of numbers ({error}); save it with numpy.save.") from None
    x = _inputs(x, str(path))
    return np.moveaxis(x, -1, 1) if _channels_come_last(x) else x


def _inputs(x: np.ndarray, what: str) -> np.ndarray:
    if x.dtype.kind not in "fiub" or not 1 <= x.ndim <= 4 or x.size == 0:
        raise BadInput(f"{what} is {x.dtype} of shape {x.shape}; give numbers, with one row or image for each example.")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))[0]
        raise BadInput(f"{what} has NaN or infinity in row {row}; fill or remove such values.")
    x = x.astype(x.dtype.newbyteorder("="), copy=False)
    return x[:, None] if x.ndim in (1, 3) else x


def _labels(y: np.ndarray, what: str) -> np.ndarray:
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim != 1:
        raise BadInput(f"{what} has shape {y.shape}; give one label for each example (for one-hot rows, their argmax).")
    if y.dtype.kind in "US":
        return np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
    y = np.where(np.isnan(y), NO_CLASS, y) if y.dtype.kind == "f" else y
    if y.dtype.kind not in "fiub" or not (np.isfinite(y) & (y == np.round(y.astype(float)))).all():
        raise BadInput(f"{what} holds labels that are neither whole numbers nor text; give each example its class.")
    return y.astype(np.int64)


def _channels_come_last(x: np.ndarray) -> bool:
    """Pixels as image libraries hold them. Floats are never rearranged."""
    return x.ndim == 4 and x.dtype.kind != "f" and x.shape[-1] in (1, 3, 4) and x.shape[1] > 4
