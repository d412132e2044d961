"""The splits that are made for data without a test split."""

import json

import pytest
from runs import data_options

import MainBlock
from pcngd.data.prepare import prepare


def table(tmp_path, counts):
    labels = [name for name, count in counts.items() for _ in range(count)]
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "".join(f"{row}.5,{label}\n" for row, label in enumerate(labels)))
    return path


def rows_of(path, **options):
    data = prepare(data_options({"Dataset": "Table", "DataFolder": path, **options}))
    return {
        name: [set(split.rows[split.labels == number].tolist()) for split in data.splits.values()]
        for number, name in enumerate(data.names)
    }


def test_each_class_is_split_three_to_one_to_one_and_a_small_one_is_named(tmp_path, capsys):
    rows = rows_of(table(tmp_path, {"a": 100, "b": 10, "c": 3, "d": 2, "e": 1}))
    sizes = {name: list(map(len, splits)) for name, splits in rows.items()}
    assert sizes == {"a": [60, 20, 20], "b": [6, 2, 2], "c": [1, 1, 1], "d": [1, 0, 1], "e": [1, 0, 0]}
    assert sorted(row for splits in rows.values() for split in splits for row in split) == list(range(116))
    assert "too small to split three ways: 'd', 'e'" in capsys.readouterr().err


def test_no_seed_replica_or_cut_moves_the_held_out_examples(tmp_path):
    path = table(tmp_path, {"a": 50, "b": 30, "c": 20})
    plain, other = rows_of(path), rows_of(path, seed=5, SampleIndex=2, data_seed=3, imbalance=4, classes="c,a")
    assert [plain[name][1:] for name in "ac"] == [other[name][1:] for name in "ac"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_with_empty_splits_ends_with_null_measures(tmp_path, count):
    data = table(tmp_path, {"a": count, "b": count})
    arguments = f"1 {tmp_path} Table Linear {data} 0.1 2 0 0 --steps 2 --wandb off"
    assert MainBlock.main(arguments.split()) == 0
    last = json.loads(next(tmp_path.rglob("metrics.jsonl")).read_text().splitlines()[-1])
    assert (last["step"], last["valid/recall"], last["valid/macro_recall"]) == (2, [None, None], None)
