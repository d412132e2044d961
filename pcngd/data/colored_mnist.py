"""Colored MNIST (Arjovsky, Bottou, Gulrajani and Lopez-Paz): how well colour predicts the label varies by domain."""

from collections import Counter

import numpy as np

from pcngd.data.domains import size_before_holding_out
from pcngd.data.mnist import read_mnist
from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source
from pcngd.errors import BadInput

CLASSES = ["5-9", "0-4"]
LABEL_NOISE = 0.25
BLUE_DEVIATION = 0.1


def read(options: DataOptions) -> Source:
    train, test = options.flip_probabilities()
    flips = [*train, *test]
    names = domain_names([*train, *test])
    blue = options.blue_intensities()
    mnist = read_mnist(options)
    assert mnist.test is not None
    cut = slice(None, None, 2 if options.subsample else 1)
    images = np.concatenate([np.asarray(part.inputs)[:, 0, cut, cut] for part in (mnist.train, mnist.test)])
    digits = np.concatenate([mnist.train.labels, mnist.test.labels])
    sizes = _sizes(len(digits), len(train), len(test), options.domain_size)

    # Dealt in the order of the names, so that swapping the sides leaves each domain its digits.
    order = np.argsort(names)
    groups = np.repeat(order, sizes[order])
    rng = np.random.default_rng(options.data_seed)
    rows = rng.permutation(len(digits))[: len(groups)]
    labels = (digits[rows] < 5) ^ (rng.random(len(rows)) < LABEL_NOISE)
    colours = labels ^ (rng.random(len(rows)) < np.array(flips)[groups])
    pixels = np.zeros((len(rows), 3 if blue else 2, *images.shape[1:]), np.uint8)
    pixels[np.arange(len(rows)), colours.astype(int)] = images[rows]
    if blue:
        intensity = rng.normal(np.array(blue)[groups], BLUE_DEVIATION).clip(0, 1).astype(np.float32)
        pixels[:, 2] = np.rint(images[rows] * intensity[:, None, None])
    # Standardising would stretch a channel that is nearly dark in the training domains.
    scale = {"mean": [0.0] * pixels.shape[1], "std": [255.0] * pixels.shape[1]}
    return Source(CLASSES, Examples.of(pixels, labels, groups), None, group_names=names, statistics=scale)


def domain_names(flips: list[float]) -> list[str]:
    """0.1, 0.1#2, 0.1#3: a repeat is another domain."""
    seen: Counter[str] = Counter()
    names = []
    for name in (f"{flip:g}" for flip in flips):
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _sizes(digits: int, train: int, test: int, wanted: int | None) -> np.ndarray:
    each = size_before_holding_out(wanted) if wanted else digits // (train + test)
    rest = (digits - train * each) // test if wanted else each
    if min(each, rest) < 1:
        raise BadInput(
            f"MNIST's {digits:,} digits are too few for {train} training domains of {each:,} (with those held out) "
            f"and {test} to test on; {'lower --domain-size' if wanted else 'list fewer domains'}."
        )
    return np.array([each] * train + [rest] * test)
