"""`python -m pcngd shift`."""

import json

import numpy as np
import pytest
import runs
from PIL import Image

from benchmarks.shift import colored_mnist_range
from pcngd.cli import main
from pcngd.shift import inputs

PACKED = runs.ROOT.parent / "shared" / "data" / "packed"


def save(path, domains):
    """`domains` holds each one's size and flip probability. The feature is the label, flipped that often."""
    random, parts = np.random.default_rng(0), []
    for name, (size, flip) in domains.items():
        labels = np.arange(size) % 2
        parts.append(((labels ^ (random.random(size) < flip)).astype(float), labels, np.full(size, name)))
    x, y, domain = map(np.concatenate, zip(*parts, strict=True))
    np.savez(
        path, x_train=x[1:], y_train=y[1:], domain_train=domain[1:], x_test=x[:1], y_test=y[:1], domain_test=domain[:1]
    )
    return path


@pytest.fixture
def data(tmp_path):
    return save(tmp_path / "sites.npz", {"a": (8000, 0.1), "b": (2000, 0.5), "../$c$": (3000, 0.9), "tiny": (6, 0.5)})


def shift(capsys, *arguments):
    assert main(["shift", *map(str, arguments), "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


def test_domains_pool_with_equal_weight_and_pairs_show_what_pooling_hides(data, tmp_path, capsys):
    result, _ = shift(capsys, "Arrays", data, "--train-domains", "a,b", "--test-domains", "../$c$", "--save", tmp_path)
    assert result["correlation"] == pytest.approx(0.9 - (0.1 + 0.5) / 2, abs=0.03)  # by size, it would be 0.72
    pairs = {tuple(pair["domains"]): pair["correlation"] for pair in result["pairs"]}
    assert pairs == pytest.approx({("a", "b"): 0.4, ("a", "../$c$"): 0.8, ("b", "../$c$"): 0.4}, abs=0.03)
    assert result["spread"]["train"]["correlation"]["max"] == pairs["a", "b"] and result["spread"]["test"] is None

    saved, picture = sorted((tmp_path / "shifts").iterdir())
    assert json.loads(saved.read_text()) == result
    assert (result["format"], result["data_name"], result["data_options"]) == (1, "sites.npz", {})
    assert np.asarray(Image.open(picture)).std() > 0


def test_every_reading_comes_with_its_detection_limit_as_json_and_as_text(data, capsys):
    arguments = ["Arrays", str(data), "--train-domains", "a,b", "--test-domains", "../$c$", "--max-examples", "200"]
    result, _ = shift(capsys, *arguments)
    limits = [reading["correlation_detection_limit"] for reading in (result, result["noise_floor"], *result["pairs"])]
    assert main(["shift", *arguments]) == 0
    out = capsys.readouterr().out
    assert [line.split()[-1] for line in out.splitlines() if " to 0." in line] == [f"{one:.3f}" for one in limits]
    assert len(limits) == 5 and min(limits) > 0 and "intervals leave out" in out


def test_a_domain_on_both_sides_is_halved(data, capsys):
    result, err = shift(capsys, "Arrays", data, "--train-domains", "b", "--test-domains", "b")
    assert result["examples"] == [1000, 1000] and "both sides" in err
    assert max(result["diversity"], result["correlation"]) <= 0.02


def test_a_pair_with_too_few_examples_is_marked_and_the_rest_stands(data, capsys):
    arguments = ["--train-domains", "a,tiny", "--test-domains", "b", "--max-examples", "60"]
    assert main(["shift", "Arrays", str(data), *arguments]) == 0
    out = capsys.readouterr().out
    assert [line.split()[2] for line in out.splitlines() if "too few" in line] == ["tiny", "b"]
    assert "nan" not in out.lower()


def test_random_halves_show_no_shift_and_options_are_recorded(capsys):
    result, _ = shift(capsys, "Digits", "unused", "--halves", "--classes", "1+7,3")
    assert max(result["diversity"], result["correlation"]) <= 0.02
    assert result["data_options"] == {"classes": "1+7,3"}


def test_images_are_compared_by_a_networks_features_and_a_missing_class_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    random = np.random.default_rng(0)
    for domain, darkest, classes in (("dark", 0, "xyz"), ("dim", 0, "xy"), ("light", 150, "xyz")):
        for label in classes:
            (folder := tmp_path / "images" / domain / label).mkdir(parents=True)
            for number in range(10):
                pixels = random.integers(darkest, darkest + 100, (8, 8, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.png")
    arguments = ["DomainFolder", tmp_path / "images", "--test-domains", "light", "--no-pairs", "--image-size", 32]
    result, err = shift(capsys, *arguments)
    assert result["diversity"] >= 0.95 and result["pairs"] is None
    assert "'dim' has no example of 'z'" in err
    # A network that sees nothing sees no shift.
    monkeypatch.setattr(
        inputs, "cached_features", lambda data, network, examples, machine: np.zeros((len(examples.rows), 3))
    )
    assert shift(capsys, *arguments, "--features", "timm:resnet18")[0]["diversity"] == 0


@pytest.mark.skipif(not PACKED.is_dir(), reason="needs MNIST in ../shared/data")
def test_colored_mnist_lies_between_its_closed_forms(capsys):
    result, _ = shift(capsys, "ColoredMNIST", PACKED, "--train-domains", 0.1, "--subsample", "--max-examples", 1500)
    low, high = colored_mnist_range(0.1, 0.9)
    assert result["diversity"] <= 0.02 and low - 0.05 <= result["correlation"] <= high + 0.05
    assert (result["test_domains"], result["data_options"]) == (["0.9"], {"subsample": True})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Arrays DATA --test-domains d", "a, b, tiny"),
        ("Arrays DATA --test-domains tiny", "too few examples"),
        ("Arrays DATA --test-domains a --seed -1", "--seed"),
        ("Arrays DATA --test-domains a --halves", "--halves"),
        ("Arrays DATA --test-domains a --features resnet18", "timm:NAME"),
        ("Arrays DATA --test-domains a --save DATA", "is a file"),
        ("Arrays DATA --test-domains a --picture a.txt", ".png"),
        ("Digits DATA --halves --max-examples 20", "allow 50"),
        ("CIFAR10 DATA", "--halves"),
    ],
)
def test_a_refusal_is_one_message(data, capsys, arguments, message):
    assert main(["shift", *(str(data) if word == "DATA" else word for word in arguments.split())]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and len(err.splitlines()) == 1
