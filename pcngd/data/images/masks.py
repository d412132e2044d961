"""Segmentation masks that lie among the images. Taken for examples, they would give the class away or dilute it."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from pcngd.data.wording import some_of
from pcngd.errors import BadInput

_MASK = r"(?:masks?|seg|segmentations?|gt|ground[_ -]?truth|labels?|annotations?)"
_IN_A_STEM = re.compile(rf"([_ .-]{_MASK})(?![a-z]).*|^({_MASK}[_ .-])", re.IGNORECASE)
_MASKS_FOLDER = re.compile(rf"(?:.*[_ -])?{_MASK}", re.IGNORECASE)
_IMAGES_FOLDER = re.compile(r"images?|imgs?|photos?", re.IGNORECASE)
FEWEST_PAIRS = 3


def check_for_masks(folder: Path, images: Mapping[Path, str]) -> None:
    """Refuses a folder in which, for some class, at least a quarter of the files are named after another one."""
    classes = set(images.values())
    if len(classes) == 2 and any(map(_IMAGES_FOLDER.fullmatch, classes)) and any(map(_MASKS_FOLDER.fullmatch, classes)):
        raise BadInput(
            f"{folder} holds {some_of(sorted(classes))}: images and their masks, not classes; "
            "put the images into a folder for each class, or list them with their labels for the Dataset ImageList."
        )
    namesakes = defaultdict(list)
    for path, label in images.items():
        between = path.parts[len(folder.parts) + 1 : -1]
        place = [name for name in between if not (_IMAGES_FOLDER.fullmatch(name) or _MASKS_FOLDER.fullmatch(name))]
        namesakes[label, *place, _IN_A_STEM.sub("", path.stem)].append(path)
    pairs = [paths for paths in namesakes.values() if len(paths) > 1]
    sizes = Counter(images.values())
    paired = Counter(images[paths[0]] for paths in pairs)
    if len(pairs) < FEWEST_PAIRS or all(4 * count < sizes[label] for label, count in paired.items()):
        return
    patterns = sorted({pattern for paths in pairs for pattern in _patterns(folder, paths)})
    kept = sum(not any(map(path.relative_to(folder).match, patterns)) for path in images)
    example = " and ".join(repr(str(path.relative_to(folder))) for path in pairs[0][:2])
    raise BadInput(
        f"the files in {folder} pair up by name, as {example} do, "
        f"so some may be masks and no examples; keep {kept:,} of the {len(images):,} with "
        f"--skip-images {shlex.quote(','.join(patterns))}, or all with --skip-images none."
    )


def _patterns(folder: Path, namesakes: list[Path]) -> list[str]:
    """Those that match the masks among these files."""
    patterns = []
    for path in namesakes:
        if path.parent.parent != folder and _MASKS_FOLDER.fullmatch(path.parent.name):
            patterns.append(f"*/{path.parent.name}/*")
        elif marked := _IN_A_STEM.search(path.stem):
            patterns.append(f"*{marked[1]}*" if marked[1] else f"{marked[2]}*")
    # Only their endings differ. A mask is seldom a JPEG file, and packs better than its image.
    mask = min(namesakes, key=lambda path: (path.suffix.lower() in (".jpg", ".jpeg"), path.stat().st_size))
    return patterns or [f"*{mask.suffix}"]
