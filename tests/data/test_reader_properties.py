"""A reader gives back what was written. Whatever else it is fed, it gives sound data or one refusal."""

import csv
import io
import json
import os
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from runs import data_options

from pcngd.data.prepare import prepare
from pcngd.errors import BadInput

QUICK = settings(max_examples=25, derandomize=True, deadline=None, database=None)
EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 6), st.binary(max_size=4)), min_size=1, max_size=3)
CELLS = ["1", "0", "2.5", "3,5", "1,234", "", " ", "NA", "a", "A", "é", '"', "1e999", "2024-01-31", "1:2", "#", "\0"]


@contextmanager
def folder_with(files):
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        for name, content in files.items():
            path = Path(scratch, "data", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield Path(scratch, "data")


def read(dataset, files, name="", **options):
    """The data, and the training inputs in the file's order."""
    with folder_with(files) as folder:
        data = prepare(data_options({"Dataset": dataset, "DataFolder": folder / name, **options}))
        return data, data.splits["train"].inputs[np.sort(data.splits["train"].rows)]


def assert_sound_or_refused(*arguments, **options):
    with suppress(BadInput):
        data, _ = read(*arguments, **options)
        json.dumps(data.preprocessing, allow_nan=False)
        assert len(data.names) > 1 and min(data.counts) > 0 and min(data.shape) > 0
        assert all(np.isfinite(split.inputs[split.rows]).all() for split in data.splits.values())


def edited(content, edits):
    for place, removed, added in edits:
        place %= len(content) + 1
        content = content[:place] + added + content[place + removed :]
    return content


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def npz(x, y):
    return saved(lambda file: np.savez(file, x_train=x, y_train=y, x_test=x, y_test=y))


@QUICK
@given(
    arrays.arrays(np.int64, st.tuples(st.integers(2, 9), st.integers(1, 3)), elements=st.integers(-(10**8), 10**8)),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "A title\n\n"]),
)
def test_a_table_in_any_dialect_gives_back_its_numbers(cents, separator, mark, encoding, quoting, title):
    text, labels = io.StringIO(), ['bon, "très"', "b;c"]
    rows = [[*(f"{c / 100:.2f}".replace(".", mark) for c in row), labels[n % 2]] for n, row in enumerate(cents)]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([[*"abc"[: cents.shape[1]], "y"], *rows])
    content = (title + text.getvalue()).encode(encoding)
    data, inputs = read("Table", {"train.csv": content, "test.csv": content})
    mean, std = (np.array([entry[key] for entry in data.preprocessing["table"]["columns"]]) for key in ("mean", "std"))
    assert data.names == (labels if len(cents) % 2 else labels[::-1])
    assert (np.abs(inputs * std + mean - cents / 100) <= 1e-6 * std).all()


@QUICK
@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=3), max_size=6),
    st.sampled_from(",;\t "),
    st.sampled_from([None, 0, 1, 3]),
)
def test_any_cells_give_sound_data_or_a_refusal(rows, separator, header_line):
    content = "\n".join(map(separator.join, rows)).encode()
    assert_sound_or_refused("Table", {"t.csv": content}, "t.csv", header_line=header_line)


@QUICK
@given(st.sampled_from([b'x,w,y\n1.5,"a",p\n2,a,q\n,b,p\n4,b,q\n', b"1 1:2 3:4\n-1 2:1\n1 3:1\n-1\n"]), EDITS)
def test_a_damaged_table_gives_sound_data_or_a_refusal(content, edits):
    assert_sound_or_refused("Table", {"train.txt": edited(content, edits), "test.txt": content})


@QUICK
@given(arrays.arrays(np.uint8, (2, 4, 4, 3)), st.sampled_from(["png", "bmp", "tiff", "ppm"]))
def test_lossless_images_give_back_their_pixels(pixels, kind):
    files = {f"{n}/x.{kind}": saved(lambda file, n=n: Image.fromarray(pixels[n]).save(file, kind)) for n in (0, 1)}
    assert np.array_equal(read("ImageFolder", files, image_size=4)[1], pixels.transpose(0, 3, 1, 2))


@QUICK
@given(st.sampled_from(["png", "jpeg", "gif", "tiff", "webp"]), EDITS)
def test_a_damaged_image_gives_sound_data_or_a_refusal(kind, edits):
    content = saved(lambda file: Image.linear_gradient("L").resize((9, 7)).save(file, kind))
    assert_sound_or_refused("ImageFolder", {"a/x.png": content, "b/x.png": edited(content, edits)}, image_size=4)


@QUICK
@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3)),
    st.sampled_from([[0, 1], [0, 1, 1], ["a", "b"], [0.5, 1], [np.nan, 1], [[0], [1]], []]),
)
def test_any_arrays_give_sound_data_or_a_refusal(x, y):
    assert_sound_or_refused("Arrays", {"a.npz": npz(x, y)}, "a.npz")


@QUICK
@given(EDITS)
def test_a_damaged_archive_gives_sound_data_or_a_refusal(edits):
    assert_sound_or_refused("Arrays", {"a.npz": edited(npz(np.eye(2), [0, 1]), edits)}, "a.npz")


def test_an_array_of_objects_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(BadInput, match="Python objects"):
        read("Arrays", {"a.npz": npz(np.eye(2), [Trap(), Trap()])}, "a.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("shape", "limit"), [((9, 100_001), "100,000"), ((9, 3, 2049, 2048), "2048×2048")])
def test_oversized_arrays_are_refused_from_their_header(shape, limit):
    def header_alone(file):
        with zipfile.ZipFile(file, "w") as archive, archive.open("x_train.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})

    with pytest.raises(BadInput, match=f"the limit is .*{limit}"):
        read("Arrays", {"a.npz": saved(header_alone)}, "a.npz")


def test_arrays_with_too_many_classes_are_refused():
    with pytest.raises(BadInput, match="50,001 classes"):
        read("Arrays", {"a.npz": npz(np.zeros(50_001), np.arange(50_001))}, "a.npz")
