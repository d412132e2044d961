"""scikit-learn's models in the report of a table."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from runs import run
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

from pcngd import cli
from pcngd.report.baselines import PENALTIES


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr("pcngd.report.baselines.TREES", (20, 10))


@pytest.fixture
def splits(tmp_path):
    """The rare class lies in a band, which no straight line cuts out."""
    random, splits = np.random.default_rng(0), {}
    (tmp_path / "data").mkdir()
    for split in ("train", "val", "test"):
        table = pd.DataFrame(random.normal(size=(200, 2)), columns=["a", "b"])
        splits[split] = table.assign(y=table.a.between(0.2, 0.7).astype(int))
        splits[split].assign(id=range(200)).to_csv(tmp_path / "data" / f"{split}.csv", index=False)
    return splits


def train(tmp_path, **settings):
    data = {"Dataset": "Table", "DataFolder": tmp_path / "data", "label": "y", "drop_columns": "id"}
    return run(tmp_path / "runs", **data | {"steps": 2} | settings)


def report(tmp_path, *options):
    assert cli.main(["report", str(tmp_path / "runs"), "--figures", "none", *options]) == 0
    return html.unescape((tmp_path / "runs/report/index.html").read_text(encoding="utf-8"))


def cells(page, method):
    return re.findall(r"<td[^>]*>([^<]*)", re.search(f"{method}</td>(.*?)</tr>", page)[1])


def test_baselines_are_tuned_on_validation_data_and_scored_on_the_test_split(tmp_path, splits):
    train(tmp_path)
    page, scaler = report(tmp_path), StandardScaler().fit(splits["train"][["a", "b"]])
    x, y = (
        {name: scaler.transform(one[["a", "b"]]) for name, one in splits.items()},
        {n: s.y for n, s in splits.items()},
    )
    models = [LogisticRegression(C=C, class_weight="balanced").fit(x["train"], y["train"]) for C in PENALTIES]
    best = max(models, key=lambda model: balanced_accuracy_score(y["val"], model.predict(x["val"])))
    expected = [f"{100 * balanced_accuracy_score(y[name], best.predict(x[name])):.1f}" for name in ("val", "test")]
    assert cells(page, "logistic regression")[:3] == [f"C {best.C:g}", *expected]
    assert float(cells(page, "gradient boosting")[2]) > 90 > float(expected[1])
    assert "logistic regression" not in report(tmp_path, "--no-baselines")


def test_a_table_too_wide_for_boosting_still_gets_logistic_regression(tmp_path, splits, monkeypatch):
    monkeypatch.setattr("pcngd.report.baselines.MOST_BOOSTED_INPUTS", 1)
    train(tmp_path)
    page = report(tmp_path)
    assert cells(page, "logistic regression")[0].startswith("C ")
    assert cells(page, "gradient boosting")[0].startswith("not fitted")


def test_without_validation_data_baselines_keep_their_defaults(tmp_path, splits):
    train(
        tmp_path, valid_from="none", algorithm="FedAvg", partition="column:id", drop_columns=None, steps=None, rounds=1
    )
    page = report(tmp_path)
    assert (cells(page, "logistic regression")[0], cells(page, "gradient boosting")[0]) == (
        "C 1",
        "20 trees of 31 leaves",
    )


def test_a_table_that_has_changed_or_moved_is_named_and_no_code_is_run(tmp_path, splits):
    path = train(tmp_path) / "config.json"
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"define": [str(tmp_path / "mine.py")]}))
    splits["val"].to_csv(tmp_path / "data/test.csv", index=False)
    assert "has changed since the runs" in report(tmp_path)
    (tmp_path / "data").rename(tmp_path / "moved")
    assert "the table is no longer at" in report(tmp_path)
    assert not (tmp_path / "ran").exists()
