"""Readers of data with domains, the splits that follow, and the cache of frozen features."""

import struct

import numpy as np
import pytest
import runs
import torch
from PIL import Image
from runs import data_options

import CodeBlocks
from pcngd.data.domains import read_domains, sides
from pcngd.data.mnist import FILES
from pcngd.data.prepare import prepare
from pcngd.errors import BadInput
from pcngd.machine import Machine
from pcngd.networks import pretrained

DIGITS = 12_000

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    """An image's top row holds 255, its number in two bytes, and its digit."""
    folder, numbers = tmp_path_factory.mktemp("mnist"), np.arange(DIGITS)
    images = np.zeros((DIGITS, 4, 4), np.uint8)
    images[:, 0] = np.c_[np.full(DIGITS, 255), numbers // 256, numbers % 256, numbers % 10]
    parts = [array for rows in (slice(10_000), slice(10_000, None)) for array in (images[rows], images[rows, 0, 3])]
    for name, array in zip(FILES, parts, strict=True):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        (folder / name).write_bytes(header + array.tobytes())
    return {"Dataset": "ColoredMNIST", "DataFolder": folder}


def decoded(examples):
    """Each image's colour, number and digit."""
    pixels = examples.inputs[examples.rows].astype(int)
    top = pixels[:, :2, 0].sum(1)
    return pixels[:, 1, 0, 0] > 0, 256 * top[:, 1] + top[:, 2], top[:, 3]


def test_colored_mnist_flips_labels_and_colours_as_asked_on_disjoint_digits(mnist):
    settings = data_options(mnist | {"train_domains": "0.1,0.10,0", "test_domains": "0.9,.1"})
    classes, domains = read_domains(settings)
    assert sides(settings, domains) == (["0.1", "0.1#2", "0"], ["0.9", "0.1#3"])
    for flip, examples in zip((0.1, 0.1, 0, 0.9, 0.1), domains.values(), strict=True):
        colour, _, digit = decoded(examples)
        assert (colour != examples.labels).mean() == pytest.approx(flip, abs=0.025 * (flip > 0))
        assert ((digit < 5) != (np.array(classes)[examples.labels] == "0-4")).mean() == pytest.approx(0.25, abs=0.03)
    assert sorted(np.concatenate([decoded(examples)[1] for examples in domains.values()])) == list(range(DIGITS))


def test_swapping_the_sides_leaves_each_domain_as_it_was(mnist):
    one, other = (
        read_domains(data_options(mnist | {"train_domains": train, "test_domains": test}))[1]["0.9"]
        for train, test in (("0.1", "0.9"), ("0.9", "0.1"))
    )
    assert np.array_equal(one.inputs[one.rows], other.inputs[other.rows])


@pytest.mark.parametrize(("blue", "means"), [("0.3,0.7,0.5", [0.3, 0.7, 0.5]), (True, [0.04, 0.5, 0.96])])
def test_the_blue_channel_has_each_domains_intensity(mnist, blue, means):
    domains = read_domains(data_options(mnist | {"blue": blue}))[1].values()
    assert [e.inputs[e.rows, 2, 0, 0].mean() / 255 for e in domains] == pytest.approx(means, abs=0.01)


@pytest.mark.parametrize("size", [2500, 2501, 2504])
def test_domain_size_is_what_remains_after_validation_is_held_out(mnist, size):
    data = prepare(data_options(mnist | {"domain_size": size, "subsample": True}))
    assert np.bincount(data.splits["train"].groups).tolist() == [size, size] and data.shape == (2, 2, 2)
    assert [set(data.splits[split].groups) for split in ("valid", "test")] == [{0, 1}, {2}]
    assert sorted(np.concatenate([examples.rows for examples in data.splits.values()])) == list(range(DIGITS))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"train_domains": "0.1,1.5"}, "flip probability in --train-domains must be a number from 0 to 1, not 1.5"),
        ({"test_domains": "0.9,"}, "flip probability in --test-domains"),
        ({"blue": "0,1"}, "2 intensities for 3 domains"),
        ({"domain_size": 5000}, "lower --domain-size"),
    ],
)
def test_a_colored_mnist_that_cannot_be_made_is_refused(mnist, params, message):
    with pytest.raises(BadInput, match=message):
        prepare(data_options(mnist | params))


