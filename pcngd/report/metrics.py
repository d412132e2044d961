"""Turns a run's measurements into checked arrays. NaN stands for null."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcngd import scores
from pcngd.report.statistics import Array, mean_of_known, peak
from pcngd.store.dynamics import rarest
from pcngd.store.files import METRICS
from pcngd.store.measures import MATRICES, RECALL_LEVELS, SELECTED_BY, SERIES, SPLITS, Row

Config = dict[str, Any]
# The lists of names in config.json.
CLASSES = "classes"
CLIENTS = "client_names"
TRAIN_DOMAINS = "train_domain_names"
TEST_DOMAINS = "test_domain_names"

CONFUSION = "test/confusion"
PRECISIONS = "test/precision_at_recall"
EPSILON = "privacy/epsilon"
# Curves that the report derives.
FIRST_COSINES = "grad/cosine[0]"
BYTES = "comm/bytes"
MEAN_DOMAIN = "test/mean_domain_accuracy"
WORST_DOMAIN = "test/worst_domain_accuracy"
SHOTS = {"many": (101, np.inf), "medium": (20, 100), "few": (0, 19)}  # by a class's training examples


@dataclass(frozen=True)
class Expected:
    """What a measure must be. An axis is a length, or the list in config.json that has a name for each entry."""

    axes: tuple[str | int, ...] = ()
    is_share: bool = False
    is_required: bool = False


CURVES = {
    **{f"{split}/{name}": Expected(is_share=True) for split in ("valid", "test") for name in scores.TITLES},
    **{f"{split}/loss": Expected((CLASSES,), is_required=True) for split in SPLITS},
    **{f"{split}/recall": Expected((CLASSES,), is_share=True, is_required=True) for split in SPLITS},
    **dict.fromkeys(["shifted/valid_macro_recall", "shifted/test_macro_recall"], Expected(is_share=True)),
    "shifted/test_recall": Expected((CLASSES,), is_share=True),
    **dict.fromkeys(["seconds", "examples", "shifted/tau"], Expected()),
    **dict.fromkeys(["grad/norm", "grad/projection", FIRST_COSINES], Expected((CLASSES,))),
}
CLIENT_TOTALS = ("round", "comm/bytes_up", "comm/bytes_down", "comm/seconds")
CLIENT_CURVES = {
    **dict.fromkeys([*CLIENT_TOTALS, "clients/drift", EPSILON], Expected()),
    "clients/worst_accuracy": Expected(is_share=True),
}
DOMAIN_CURVES = {
    "valid/domain_accuracy": Expected((TRAIN_DOMAINS,), is_share=True),
    "test/domain_accuracy": Expected((TEST_DOMAINS,), is_share=True),
}
# These are too large to keep for every step.
DETAILS = {CONFUSION: Expected((CLASSES, CLASSES)), PRECISIONS: Expected((RECALL_LEVELS,), is_share=True)}
CLIENT_DETAILS = {
    **dict.fromkeys(["clients/accuracy", "clients/test_accuracy"], Expected((CLIENTS,), is_share=True)),
    "clients/recall": Expected((CLIENTS, CLASSES), is_share=True),
}
UNUSED = (MATRICES | SERIES) - {*DETAILS, *CLIENT_DETAILS}
OF_AN_ALGORITHM = ("rule/", "domains/")


class Unusable(ValueError):
    """The message says what is wrong with a run's files."""


@dataclass(frozen=True)
class Metrics:
    """The defaults stand for a run whose measurements do not count."""

    steps: tuple[int, ...] = (0,)
    curves: dict[str, Array] = field(default_factory=dict)  # by step, then by class or domain
    custom: Sequence[str] = ()  # the curves of a user's measures and scores, and of the algorithm
    details: dict[int, dict[str, Array]] = field(default_factory=dict)  # at the last and the best place in `steps`

    def curve(self, key: str) -> Array:
        """NaN where the run lacks the measure."""
        if key in self.curves:
            return self.curves[key]
        return np.full(len(self.steps), np.nan)


def trimmed(row: Row) -> Row:
    """Without the matrices that the report does not use, which are most of a row with many classes."""
    cosines = row.get("grad/cosine")
    row[FIRST_COSINES] = cosines[0] if cosines and isinstance(cosines, list) else cosines
    return {key: value for key, value in row.items() if key not in UNUSED}


