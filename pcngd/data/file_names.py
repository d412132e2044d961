"""What the names of files and folders say: which to pass over, and which hold the splits."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice

# What operating systems and archivers leave behind, besides names that begin with a dot.
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
PACKED = (".gz", ".bz2", ".xz", ".zip")
SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "valid"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
SPLIT_ENDINGS = {".data": "train", ".tra": "train", ".trn": "train", ".tst": "test", ".tes": "test"}


def name_of(path: Path) -> str:
    """macOS stores accents apart from their letters. Bytes that are no text are spelled out."""
    return unicodedata.normalize("NFC", path.name).encode(errors="backslashreplace").decode()


def unpacked_name(path: Path) -> Path:
    name = Path(name_of(path))
    return name.with_suffix("") if name.suffix.lower() in PACKED else name


def words_in(name: str) -> list[str]:
    """In lower case: KDDTrain+.txt gives kdd, train and txt."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def visible(folder: Path) -> list[Path]:
    """In an order that no file system changes."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith((".", "~$"))]
    except OSError as error:
        raise BadInput(f"cannot read the folder {folder} ({error.strerror}); check its name and permissions.") from None
    return sorted((path for path in paths if path.name.lower() not in CLUTTER), key=name_of)


def split_in(name: str) -> str | None:
    """The split that a name speaks of, as do churn_train.csv, testset and adult.data."""
    for word in reversed(words_in(name)):
        if split := SPLIT_NAMES.get(re.sub("(set|data|images)$", "", word)):
            return split
    return SPLIT_ENDINGS.get(Path(name).suffix.lower())


def named_splits(paths: Sequence[Path]) -> dict[str, Path]:
    """The files or folders that hold the splits, the training split first."""
    by_name = {unpacked_name(path): path for path in reversed(paths)}  # a file wins over its packed copy
    lower_names = {str(name).lower(): path for name, path in by_name.items()}
    plain = {path: SPLIT_NAMES.get(name.stem.lower()) for name, path in by_name.items()}
    worded = {path: split_in(str(name)) for name, path in by_name.items()}
    for name, path in lower_names.items():  # joined words, as in kddtrain and kddtest, count only in a pair
        for word, split in SPLIT_NAMES.items():
            if split != "train" and "train" in name and (other := lower_names.get(name.replace("train", word))):
                worded |= {path: "train", other: split}
    found = {}
    for split in SPLITS:
        matches = [path for path in paths if plain.get(path) == split]
        matches = matches or [path for path in paths if worded.get(path) == split]
        if len(matches) > 1:
            raise BadInput(f"both {matches[0]} and {matches[1]} could be the {split} split; move one of them away.")
        if matches:
            found[split] = matches[0]
    return found


def split_files(place: Path, how: str) -> dict[str, Path]:
    """A single file is the training split. `how` says what is expected."""
    if os.path.isfile(place):
        return {"train": place}
    if not os.path.isdir(place):
        raise BadInput(f"there is no file or folder {place}; {how}.")
    files = [path for path in visible(place) if path.is_file()]
    paths = named_splits(files)
    if "train" not in paths:
        raise BadInput(f"{place} holds no train.* file; {how}.")
    ending = unpacked_name(paths["train"]).suffix
    used = set(map(unpacked_name, paths.values()))
    if unused := [
        path.name for path in files if unpacked_name(path).suffix == ending and unpacked_name(path) not in used
    ]:
        notice(f"{some_of(unused)} in {place} is not read; only the files for train, val and test are.")
    return paths