@pytest.fixture
def folder(tmp_path):
    """Red says the domain and green the class. There is no sketch of a dog."""
    rng = np.random.default_rng(0)
    for red, domain in enumerate(["cartoon", "photo", "sketch"]):
        for green, label in enumerate(["cat", "dog"][: 1 if domain == "sketch" else 2]):
            (place := tmp_path / "PACS" / domain / label).mkdir(parents=True)
            for number in range(6):
                pixels = np.dstack([np.full((32, 32), red), np.full((32, 32), green), rng.integers(0, 256, (32, 32))])
                Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    return {"Dataset": "DomainFolder", "DataFolder": tmp_path / "PACS", "image_size": 32}


def test_images_get_their_folders_domain_and_class_and_a_missing_class_is_told(folder, tmp_path, capsys):
    data = prepare(data_options(folder | {"test_domains": "Photo"}))
    assert data.domains == {"train": [0, 2], "valid": [0, 2], "test": [1]}
    assert [len(examples.rows) for examples in data.splits.values()] == [15, 3, 12]
    for examples in data.splits.values():
        assert np.array_equal(examples.inputs[examples.rows, :2, 0, 0], np.c_[examples.groups, examples.labels])
    assert "domain 'sketch' has no example of 'dog' to train on" in capsys.readouterr().err
    from_above = prepare(data_options(folder | {"Dataset": "PACS", "DataFolder": tmp_path, "train_domains": "0,2"}))
    assert from_above.fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"test_domains": "skech"}, r"Did you mean sketch\? Choose from cartoon, photo, sketch"),
        ({"test_domains": "3"}, "numbered from 0 to 2: 'cartoon', 'photo', 'sketch'"),
        ({"train_domains": "photo,sketch", "test_domains": "1"}, "'photo' is among both"),
        ({"train_domains": "photo,1"}, "names 'photo' twice"),
        ({"train_domains": "0,1,2"}, "no domain is left to test on"),
        ({}, "give --test-domains, --train-domains or both; the domains are 'cartoon'"),
        ({"train_domains": "sketch"}, "class 'dog' has no training example"),
    ],
)
def test_sides_that_make_no_run_are_refused(folder, params, message):
    with pytest.raises(BadInput, match=message):
        prepare(data_options(folder | params))


def test_only_a_run_refuses_a_domain_on_both_sides(folder):
    settings = data_options(folder | {"train_domains": "photo", "test_domains": "1,2"})
    assert sides(settings, read_domains(settings)[1]) == (["photo"], ["photo", "sketch"])


def test_a_folder_with_a_level_missing_is_refused(folder):
    root = folder["DataFolder"]
    with pytest.raises(BadInput, match="use ImageFolder"):
        prepare(data_options(folder | {"DataFolder": root / "photo"}))
    with pytest.raises(BadInput, match="PACS is not downloaded for you"):
        prepare(data_options(folder | {"Dataset": "PACS", "DataFolder": root / "photo"}))
    (root / "sketch/cat").rename(root / "loose")
    with pytest.raises(BadInput, match="the images of 'loose' are in no class's folder"):
        prepare(data_options(folder))


