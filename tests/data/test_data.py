"""The built-in readers, Arrays, and the choice and cut of classes."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from data.test_batches import CIFAR_AT_100
from runs import data_options
from sklearn.datasets import load_digits

import CodeBlocks
from pcngd.data import mnist
from pcngd.data.imbalance import kept_counts
from pcngd.data.prepare import prepare
from pcngd.errors import BadInput

CIFAR_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def data(**params):
    return prepare(data_options(params))


def inputs_of(found, split):
    return found.splits[split].inputs[found.splits[split].rows]


def write_cifar10(folder, protocol=2):
    folder.mkdir(parents=True, exist_ok=True)
    rng, images = np.random.default_rng(0), {}
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        images[name] = rng.integers(0, 256, (40, 3072), dtype=np.uint8)
        (folder / name).write_bytes(pickle.dumps({b"data": images[name], b"labels": list(range(10)) * 4}, protocol))
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": [name.encode() for name in CIFAR_NAMES]}))
    return images


def write_idx(folder, packed=True, first_labels=range(8)):
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.array([*first_labels, *range(10), *range(10)], dtype=np.uint8)
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 28, 28), dtype=np.uint8)
    for name, array in zip(mnist.FILES, [images, labels] * 2, strict=True):
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(content) if packed else content)
    return images, labels


def test_digits_are_scikit_learns_in_three_splits_that_share_nothing():
    found, published = data(Dataset="digits"), load_digits()
    rows = np.concatenate([split.rows for split in found.splits.values()])
    assert sorted(rows) == list(range(1797)) and found.counts == [110] * 10
    for name, split in found.splits.items():
        assert (inputs_of(found, name)[:, 0] == published.images[split.rows]).all()
        assert (split.labels == published.target[split.rows]).all()
    halves = [np.bincount(found.splits[name].labels) for name in ("valid", "test")]
    assert np.abs(halves[0] - halves[1]).max() <= 1


@pytest.mark.parametrize(("subfolder", "protocol"), [("cifar-10-batches-py", 2), (".", 4), (".", 5)])
def test_cifar_is_read_in_either_layout_with_its_channels_in_place(tmp_path, subfolder, protocol):
    images = write_cifar10(tmp_path / subfolder, protocol)
    found = data(Dataset="CIFAR10", DataFolder=tmp_path, classes="Truck, 1")
    assert (found.names, found.counts) == (["truck", "automobile"], [20, 20])
    assert (inputs_of(found, "train")[0] == images["data_batch_1"][9].reshape(3, 32, 32)).all()


@pytest.mark.parametrize(("subfolder", "packed"), [("MNIST/raw", True), ("MNIST/raw", False), (".", True)])
def test_mnist_is_read_packed_or_not(tmp_path, subfolder, packed):
    images, labels = write_idx(tmp_path / subfolder, packed)
    found = data(Dataset="MNIST", DataFolder=tmp_path, classes="9,3")
    assert (inputs_of(found, "train")[:, 0] == np.concatenate([images[labels == 9], images[labels == 3]])).all()


def test_mnist_is_never_taken_for_fashion_mnist(tmp_path):
    write_idx(tmp_path, first_labels=[5, 0, 4, 1, 9, 2, 1, 3])
    with pytest.raises(BadInput, match="are MNIST, not FashionMNIST"):
        data(Dataset="FashionMNIST", DataFolder=tmp_path)


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing"])
@pytest.mark.parametrize(("dataset", "file"), [("CIFAR10", "data_batch_3"), ("MNIST", "t10k-images-idx3-ubyte.gz")])
def test_a_damaged_file_is_named(tmp_path, dataset, file, damage):
    write_cifar10(tmp_path), write_idx(tmp_path)
    path = tmp_path / file
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[: 500 * (damage != "empty")])
    with pytest.raises(BadInput, match=file.removesuffix(".gz")):
        data(Dataset=dataset, DataFolder=tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_data_file_runs_code(tmp_path):
    write_cifar10(tmp_path)
    (tmp_path / "test_batch").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    np.savez(tmp_path / "data.npz", x_train=np.array([Touches(tmp_path / "ran")], dtype=object))
    for dataset, folder in [("CIFAR10", tmp_path), ("Arrays", tmp_path / "data.npz")]:
        with pytest.raises(BadInput, match=r"no array|could run code"):
            data(Dataset=dataset, DataFolder=folder)
    assert not (tmp_path / "ran").exists()


def test_profiles_give_the_published_counts():
    full = np.full(10, 5000)
    assert kept_counts(full, 100, "exp", None).tolist() == CIFAR_AT_100
    assert [kept_counts(full, ratio, "exp", None).sum() for ratio in (100, 10)] == [12_406, 20_431]
    assert kept_counts(full, 7, "step", 1000).tolist() == [1000] * 5 + [142] * 5
    assert kept_counts(np.array([900, 90, 3]), None, "exp", 100).tolist() == [100, 10, 1]
    assert kept_counts(np.array([900, 50]), 10, "exp", None).tolist() == [500, 50]


def test_the_examples_kept_depend_on_the_data_options_alone():
    first = data(imbalance=10)
    assert data(imbalance=10, algorithm="GD", BS=3, seed=8, SampleIndex=4).fingerprint == first.fingerprint
    other = data(imbalance=10, data_seed=1)
    assert set(other.splits["train"].rows) != set(first.splits["train"].rows)
    assert other.splits["test"].rows.tolist() == data().splits["test"].rows.tolist()


def test_a_merged_class_draws_evenly_from_its_members():
    found = data(classes="0+1+2,3+4", imbalance=6, majority=120)
    assert found.names == ["0+1+2", "3+4"]
    assert np.bincount(load_digits().target[found.splits["train"].rows]).tolist() == [40, 40, 40, 10, 10]


def test_pixels_are_standardised_with_the_kept_training_examples(tmp_path):
    write_cifar10(tmp_path)
    bricks = CodeBlocks.Bricks({"Dataset": "CIFAR10", "DataFolder": tmp_path, "imbalance": 5, "algorithm": "GD"})
    inputs = torch.cat([x for loader in bricks.loaders for x, _ in loader]).cpu()
    torch.testing.assert_close(inputs.mean((0, 2, 3)), torch.zeros(3), atol=1e-5, rtol=0)
    torch.testing.assert_close(inputs.std((0, 2, 3), correction=0), torch.ones(3), atol=1e-5, rtol=0)


def test_arrays_keep_their_floats_and_order_text_labels_by_falling_count(tmp_path):
    x, y = np.random.default_rng(0).normal(5, 9, (9, 3)), np.array([*"abbbccddd"])
    np.savez(tmp_path / "own.npz", x_train=x, y_train=y, x_test=x, y_test=y, x_valid=x[:6], y_valid=y[:6])
    params = {"Dataset": "Arrays", "DataFolder": tmp_path / "own.npz", "Architecture": "Linear", "precision": "fp64"}
    bricks = CodeBlocks.Bricks(params | {"algorithm": "GD"})
    assert data(**params).names == ["b", "d", "c", "a"]
    assert [len(split.rows) for split in data(**params).splits.values()] == [9, 6, 9]
    assert next(iter(bricks.loaders[1]))[0].tolist() == x[6:].tolist()


@pytest.mark.parametrize("names", [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_X", "{}_y")])
def test_arrays_go_by_their_usual_names(tmp_path, names):
    sizes = {"train": 10, "val": 4, "test": 6}
    arrays = {names[0].format(split): np.random.default_rng(n).random((n, 3)) for split, n in sizes.items()}
    arrays |= {names[1].format(split): np.arange(n)[:, None] % 2 for split, n in sizes.items()}
    np.savez(tmp_path / "a.npz", **arrays)
    found = data(Dataset="Arrays", DataFolder=tmp_path / "a.npz")
    assert [len(split.rows) for split in found.splits.values()] == [10, 4, 6]


def test_the_real_data_sets_are_read(tmp_path):
    runs.unpack_shared(tmp_path, "cifar10", "cifar100", "mnist")
    cifar = data(Dataset="CIFAR10", DataFolder=tmp_path, imbalance=100)
    assert (cifar.names, cifar.counts) == (CIFAR_NAMES, CIFAR_AT_100)
    assert np.bincount(cifar.splits["valid"].labels).tolist() == [500] * 10
    coarse = data(Dataset="CIFAR100", DataFolder=tmp_path, classes="superclasses")
    assert (coarse.names[0], coarse.counts) == ("aquatic_mammals", [2500] * 20)
    digits = data(Dataset="MNIST", DataFolder=tmp_path)
    assert (digits.names[0], sum(digits.counts)) == ("1", 60_000)
    assert digits.preprocessing["mean"][0] / 255 == pytest.approx(0.1307, abs=1e-4)
