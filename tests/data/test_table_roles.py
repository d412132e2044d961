"""Which column is the label, and which file or column gives the splits."""

import numpy as np
import pandas as pd
import pytest
from small_tables import ADVICE, ROWS, read, refusal, run, saved, text

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "real": lambda: RANDOM.normal(size=60),
    "flag": lambda: RANDOM.integers(2, size=60),
    "word": lambda: RANDOM.choice(["p", "q", "r"], 60),
    "date": lambda: [f"2024-05-{day % 9 + 1:02}" for day in range(60)],
    "count": lambda: RANDOM.integers(28, size=60),
    "empty": lambda: "",
}


def table(columns):
    pairs = (column.split(":") for column in columns.split())
    return pd.DataFrame({name: COLUMNS[kind]() for name, kind in pairs}).to_csv(index=False)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ("TARGET:flag a:real b:word", "TARGET"),
        ("a:real Class:word spare:empty", "Class"),
        ("Y:flag a:real b:real", "Y"),
        ("y:count a:real b:flag", "y"),
        ("x:real y:real kind:word", "kind"),
        ("class:word a:real label:flag", "label"),
        ("y:flag label:word a:real", "label"),
        ("a:real smoker:flag outcome:flag", "outcome"),
        ("fraud:flag a:real kind:word", "kind"),
    ],
)
def test_the_label_goes_by_its_name_or_else_is_the_last_column(tmp_path, columns, label):
    assert read(tmp_path, table(columns)).preprocessing["table"]["label"] == label


@pytest.mark.parametrize("dataset", ["Table", "ClientFolder"])
@pytest.mark.parametrize(
    ("columns", "candidates"),
    [
        ("fraud:flag a:real booked:date", ["fraud"]),
        ("fraud:flag kind:word a:real", ["fraud", "kind"]),
        ("fraud:flag a:real note:empty", ["fraud"]),
        ("fraud:flag a:real age:count", ["fraud", "age"]),
        ("a:real failed:flag cause:flag", ["failed", "cause"]),
        ("outcome:flag a:real city:word", ["outcome", "city"]),
        ("class:word target:flag a:real", ["class", "target"]),
    ],
)
def test_a_doubtful_label_is_refused_with_candidates_that_work(tmp_path, dataset, columns, candidates):
    place = saved(tmp_path, table(columns))
    place = place if dataset == "Table" else tmp_path
    advice = ADVICE.findall(refusal(place, dataset=dataset))
    assert [run(place, option, dataset).preprocessing["table"]["label"] for option in advice] == candidates


@pytest.mark.parametrize(
    "names",
    [
        ("NETTrain+.txt", "NETValid+.txt", "NETTest+.txt"),
        ("kddtrain.csv", "kddval.csv", "kddtest.csv"),
        ("train.csv", "dev.csv", "test.csv"),
        ("train.csv", "my_validation.csv", "testset.csv"),
    ],
)
def test_each_split_is_known_by_its_files_name(tmp_path, names):
    data = read(tmp_path, dict(zip(names, map(text, (ROWS[:20], ROWS[20:28], ROWS[28:])), strict=True)))
    assert [len(split.rows) for split in data.splits.values()] == [20, 8, 12]


def test_a_file_that_is_not_read_is_named(tmp_path, capsys):
    read(tmp_path, {"train.csv": text(), "extra.csv": text(), "README.md": ""})
    assert "notice: 'extra.csv' in" in capsys.readouterr().err


def test_a_column_of_splits_gives_the_splits_and_is_no_input(tmp_path):
    splits = ["Test", "train", "val", "train", "train"] * 8
    data = read(tmp_path, text([[split, f"{n}.5", str(n % 2)] for n, split in enumerate(splits)], ["split", "x", "y"]))
    (entry,) = data.preprocessing["table"]["columns"]
    for name, first in (("test", 0), ("valid", 2)):
        values = data.splits[name].inputs[data.splits[name].rows][:, 0] * entry["std"] + entry["mean"]
        assert sorted(values) == pytest.approx(np.arange(first, 40, 5) + 0.5, abs=1e-5)
