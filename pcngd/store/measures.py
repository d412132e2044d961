"""The names in `metrics.jsonl`, and what a list's entries stand for. docs/measures.md says what each means."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]  # one measurement

SPLITS = ("train", "valid", "test")
SELECTED_BY = "valid/macro_recall"  # steps and settings are chosen by it
# A measure of a user's own may take any other name.
BUILT_IN = {"step", "epoch", "seconds", "examples", "lr", "round"}
MATRICES = {"train/confusion", "valid/confusion", "test/confusion", "grad/cosine", "features/cosine", "clients/recall"}
# Lists that run along an axis of their own, and are no curves.
SERIES = {"test/precision_at_recall", "weights/histogram", "weights/overlaps", "weights/overlap_steps"}
RECALL_LEVELS = 101  # of `test/precision_at_recall`, from 0 to 1


def entry_names(key: str, length: int, config: dict[str, Any]) -> Sequence[str]:
    """The classes, clients, domains or layers behind a list. Any other list's entries go by number."""
    if key.startswith("clients/"):
        names = config.get("client_names")
    elif key.startswith("domains/") or key.endswith("/domain_accuracy"):
        names = config.get("test_domain_names" if key.startswith("test/") else "train_domain_names")
    elif key == "grad/layer_norms":
        names = config.get("layer_names")
    else:
        names = config.get("group_names", config["classes"]) if key.startswith("rule/") else config["classes"]
    return list(names) if names and len(names) == length else [str(number) for number in range(length)]


def best_row(rows: Sequence[Row]) -> Row | None:
    """The measurement with the highest validation macro recall; the first, in a tie."""
    return max(
        (row for row in rows if row.get(SELECTED_BY) is not None), key=lambda row: row[SELECTED_BY], default=None
    )


def measurements_since_best(rows: Sequence[Row]) -> int:
    best = best_row(rows)
    return 0 if best is None else sum(row["step"] > best["step"] for row in rows)