def metrics_of(rows: Sequence[Row], config: Config) -> Metrics:
    """The rows are `trimmed`."""
    if not rows:
        raise Unusable(f"{METRICS} holds no measurement")
    columns = dict(CURVES)
    large_columns = dict(DETAILS)
    if CLIENTS in config:
        columns |= CLIENT_CURVES
        large_columns |= CLIENT_DETAILS
    if TEST_DOMAINS in config:
        columns |= DOMAIN_CURVES
    curves = {key: _array(rows, key, column, config) for key, column in columns.items()}
    for key in set(CLIENT_TOTALS) & set(curves):
        if not (curves[key] >= 0).all():
            raise Unusable(f"{METRICS}: {key} is missing or negative")
    details = {}
    for place in {len(rows) - 1, peak(curves[SELECTED_BY])}:
        details[place] = {key: _array([rows[place]], key, column, config)[0] for key, column in large_columns.items()}
    custom = _custom_curves(rows, config)
    curves = custom | curves | _derived(curves, config["class_counts"])
    return Metrics(tuple(row["step"] for row in rows), curves, list(custom), details)


def _array(rows: Sequence[Row], key: str, column: Expected, config: Config) -> Array:
    shape = tuple(len(config[axis]) if isinstance(axis, str) else axis for axis in column.axes)
    if column.is_required and not all(key in row for row in rows):
        raise Unusable(f"{METRICS}: {key} is missing")
    values = _numbers([row.get(key) for row in rows], shape)
    if values is None or np.isinf(values).any():
        expected = " by ".join(map(str, shape)) + " numbers" if shape else "a number"
        raise Unusable(f"{METRICS}: {key} should be {expected}")
    if column.is_share and (abs(values - 0.5) > 0.5 + 1e-6).any():
        raise Unusable(f"{METRICS}: {key} should lie between 0 and 1")
    return values


def _numbers(values: list[Any], shape: tuple[int, ...]) -> Array | None:
    """None unless each value is null, or numbers of that shape."""
    if all(value is None for value in values):
        return np.broadcast_to(np.nan, (len(values), *shape))  # takes no memory, even for 1,000 by 1,000 classes
    null = np.full(shape, np.nan)
    try:
        array = np.array([null if value is None else value for value in values], dtype=float)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.shape[1:] == shape else None


def _custom_curves(rows: Sequence[Row], config: Config) -> dict[str, Array]:
    """Only those that are numbers, or lists of numbers that keep their length."""
    of_user = set(config.get("own_measures", ()))
    of_user |= {f"{split}/{name}" for split in ("valid", "test") for name in config.get("own_scores", ())}
    curves = {}
    for key in rows[-1]:
        if key in of_user or key.startswith(OF_AN_ALGORITHM):
            values = [row.get(key) for row in rows]
            shape = next(((len(value),) for value in values if isinstance(value, list)), ())
            curve = _numbers(values, shape)
            if curve is not None and not np.isnan(curve).all():
                curves[key] = curve
    return curves


def _derived(curves: dict[str, Array], counts: Sequence[int]) -> dict[str, Array]:
    derived = {
        "valid/worst_recall": np.fmin.reduce(curves["valid/recall"], 1),
        "test/worst_recall": np.fmin.reduce(curves["test/recall"], 1),
        "shifted/test_worst_recall": np.fmin.reduce(curves["shifted/test_recall"], 1),
        "test/rare_recall": curves["test/recall"][:, rarest(counts)],
        "train/rare_loss": curves["train/loss"][:, rarest(counts)],
    }
    sizes = np.array(counts)
    for name, (fewest, most) in SHOTS.items():
        members = (fewest <= sizes) & (sizes <= most)
        derived[f"test/{name}_shot_recall"] = mean_of_known(curves["test/recall"][:, members], 1)
    if "round" in curves:
        derived[BYTES] = curves["comm/bytes_up"] + curves["comm/bytes_down"]
    if "test/domain_accuracy" in curves:
        derived[MEAN_DOMAIN] = mean_of_known(curves["test/domain_accuracy"], 1)
        derived[WORST_DOMAIN] = np.fmin.reduce(curves["test/domain_accuracy"], 1)
    return derived
