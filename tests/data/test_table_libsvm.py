import numpy as np
import pytest
from runs import data_options

from pcngd.data.prepare import prepare
from pcngd.errors import BadInput

LINES = ["+1 1:2 3:-4", "-1 ", "-1 qid:7 2:0.5 # a comment", "", "1 3:1"]


def read(folder, train, test="-1 1:1 4:9\n-1 1:1 4:8\n", encoding="utf-8"):
    (folder / "train.txt").write_text("\r\n".join(train), encoding=encoding)
    (folder / "test.txt").write_text(test)
    return prepare(data_options({"Dataset": "Table", "DataFolder": folder}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_features_are_scaled_by_their_largest_size_in_training(tmp_path, encoding):
    data = read(tmp_path, LINES, encoding=encoding)
    train, test = data.splits["train"], data.splits["test"]
    assert data.names == ["-1", "1"]
    assert train.inputs[train.rows].tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, -1], [0, 0, 0.25]]
    assert test.inputs[test.rows].tolist() == [[0.5, 0, 0]]  # training never saw index 4


def test_indices_may_begin_at_zero(tmp_path):
    train = read(tmp_path, ["0 0:1", "1 1:1"], "0 0:1").splits["train"]
    assert np.array_equal(train.inputs[train.rows], np.eye(2))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3:1 2:1", "sorted"),
        ("1 2:x", "as LIBSVM"),
        ("1 2:nan", "NaN"),
        ("0.5 2:1", "no whole number"),
        ("1 100001:1", "limit of 100,000"),
        ("1 99999999999999:1", "limit of 100,000"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(BadInput, match=f"train.txt, line 6: .*{cause}"):
        read(tmp_path, [*LINES, line, *LINES])
