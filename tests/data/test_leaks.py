"""No score from copies, identifiers or the label under another name; and honest columns stay."""

import numpy as np
import pandas as pd
import pytest
from runs import data_options
from small_tables import follow, refusal

from pcngd.data.prepare import prepare

ROWS = 200
RANDOM = np.random.default_rng(0)
RARE = np.arange(ROWS) >= 160  # the file is sorted by class
NOISE = pd.DataFrame({"a": RANDOM.normal(size=ROWS), "b": RANDOM.normal(size=ROWS), "label": np.where(RARE, "r", "c")})
COUNT = np.arange(ROWS)


def saved(folder, frame, dataset="Table"):
    """A table, or the same rows dealt out to three clients."""
    if dataset == "Table":
        frame.to_csv(folder / "t.csv", index=False)
        return folder / "t.csv"
    for client in range(3):
        frame[client::3].to_csv(folder / f"client{client}.csv", index=False)
    return folder


def read(folder, frame, dataset="Table", **options):
    return prepare(data_options({"Dataset": dataset, "DataFolder": saved(folder, frame, dataset), **options}))


def used(data):
    return {entry["name"] for entry in data.preprocessing["table"]["columns"]}


def contents(examples):
    return {row.tobytes() for row in examples.inputs[examples.rows]}


def assert_splits_share_nothing(data, rows):
    train, valid, test = map(contents, data.splits.values())
    assert not (train & valid or train & test or valid & test)
    assert sum(len(split.rows) for split in data.splits.values()) == rows
    assert all(len(set(split.labels)) == len(data.names) for split in data.splits.values())
    assert not any(map(any, data.copies.values()))


OVERSAMPLED = pd.concat([NOISE, *[NOISE[RARE]] * 4]).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("dataset", "options"), [("Table", {}), ("Table", {"valid_from": "train"}), ("ClientFolder", {})], ids=str
)
def test_copied_rows_stay_in_one_split_even_with_new_row_numbers(tmp_path, dataset, options):
    data = read(tmp_path, OVERSAMPLED.assign(row=range(360)), dataset, **options)
    assert_splits_share_nothing(data, 360)
    assert used(data) == {"a", "b"}
    assert "160 of the 360 examples repeat" in data.cautions[-1] and "'r' these are 160 of 200" in data.cautions[-1]


def test_copied_libsvm_rows_stay_in_one_split(tmp_path):
    lines = [f"{int(label == 'r')} 1:{a} 4:{b}\n" for a, b, label in OVERSAMPLED.itertuples(index=False)]
    (tmp_path / "t").write_text("".join(lines))
    assert_splits_share_nothing(prepare(data_options({"Dataset": "Table", "DataFolder": tmp_path / "t"})), 360)


def test_copies_in_the_users_own_splits_are_counted_by_class(tmp_path, capsys):
    x = RANDOM.normal(size=(40, 3))
    y = np.arange(40) % 2
    tested = [1, 3, 5, 0, *range(30, 40)]
    arrays = {"x_test": x[tested].astype(np.float32), "y_test": y[tested], "X_val": x[20:30], "Y_val": y[20:30]}
    np.savez(tmp_path / "a.npz", x_train=x[:20], y_train=y[:20], **arrays)
    data = prepare(data_options({"Dataset": "Arrays", "DataFolder": tmp_path / "a.npz"}))
    assert data.copies == {"valid": [0, 0], "test": [1, 3]}
    assert "3 of 8 in '1', 1 of 6 in '0'" in capsys.readouterr().err


def test_rows_that_are_bound_to_be_equal_are_split_like_any_others(tmp_path):
    data = read(tmp_path, NOISE.assign(a=COUNT % 2, b=COUNT % 3))
    assert [len(split.rows) for split in data.splits.values()] == [120, 40, 40]


def spoilt(values, count):
    """With the first few of each class swapped."""
    values = values.copy()
    values[:count], values[160 : 160 + count] = values[160], values[0]
    return values


