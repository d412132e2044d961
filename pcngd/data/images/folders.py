"""Finding the images in a folder, with the class and the split of each."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pcngd.data.classes import classes_option
from pcngd.data.file_names import SPLIT_NAMES, SPLITS, name_of, named_splits, split_in, visible
from pcngd.data.images.decoding import FORMATS, is_image
from pcngd.data.images.masks import check_for_masks
from pcngd.data.limits import check_classes
from pcngd.data.options import DataOptions
from pcngd.data.wording import some_of
from pcngd.errors import BadInput

Labelled = dict[Path, str]  # each image's class


class Folders:
    """Lists folders of images, and keeps what it passed over."""

    def __init__(self, options: DataOptions, how: str) -> None:
        """`how` says which layout is expected."""
        self.options = options
        self.how = how
        self.skipped: list[Path] = []

    def entries(self, folder: Path) -> list[Path]:
        results = Path(self.options.results).resolve()  # a report's figures are no class
        return [path for path in visible(folder) if not path.is_dir() or path.resolve() != results]

    def remarks(self) -> list[str]:
        if not self.skipped:
            return []
        return [f"skipped, as no image in a class's folder: {some_of(list(map(str, self.skipped)))}."]

    def splits(self, root: Path, needs_train: bool = True) -> dict[str, Labelled]:
        """Of `<class>/`, `<split>/<class>/` or `<class>/<split>/`."""
        if split_folders := self._split_folders(root, needs_train):
            return {split: self._classes(folder) for split, folder in split_folders.items()}
        images = self._classes(root)
        inner = {path: path.parent.parts[len(root.parts) + 1 :][:1] for path in images}
        inner_splits = {folder: split_in(folder[0]) for folder in set(inner.values()) if folder}
        if "train" in inner_splits.values() and all(map(inner_splits.get, inner.values())):
            return {
                split: {path: label for path, label in images.items() if inner_splits[inner[path]] == split}
                for split in SPLITS
                if split in inner_splits.values()
            }
        self._check_depth(root, {(images[path], folder) for path, folder in inner.items()})
        return {"train": images}

    def _split_folders(self, root: Path, needs_train: bool) -> dict[str, Path]:
        entries = self.entries(root)
        named = [path for path in entries if path.is_dir() and split_in(path.name)]
        # Beside `car` and `plane`, a folder `train` that holds images is a class, and so is `test_tube`.
        with_classes = [path for path in named if sum(inner.is_dir() for inner in visible(path)) > 1]
        plain = [path for path in named if path.name.lower() in SPLIT_NAMES]
        nested = [path for path in named if holds_only_folders(path)]
        if not (with_classes or set(plain) & set(nested) or len(nested) > 1 or len(plain) == len(entries) > 1):
            return {}
        folders = named_splits([path for path in named if path in with_classes + plain + nested])
        if needs_train and "train" not in folders:
            raise BadInput(
                f"{next(iter(folders.values()))} looks like a split, but there is no train/ beside it; {self.how}."
            )
        if "test" in folders and not any(path.is_dir() for path in visible(folders["test"])):
            del folders["test"]  # it has no labels
        self.skipped += [path for path in entries if path not in folders.values()]
        # An archive often unpacks into a folder of its own name.
        return {
            split: path / path.name if visible(path) == [path / path.name] else path for split, path in folders.items()
        }

    def _classes(self, split: Path) -> Labelled:
        entries = self.entries(split)
        check_classes(sum(path.is_dir() for path in entries), str(split), self.how)
        images: Labelled = {}
        for entry in entries:
            files = list(files_below(entry)) if entry.is_dir() else []
            images |= dict.fromkeys(filter(is_image, files), name_of(entry))
            self.skipped += [path for path in files or [entry] if path not in images]
        if not images:
            endings = Counter(path.suffix for path in self.skipped if path.suffix and not is_image(path))
            if endings and not any(map(is_image, self.skipped)):
                raise BadInput(
                    f"{split} holds {endings.most_common(1)[0][0]} files, and no image in a format that is read "
                    f"({', '.join(FORMATS)}); {self.how}."
                )
            raise BadInput(f"{split} has no folder with images in it; {self.how}.")
        if self.options.skip_images is None:
            check_for_masks(split, images)
            return images
        patterns = [pattern.strip() for pattern in self.options.skip_images.split(",") if pattern.strip(" ./")]
        images = {
            path: label for path, label in images.items() if not any(map(path.relative_to(split).match, patterns))
        }
        if not images:
            raise BadInput(f"--skip-images leaves no image in {split}; give a narrower pattern.")
        return images

    def _check_depth(self, root: Path, folders: set[tuple[str, tuple[str, ...]]]) -> None:
        """`folders` pairs each class with the folders in it. Where all have the same, those may be the classes."""
        outer = sorted({label for label, _ in folders})
        inner = sorted({folder for _, folder in folders})
        have_the_same = min(len(outer), len(inner)) > 1 and all(inner) and len(folders) == len(outer) * len(inner)
        if have_the_same and self.options.classes is None:
            raise BadInput(
                f"in {root}, the folders {some_of(outer)} each hold {some_of([name for (name,) in inner])}, so they "
                "may be no classes; if they are splits, call them train, val and test; if they are domains, use the "
                f"Dataset DomainFolder; if they are the classes, give {classes_option([[n] for n in outer], outer)}."
            )


def holds_only_folders(folder: Path) -> bool:
    """Files that are no images do not count."""
    entries = visible(folder)
    return not any(map(is_image, entries)) and any(path.is_dir() for path in entries)


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in a circle."""
    real = folder.resolve()
    if real in above:
        return
    for path in visible(folder):
        if path.is_dir():
            yield from files_below(path, (*above, real))
        else:
            yield path
