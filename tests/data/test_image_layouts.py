"""Which files are examples, and what their classes and splits are: folders, domains, clients and lists."""

import struct
import zlib
from itertools import count

import numpy as np
import pytest
from PIL import Image
from small_tables import follow, refusal, run

from pcngd.data.new_inputs import new_inputs
from pcngd.data.options import DataOptions

pytestmark = pytest.mark.usefixtures("own_cache")
SMALL = "--image-size 4"
SEEDS = count()
# The folders above the classes, and the options that a run needs.
HOLDERS = {
    "ImageFolder": ([""], SMALL),
    "ClientFolder": (["a", "b"], SMALL),
    "DomainFolder": (["a", "b"], f"{SMALL} --algorithm ERM --test-domains b"),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "images"


def save(path, seed=None, dtype=np.uint8, values=(0, 256)):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(next(SEEDS) + 1000 if seed is None else seed)
    Image.fromarray(random.integers(*values, (4, 4)).astype(dtype)).save(path)


def fill(root, folders, each, name="{}.png"):
    for folder in folders:
        for number in range(each):
            save(root / folder / name.format(number))


def sizes(data):
    return [len(split.rows) for split in data.splits.values()]


@pytest.mark.parametrize(
    "layout",
    [
        ("training_set/{}", "validation_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "dev/{}", "TestData/{}"),
        ("{}/train", "{}/val", "{}/test"),
    ],
    ids=lambda layout: layout[0],
)
def test_folders_that_are_splits_are_no_classes(root, layout):
    for folder, each in zip(layout, (3, 1, 2), strict=True):
        fill(root, map(folder.format, ("cat", "dog")), each)
    data = run(root, SMALL, "ImageFolder")
    assert (data.names, sizes(data)) == (["cat", "dog"], [6, 2, 4])


def test_a_domain_may_have_splits_and_its_own_spelling(root):
    fill(root, ["a/train/Sea_Lion", "a/train/cat", "b/test/sea lion", "b/test/CAT"], 3)
    fill(root, ["a/val/sea lion", "a/val/cat"], 1)
    data = run(root, HOLDERS["DomainFolder"][1].replace("test-domains b", "train-domains a"), "DomainFolder")
    assert (sorted(data.names), sizes(data)) == (["cat", "sea lion"], [6, 2, 6])


def test_clients_may_spell_a_class_differently(root):
    fill(root, ["a/Cat", "a/dog", "b/cat", "b/dog", "c/cat"], 3)
    assert run(root, SMALL, "ClientFolder").names == ["cat", "dog"]


def test_folders_that_all_hold_the_same_folders_are_classes_only_if_the_user_says_so(root):
    fill(root, ["part1/cat", "part1/dog", "part2/cat", "part2/dog"], 2)
    message = refusal(root, SMALL, "ImageFolder")
    assert "DomainFolder" in message
    assert follow(root, message, SMALL, "ImageFolder").names == ["part1", "part2"]


@pytest.mark.parametrize(
    ("dataset", "image", "mask"),
    [
        ("ImageFolder", "{}.jpg", "{}.png"),
        ("ImageFolder", "images/{}.png", "masks/{}.png"),
        ("ClientFolder", "{}.png", "{}_mask.png"),
        ("DomainFolder", "{}.png", "mask_{}.png"),
    ],
)
def test_masks_are_refused_with_the_option_that_leaves_them_out(root, dataset, image, mask):
    holders, options = HOLDERS[dataset]
    folders = [f"{holder}/{name}".lstrip("/") for holder in holders for name in ("no_mask", "crack")]
    fill(root, folders, 3, image)
    fill(root, folders, 3, mask)
    message = refusal(root, options, dataset)
    assert "pair up by name" in message and "keep 6 of the 12" in message
    assert sum(sizes(follow(root, message, options, dataset))) == 6 * len(holders)
    assert sum(sizes(run(root, f"{options} --skip-images none --classes crack,no_mask", dataset))) == 12 * len(holders)


@pytest.mark.parametrize("dataset", HOLDERS)
def test_copied_images_stay_on_one_side(root, dataset):
    holders, options = HOLDERS[dataset]
    for holder in holders:
        for number in range(30):
            save(root / holder / "ab"[number % 2] / f"{number}.png", seed=number % 10)
    data = run(root, options, dataset)
    train, valid, test = ({x.tobytes() for x in split.inputs[split.rows]} for split in data.splits.values())
    assert valid and not train & valid
    if dataset == "DomainFolder":  # the user chose the test domain
        assert sum(data.copies["test"]) == 3 * len(train)
    else:
        assert test and not train & test


@pytest.mark.parametrize(
    ("dataset", "name", "dtype", "values"),
    [
        ("ImageFolder", "png", np.uint16, (20, 120)),
        ("ImageFolder", "tif", np.int32, (-1000, 400)),
        ("ClientFolder", "png", np.uint16, (0, 4096)),
        ("DomainFolder", "tif", np.float32, (3, 9)),
    ],
)
def test_deep_images_are_scaled_by_the_training_images_range(root, dataset, name, dtype, values):
    holders, options = HOLDERS[dataset]
    paths = [root / holder / label / f"{number}.{name}" for holder in holders for label in "ab" for number in range(3)]
    for path in paths:
        save(path, dtype=dtype, values=values)
    data = run(root, options, dataset)
    stored = np.stack([np.asarray(Image.open(path), float) for path in paths])
    trained = stored[data.splits["train"].rows]
    expected = 65535 * ((stored - trained.min()) / np.ptp(trained)).clip(0, 1)
    np.testing.assert_allclose(data.splits["train"].inputs[np.arange(len(paths))][:, 1], expected, atol=0.5)
    config = {"input_shape": data.shape, "preprocessing": data.preprocessing, "Dataset": dataset}
    ((_, new),) = new_inputs(root, config, DataOptions())
    np.testing.assert_allclose(new[:, 1], expected, atol=0.5)


def test_dim_16_bit_colour_keeps_its_low_bytes(root):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    values = np.random.default_rng(0).integers(600, size=(2, 4, 4, 3)).astype(">u2")
    for label, image in zip("ab", values, strict=True):  # Pillow cannot write these
        lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in image))
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + lines, b"IEND"]
        (root / label).mkdir(parents=True)
        (root / label / "x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    expected = 65535.0 * (values.transpose(0, 3, 1, 2) - values.min()) / np.ptp(values)
    np.testing.assert_allclose(run(root, SMALL, "ImageFolder").splits["train"].inputs[np.arange(2)], expected, atol=0.5)


LISTS = {
    "plain": ("", "{path} {label}"),
    "windows": ("", "{windows}\t{label}\r"),
    "table": ("width,file name,mask,kind\n", '0.5,"{path}",m.png,{label}'),
    "label first": ("Class;path\n", "{label};{path}"),
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_gives_the_data_of_the_folder_that_it_lists(root, form):
    header, line = LISTS[form]
    (root / "lists").mkdir(parents=True)
    for split, each in (("train", 3), ("val", 1), ("test", 2)):
        fill(root, [f"{split}/0", f"{split}/1"], each, "my photo {}.JPEG")
        paths = sorted(path.relative_to(root) for path in (root / split).rglob("*.JPEG"))
        lines = [line.format(path=path, windows="\\".join(path.parts), label=path.parent.name) for path in paths]
        (root / "lists" / f"Places_LT_{split}.txt").write_text(header + "\n".join(lines))
    assert run(root / "lists", SMALL, "ImageList").fingerprint == run(root, SMALL, "ImageFolder").fingerprint


def test_a_list_names_the_line_of_a_missing_image_and_takes_a_root(root, tmp_path):
    fill(root, ["x"], 6)
    (tmp_path / "list.txt").write_text("".join(f"x/{number}.png {number % 2}\n" for number in range(6)))
    assert "line 1, column 'path': there is no file" in refusal(tmp_path / "list.txt", SMALL, "ImageList")
    assert sizes(run(tmp_path / "list.txt", f"{SMALL} --image-root {root}", "ImageList")) == [2, 2, 2]