LEFT_OUT = {
    "row number": {"n": COUNT},
    "falling number": {"n": 9000 - 7 * COUNT},
    "shuffled row number": {"n": RANDOM.permutation(ROWS)},
    "count that starts again": {"Unnamed: 0": COUNT % 160},
    "sparse identifier": {"customerID": RANDOM.choice(10**7, ROWS, replace=False)},
    "patient with several rows": {"patient_id": COUNT // 2},
    "renamed label": {"left": np.where(RARE, "Yes", "No")},
    "inverted label": {"stayed": 1 - RARE},
    "finer label": {"attack": np.where(RARE, RANDOM.choice(["dos", "probe"], ROWS), "normal")},
    "filled in one class": {"salary": np.where(RARE, RANDOM.normal(size=ROWS), np.nan)},
    "free text in one class": {"why": np.where(RARE, [f"left after {n} days" for n in COUNT], "")},
    "numbered like an amount": {"name": [f"obs {n}" for n in COUNT]},
    "gaps in one class": {"reason": np.where(RARE, "", RANDOM.choice(["x", "y"], ROWS))},
    "gaps in nearly all of one class": {"boat": spoilt(np.where(RARE, "A", ""), 1)},
    "gaps in most of one class and no other": {"body": np.where(RARE & (COUNT % 4 > 0), np.nan, NOISE.a**2)},
}


@pytest.mark.parametrize("case", LEFT_OUT)
def test_a_leaking_column_is_left_out_and_the_advice_keeps_it(tmp_path, capsys, case):
    (name,) = LEFT_OUT[case]
    data = read(tmp_path, NOISE.assign(**LEFT_OUT[case]))
    assert used(data) == {"a", "b"}
    assert f"{name!r} is left out" in data.cautions[0]
    kept = follow(tmp_path / "t.csv", capsys.readouterr().err.splitlines()[0])
    assert name in used(kept) and "kept as asked" in kept.cautions[0]


@pytest.mark.parametrize("case", ["row number", "sparse identifier", "renamed label", "filled in one class"])
def test_clients_tables_lose_the_same_columns(tmp_path, case):
    assert used(read(tmp_path, NOISE.assign(**LEFT_OUT[case]), "ClientFolder")) == {"a", "b"}


def test_a_leak_is_found_where_each_client_has_one_class(tmp_path):
    for name, rows in NOISE.assign(**LEFT_OUT["renamed label"]).groupby("label"):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    data = prepare(data_options({"Dataset": "ClientFolder", "DataFolder": tmp_path}))
    assert used(data) == {"a", "b"} and len(data.cautions) == 1


def test_a_text_identifier_and_a_one_hot_label_are_left_out(tmp_path):
    one_hot = {f"is_{number}": number == COUNT % 3 for number in range(3)}
    codes = [f"{number:x}-{chr(65 + number % 26) * 3}" for number in RANDOM.permutation(ROWS)]
    assert used(read(tmp_path, NOISE.assign(label=COUNT % 3, ref=codes, **one_hot))) == {"a", "b"}


def test_a_leak_is_judged_by_the_chosen_classes(tmp_path):
    frame = NOISE.assign(label=COUNT % 4, is_high=COUNT % 4 > 1)
    assert "is_high" in used(read(tmp_path, frame))
    assert "is_high" not in used(read(tmp_path, frame, classes="0+1,2+3"))


CAUTIONED = {
    "measurement that separates": {"score": RANDOM.random(ROWS) + RARE},
    "test that is nearly always right": {"test": spoilt(RARE * 1, 1)},
    "a flag for each cause": {f"cause{number}": 1 * (RARE & (number == COUNT % 3)) for number in range(3)},
}


@pytest.mark.parametrize("case", CAUTIONED)
def test_a_column_that_may_be_honest_is_kept_with_a_caution(tmp_path, case):
    data = read(tmp_path, NOISE.assign(**CAUTIONED[case]))
    assert used(data) == {"a", "b", *CAUTIONED[case]}
    (caution,) = data.cautions
    assert all(repr(name) in caution for name in CAUTIONED[case])


@pytest.mark.parametrize("dataset", ["Table", "ClientFolder"])
def test_ordinary_columns_are_kept_in_silence(tmp_path, dataset):
    honest = {
        "income": RANDOM.integers(10**4, 10**6, ROWS),
        "age": RANDOM.integers(18, 70, ROWS),
        "hour": COUNT % 24,
        "type_id": RANDOM.integers(8, size=ROWS),
        "lipid": RANDOM.integers(10**5, size=ROWS),
        "useful": RANDOM.normal(2 * RARE),
        "often missing": np.where(RANDOM.random(ROWS) < 0.1 + 0.5 * RARE, np.nan, NOISE.b**2),
        "constant": 1,
        "day of the study": COUNT % 50 + COUNT // 50 * 3,
    }
    data = read(tmp_path, NOISE.assign(**honest), dataset)
    assert used(data) == {"a", "b", *honest} and not data.cautions


def test_noise_with_few_values_is_no_suspect_beside_a_very_rare_class(tmp_path):
    frame = pd.DataFrame({"a": RANDOM.normal(size=2000), "b": RANDOM.integers(2, size=2000), "y": np.arange(2000) < 30})
    assert not read(tmp_path, frame).cautions


def test_a_table_of_nothing_but_a_leak_is_refused_with_the_way_to_keep_it(tmp_path):
    place = saved(tmp_path, NOISE[["label"]].assign(**LEFT_OUT["renamed label"]))
    assert used(follow(place, refusal(place))) == {"left"}
