"""Turns `metrics.jsonl` into checked arrays. Pydantic parses and checks a line, and skips the keys not in use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NotRequired, cast

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from pcngd.report.statistics import Array, mean_of_known, peak
from pcngd.store.dynamics import rarest
from pcngd.store.files import METRICS
from pcngd.store.measures import RECALL_LEVELS, SELECTED_BY, SPLITS, Row

Config = dict[str, Any]
# What a list has one value for: the key of its names in config.json.
CLASSES, CLIENTS, TRAIN_DOMAINS, TEST_DOMAINS = "classes", "client_names", "train_domain_names", "test_domain_names"
COSINES, CONFUSION, PRECISIONS = "grad/cosine", "test/confusion", "test/precision_at_recall"
# Curves that the report derives.
FIRST_COSINES, BYTES = "grad/cosine[0]", "comm/bytes"
MEAN_DOMAIN, WORST_DOMAIN = "test/mean_domain_accuracy", "test/worst_domain_accuracy"
SHOTS = {"many": (101, np.inf), "medium": (20, 100), "few": (0, 19)}  # by a class's training examples
OF_AN_ALGORITHM = ("rule/", "domains/")
ANY_ROW = TypeAdapter(Row)

NUMBER = Annotated[float, Field(strict=True, allow_inf_nan=False)]
TOTAL = Annotated[NUMBER, Field(ge=0)]
SHARE = Annotated[NUMBER, Field(ge=-1e-6, le=1 + 1e-6)]


@dataclass(frozen=True)
class Column:
    entry: Any
    axes: tuple[str | int, ...] = ()
    required: bool = False


CURVES = {
    **{f"{split}/loss": Column(NUMBER, (CLASSES,), required=True) for split in SPLITS},
    **{f"{split}/recall": Column(SHARE, (CLASSES,), required=True) for split in SPLITS},
    **{f"{split}/{key}": Column(SHARE, required=True) for split in SPLITS for key in ("accuracy", "macro_recall")},
    **dict.fromkeys(["test/macro_average_precision", "test/macro_roc_auc"], Column(SHARE)),
    **dict.fromkeys(["shifted/valid_macro_recall", "shifted/test_macro_recall"], Column(SHARE)),
    "shifted/test_recall": Column(SHARE, (CLASSES,)),
    **dict.fromkeys(["epoch", "seconds", "examples", "shifted/tau"], Column(NUMBER)),
    **dict.fromkeys(["grad/norm", "grad/projection"], Column(NUMBER, (CLASSES,))),
    COSINES: Column(NUMBER, (CLASSES, CLASSES)),
}
TOTALS = ("round", "comm/bytes_up", "comm/bytes_down", "comm/seconds")
CLIENT_CURVES = {
    **dict.fromkeys(TOTALS, Column(TOTAL, required=True)),
    **dict.fromkeys(["clients/drift", "clients/selected", "clients/answered", "privacy/epsilon"], Column(TOTAL)),
    "clients/worst_accuracy": Column(SHARE),
}
DOMAIN_CURVES = {
    "test/domain_accuracy": Column(SHARE, (TEST_DOMAINS,), required=True),
    **dict.fromkeys(["train/domain_accuracy", "valid/domain_accuracy"], Column(SHARE, (TRAIN_DOMAINS,))),
}
# Too large to keep for every step.
DETAILS = {CONFUSION: Column(TOTAL, (CLASSES, CLASSES)), PRECISIONS: Column(SHARE, (RECALL_LEVELS,))}
CLIENT_DETAILS = {
    **dict.fromkeys(["clients/accuracy", "clients/test_accuracy"], Column(SHARE, (CLIENTS,))),
    "clients/recall": Column(SHARE, (CLIENTS, CLASSES)),
}


class Unusable(ValueError):
    """The message says what is wrong with a run's files."""


@dataclass(frozen=True)
class Metrics:
    steps: tuple[int, ...]
    curves: dict[str, Array]  # by step, then by class or domain where the measure has them
    own: list[str]  # the curves that come from a user's measure or from the algorithm
    details: dict[int, dict[str, Array]]  # at the last step and at the best on validation, by their place in `steps`

    @property
    def confusion(self) -> Array:
        """On the test split, at the last step."""
        return self.details[len(self.steps) - 1][CONFUSION]

    @property
    def by_client(self) -> dict[str, Array]:
        """`accuracy`, `test_accuracy`, and `recall` by class, at the last step."""
        last = self.details[len(self.steps) - 1]
        return {key.removeprefix("clients/"): last[key] for key in CLIENT_DETAILS if key in last}


