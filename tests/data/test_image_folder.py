import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from runs import data_options

import CodeBlocks
import MainBlock
from pcngd.data import images, on_device
from pcngd.data.images import cache, decoding
from pcngd.errors import BadInput

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names, decode = [], decoding._decode
    monkeypatch.setattr(decoding, "_decode", lambda path, *shape: names.append(path.name) or decode(path, *shape))
    return names


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (5, 7), 90)).save(path, **options)


def fill(root, count=3):
    random = np.random.default_rng(0)
    for name in ("cat", "dog"):
        for number in range(count):
            save(root / name / f"{name}{number}.bmp", Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)))


def read(root, side=8):
    return images.read(data_options({"Dataset": "ImageFolder", "DataFolder": root, "image_size": side}))


def palette_image():
    image = Image.new("P", (9, 9), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.PNG", Image.new("L", (3, 40), 70), (70, 70, 70)),
        ("bits.bmp", Image.new("1", (9, 9), 1), (255, 255, 255)),
        ("palette.gif", palette_image(), (10, 200, 30)),
        ("clear.png", Image.new("RGBA", (9, 9), (200, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (9, 9), (0, 128)), (127, 127, 127)),
        ("print.JpEg", Image.new("CMYK", (300, 200), (255, 0, 0, 0)), (0, 255, 255)),
        ("deep.png", Image.new("I;16", (9, 9), 257 * 100), (100, 100, 100)),
        ("deep.tiff", Image.new("I;16B", (9, 9), 257 * 100), (100, 100, 100)),
        ("float.tif", Image.new("F", (9, 9), 0.2), (51, 51, 51)),
    ],
)
def test_every_kind_of_image_keeps_its_colour(root, name, image, colour):
    save(root / "a" / name, image)
    pixels = read(root).train.inputs
    assert pixels.shape == (1, 3, 8, 8)
    assert np.abs(pixels[0].transpose(1, 2, 0) - np.array(colour)).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_rotated_photo_is_turned_upright(root, suffix):
    upright, exif = np.arange(64, dtype=np.uint8).reshape(8, 8), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    save(root / "a" / f"turned.{suffix}", Image.fromarray(np.rot90(upright)), exif=exif)
    assert np.array_equal(read(root).train.inputs[0, 0], upright)


def test_hidden_things_are_no_classes_and_other_files_get_a_notice(root, capsys):
    fill(root)
    for path in (".git/x.png", "__MACOSX/cat/x.png", "cat/.ipynb_checkpoints/x.png", "cat/._x.png", "dog/more/x.png"):
        save(root / path)
    (root / "cat" / "photo.heic").touch()
    (root / "cat" / "loop").symlink_to(root / "cat")
    source = read(root)
    assert (source.names, source.train.labels.tolist()) == (["cat", "dog"], [0] * 3 + [1] * 4)
    assert "photo.heic" in capsys.readouterr().err


def test_a_class_missing_from_one_split_shifts_no_label(root):
    for path in ("Train/ant", "Train/bee", "Train/café", "test/ant", "test/cafe\u0301", "val/bee"):
        save(root / path / "x.png")
    source = read(root)
    assert source.names == ["ant", "bee", "café"]
    assert [split.labels.tolist() for split in (source.train, source.valid, source.test)] == [[0, 1, 2], [1], [0, 2]]


def test_results_inside_the_image_folder_are_no_class(root, monkeypatch):
    fill(root)
    save(root / "Results" / "report" / "recall.png")
    monkeypatch.chdir(root)
    assert read(".").names == ["cat", "dog"]


def test_a_class_may_be_called_train(root):
    for name in ("car", "train"):
        save(root / name / "x.png")
    assert read(root).names == ["car", "train"]


def test_broken_images_are_named_and_mending_them_decodes_no_other(root, decoded):
    fill(root)
    whole = (root / "cat" / "cat0.bmp").read_bytes()
    (root / "cat" / "cat0.bmp").write_bytes(whole[:100])
    (root / "dog" / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    with pytest.raises(BadInput, match=r"(?s)cat0\.bmp.*script\.jpg \(it is damaged, or none of"):
        read(root)
    (root / "cat" / "cat0.bmp").write_bytes(whole)
    (root / "dog" / "script.jpg").unlink()
    decoded.clear()
    assert (len(read(root).train.rows), decoded) == (6, ["cat0.bmp"])


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(root, side):
    fill(root, 1)
    (root / "cat" / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(BadInput, match=r"huge\.pgm .*150,000,000 pixels"):
        read(root)


def test_the_cache_decodes_once_and_notices_an_edit_that_keeps_size_and_date(root, decoded):
    fill(root)
    files = set(root.rglob("*"))
    before = read(root).train.inputs
    read(root)
    assert len(decoded) == 6
    edited, status = root / "cat" / "cat1.bmp", (root / "cat" / "cat1.bmp").stat()
    shutil.copyfile(root / "dog" / "dog2.bmp", edited)
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read(root).train.inputs
    assert decoded[6:] == ["cat1.bmp"]
    assert np.array_equal(after, before[[0, 5, 2, 3, 4, 5]])
    assert not np.array_equal(after, before)  # a run that began earlier keeps its pixels
    assert set(root.rglob("*")) == files


def test_runs_that_start_together_share_one_decoding(root, decoded):
    fill(root, 20)
    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(read, [root] * 4))
    assert len(decoded) == 40
    assert all(np.array_equal(source.train.inputs, sources[0].train.inputs) for source in sources)


def test_what_a_killed_run_left_in_the_cache_does_no_harm(root):
    fill(root)
    expected = np.array(read(root).train.inputs)
    (file,) = cache.cache_folder().glob("*.pixels")
    file.with_suffix(".partial").write_bytes(b"half")
    file.write_bytes(file.read_bytes()[:500])
    assert np.array_equal(read(root).train.inputs, expected)
    assert not file.with_suffix(".partial").exists()


def test_a_cache_that_cannot_be_written_is_refused_with_the_way_out(root, tmp_path):
    fill(root, 1)
    (tmp_path / "cache").touch()
    with pytest.raises(BadInput, match="XDG_CACHE_HOME"):
        read(root)


@pytest.mark.parametrize("rule", ["PCNSGD+O", "PCNGD"])
def test_training_from_disk_gives_the_same_weights(root, tmp_path, monkeypatch, capsys, rule):
    def trained(results):
        arguments = f"1 {results} ImageFolder CNN {root} 0.1 4 0 0 --image-size 8 --steps 3 --seed 1 --wandb off"
        assert MainBlock.main([*arguments.split(), "--algorithm", rule]) == 0
        return CodeBlocks.load_net(next(results.rglob("Sample1")))

    fill(root, 10)
    held = trained(tmp_path / "memory")
    assert "batch by batch" not in capsys.readouterr().err
    monkeypatch.setattr(on_device, "LARGEST_SHARE", 0)
    streamed = trained(tmp_path / "disk")
    assert "batch by batch" in capsys.readouterr().err
    torch.testing.assert_close(streamed.state_dict(), held.state_dict(), rtol=0, atol=0)
    assert streamed.curve("test/loss") == held.curve("test/loss")
