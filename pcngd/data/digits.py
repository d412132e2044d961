"""The 8×8 digits that ship with scikit-learn (Alpaydin and Kaynak)."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pcngd.data.options import DataOptions
from pcngd.data.source import Examples, Source
from pcngd.errors import BadInput

TRAINING_EXAMPLES = 110  # of each digit; that leaves 64 to 73 for validation and test


def read(options: DataOptions) -> Source:
    # Its file, not its loader: importing scikit-learn takes longer than a small run trains.
    package = find_spec("sklearn")
    if package is None or package.origin is None:
        raise BadInput("Digits ships with scikit-learn, which is not installed; run `pip install scikit-learn`.")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",").astype(np.uint8)
    digits = Examples.of(table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1])
    shuffled = [np.random.default_rng(0).permutation(places) for places in digits.by_class(10)]
    return Source(
        [str(digit) for digit in range(10)],
        digits.pick(np.concatenate([places[:TRAINING_EXAMPLES] for places in shuffled])),
        digits.pick(np.concatenate([places[TRAINING_EXAMPLES:] for places in shuffled])),
    )