def read_metrics(folder: Path, config: Config) -> Metrics:
    try:
        with (folder / METRICS).open("rb", buffering=2**20) as file:
            lines = [line for line in file if line.endswith(b"\n")]  # a crash may have cut the last one short
    except OSError as error:
        raise Unusable(f"{METRICS} cannot be read ({error.strerror})") from None
    if not lines:
        raise Unusable(f"{METRICS} holds no measurement")
    has_clients, has_domains = CLIENTS in config, TEST_DOMAINS in config
    columns = _sized(CURVES | (CLIENT_CURVES if has_clients else {}) | (DOMAIN_CURVES if has_domains else {}), config)
    own = _own_keys(lines, config)
    parser = _parser(tuple(columns.items()), tuple(own))
    rows: list[Row] = []
    for number, line in enumerate(lines, start=1):
        row = _parse(parser, line, number)
        if rows and row["step"] <= rows[-1]["step"]:
            raise Unusable(f"{METRICS}: line {number} is not the next measurement")
        cosines = row.pop(COSINES, None)
        rows.append(row | {FIRST_COSINES: cosines and cosines[0]})
    columns[FIRST_COSINES] = Column(NUMBER, columns.pop(COSINES).axes[1:])
    curves = {key: _array([row.get(key) for row in rows], column) for key, column in columns.items()}
    own_curves = {key: curve for key in own if (curve := _own_curve([row.get(key) for row in rows])) is not None}

    large = _sized(DETAILS | (CLIENT_DETAILS if has_clients else {}), config)
    details = {}
    for place in {len(rows) - 1, peak(curves[SELECTED_BY])}:
        row = _parse(_parser(tuple(large.items())), lines[place], place + 1)
        details[place] = {key: _matrix(row.get(key), column) for key, column in large.items()}
    curves = own_curves | curves | _derived(curves, config["class_counts"])
    return Metrics(tuple(row["step"] for row in rows), curves, list(own_curves), details)


def in_brief(error: ValidationError) -> str:
    """Its first finding, as in `test/accuracy: Input should be a valid number`."""
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"][:1]), first["msg"]])


def _sized(columns: Mapping[str, Column], config: Config) -> dict[str, Column]:
    def size(axis: str | int) -> int:
        return len(config[axis]) if isinstance(axis, str) else axis

    return {key: Column(one.entry, tuple(map(size, one.axes)), one.required) for key, one in columns.items()}


@cache
def _parser(columns: tuple[tuple[str, Column], ...], unchecked: tuple[str, ...] = ()) -> TypeAdapter[Row]:
    fields: dict[str, Any] = dict.fromkeys(unchecked, NotRequired[Any])
    for key, column in columns:
        kind = column.entry if key in TOTALS else column.entry | None
        for size in reversed(column.axes):
            kind = Annotated[list[kind], Field(min_length=int(size), max_length=int(size))]  # type: ignore[valid-type]
        kind = kind | None if column.axes else kind
        fields[key] = kind if column.required else NotRequired[kind]
    fields["step"] = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
    return TypeAdapter(cast(Any, TypedDict)("Row", fields))


def _parse(parser: TypeAdapter[Row], line: bytes, number: int) -> Row:
    try:
        return parser.validate_json(line)
    except ValidationError as error:
        raise Unusable(f"{METRICS}, line {number}: {in_brief(error)}") from None


def _array(values: list[Any], column: Column) -> Array:
    """By row. NaN stands for null."""
    null = _matrix(None, column) if column.axes else None
    return np.array([null if value is None else value for value in values], dtype=float)


def _matrix(value: Any, column: Column) -> Array:
    """A null one takes no memory: with 1,000 classes, every run's is null."""
    return np.broadcast_to(np.nan, cast(Any, column.axes)) if value is None else np.array(value, dtype=float)


def _own_keys(lines: Sequence[bytes], config: Config) -> list[str]:
    last = _parse(ANY_ROW, lines[-1], len(lines))
    return [key for key in last if key in config.get("own_measures", ()) or key.startswith(OF_AN_ALGORITHM)]


def _own_curve(values: list[Any]) -> Array | None:
    """None unless they are numbers, or lists of numbers that keep their length."""
    known = [place for place, value in enumerate(values) if value is not None]
    try:
        array = np.array([values[place] for place in known], dtype=float)
    except (ValueError, TypeError, OverflowError):
        return None
    curve = np.full((len(values), *array.shape[1:]), np.nan)
    curve[known] = array
    return curve if array.size and array.ndim <= 2 else None


def _derived(curves: dict[str, Array], counts: Sequence[int]) -> dict[str, Array]:
    recall, sizes = curves["test/recall"], np.array(counts)
    derived = {f"{split}/worst_recall": np.fmin.reduce(curves[f"{split}/recall"], 1) for split in ("valid", "test")}
    derived["shifted/test_worst_recall"] = np.fmin.reduce(curves["shifted/test_recall"], 1)
    derived["test/rare_recall"] = recall[:, rarest(counts)]
    for name, (fewest, most) in SHOTS.items():
        derived[f"test/{name}_shot_recall"] = mean_of_known(recall[:, (fewest <= sizes) & (sizes <= most)], 1)
    if "round" in curves:
        derived[BYTES] = curves["comm/bytes_up"] + curves["comm/bytes_down"]
    if "test/domain_accuracy" in curves:
        derived[MEAN_DOMAIN] = mean_of_known(curves["test/domain_accuracy"], 1)
        derived[WORST_DOMAIN] = np.fmin.reduce(curves["test/domain_accuracy"], 1)
    return derived