def arrays(path, **changes):
    """An input is its row's number, from 100 on in x_test."""
    saved = {"x_train": np.arange(36.0), "y_train": np.arange(36) % 2, "domain_train": np.arange(36) // 12 * 10}
    saved |= {"x_test": 100 + np.arange(8.0), "y_test": np.arange(8) % 2, "domain_test": [20] * 4 + [30] * 4}
    np.savez(path / "x.npz", **{key: value for key, value in (saved | changes).items() if value is not None})
    return {"Dataset": "Arrays", "DataFolder": path / "x.npz"}


def rows_in(data, *splits):
    return sorted(int(x) for split in splits for x in data.splits[split].inputs[data.splits[split].rows, 0])


def test_arrays_keep_their_own_split_unless_domains_are_named(tmp_path, capsys):
    data = prepare(data_options(arrays(tmp_path)))
    assert (rows_in(data, "train", "valid"), rows_in(data, "test")) == ([*range(36)], [*range(100, 108)])
    assert "the train and test splits both have examples of '20'" in capsys.readouterr().err
    data = prepare(data_options(arrays(tmp_path) | {"train_domains": "10", "test_domains": "20,0"}))
    assert (rows_in(data, "train", "valid"), rows_in(data, "test")) == (
        [*range(12, 24)],
        [*range(12), *range(100, 104)],
    )


@pytest.mark.parametrize(("domains", "kept"), [([0, 30, 10, 20], [200, 202]), (None, [200, 201, 202, 203])])
def test_x_valid_serves_without_the_rows_known_to_be_from_other_domains(tmp_path, domains, kept):
    given = arrays(tmp_path, x_valid=200 + np.arange(4.0), y_valid=[0, 0, 1, 1], domain_valid=domains)
    data = prepare(data_options(given | {"train_domains": "0,10"}))
    assert (rows_in(data, "train"), rows_in(data, "valid")) == ([*range(24)], kept)


@pytest.mark.parametrize(
    ("changes", "params", "message"),
    [
        ({"domain_test": None}, {}, "lacks domain_test"),
        ({"domain_test": [1, 2]}, {}, r"shape \(2,\) for 8 examples"),
        ({"domain_test": ["a"] * 8}, {}, "text and others numbers"),
        ({"domain_test": [np.nan] * 8}, {}, "neither finite numbers nor text"),
        ({"domain_train": None, "domain_test": None}, {"algorithm": "IRM"}, "IRM needs domains"),
        ({}, {"majority": 1}, "keeps no example"),
        ({"domain_train": np.arange(36)}, {}, "no example to spare for validation"),
    ],
)
def test_arrays_with_faulty_domains_are_refused(tmp_path, changes, params, message):
    with pytest.raises(BadInput, match=message):
        prepare(data_options(arrays(tmp_path, **changes) | params))


@pytest.fixture
def frozen(folder, monkeypatch):
    """A tiny stand-in for the hub's network. `passed` counts the images that a backbone has taken."""
    timm, hub = pytest.importorskip("timm"), {"seed": 7, "passed": 0}
    create_model, forward = timm.create_model, pretrained.Backbone.forward

    def serve(name, pretrained, **options):
        with torch.random.fork_rng():
            torch.manual_seed(hub["seed"] if pretrained else 0)
            return create_model(name, **options)

    def counted(backbone, images):
        hub["passed"] += len(images) if images.any() else 0  # a new backbone tries itself on zeros
        return forward(backbone, images)

    monkeypatch.setattr(timm, "create_model", serve)
    monkeypatch.setattr(pretrained.Backbone, "forward", counted)
    return folder | {"Architecture": "timm:test_resnet.r160_in1k", "freeze": True, "head_width": 5}, hub


def features_of(options, examples):
    return pretrained.cached_features(options, "timm:test_resnet.r160_in1k", examples, Machine(torch.device("cpu")))


def test_all_splits_share_each_images_features_until_the_image_or_the_weights_change(frozen, tmp_path):
    params, hub = frozen
    before, settings = runs.contents(params["DataFolder"]), data_options(params)
    run = runs.run(tmp_path / "one", algorithm="DANN", steps=2, test_domains="photo", **params)
    runs.run(tmp_path / "other", algorithm="ERM", steps=0, test_domains="cartoon", **params)
    photos = read_domains(settings)[1]["photo"]
    features = features_of(settings, photos)
    # Each run also tries four probes, for its digests of the network.
    assert hub["passed"] == 30 + 2 * 4 and runs.contents(params["DataFolder"]) == before

    net, scale = CodeBlocks.load_net(run), runs.config(run)["preprocessing"]
    mean, std = (torch.tensor(scale[key])[:, None, None] for key in ("mean", "std"))
    images = (torch.from_numpy(photos.inputs[photos.rows]) - mean) / std
    torch.testing.assert_close(net.backbone(images), torch.from_numpy(features))
    assert [tuple(p.shape) for p in net.layers.parameters()][2:] == [(2, 5), (2,)]

    hub["passed"] = 0
    Image.new("RGB", (32, 32), "red").save(params["DataFolder"] / "photo/cat/0.png")
    changed = features_of(settings, read_domains(settings)[1]["photo"])
    assert hub["passed"] == 1 and (changed != features).any(1).tolist() == [True] + [False] * 11
    hub["seed"] = 8
    assert (features_of(settings, photos) != features).any(1).all()


def test_a_damaged_cache_is_told_and_computed_again(frozen, tmp_path, capsys):
    settings = data_options(frozen[0])
    photos = read_domains(settings)[1]["photo"]
    features = features_of(settings, photos)
    (stored,) = (tmp_path / "cache").rglob("*.npz")
    stored.write_bytes(stored.read_bytes()[:100])
    assert np.array_equal(features_of(settings, photos), features)
    assert "is damaged" in capsys.readouterr().err


def test_dann_on_frozen_features_asks_for_a_hidden_layer(frozen):
    with pytest.raises(BadInput, match="add --head-width"):
        CodeBlocks.Bricks(frozen[0] | {"algorithm": "DANN", "head_width": None, "test_domains": "photo"})
