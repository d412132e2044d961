"""The options that a message gives work when they are pasted after the command."""

import re

import numpy as np
import pytest
from small_tables import ADVICE, HEADER, ROWS, changed, refusal, rewritten, run, saved, text

from pcngd.data import limits

LIBSVM = "".join(f"{n % 2} 1:{n}\n" for n in range(20))


def labelled(*labels):
    return text([[f"{n}.5", f'"{label}"'] for n, label in enumerate(labels * 6)], ["x", "y"])


TWO = ["ok", "échec"]
# The file, the options so far, and the classes that each piece of advice leads to.
PASTED = {
    "word among numbers": (changed(8, "size", "7+"), "", [TWO, TWO]),
    "two faulty columns": (changed(8, "size", "7+").replace("-500.25", "few"), "", [TWO, TWO]),
    "further options": (changed(8, "size", "7+"), "--text-columns day --drop-columns city", [TWO, TWO]),
    "awkward name": (changed(8, "size", "7+").replace("size", '"size, $(m)"').replace("day", "4"), "", [TWO, TWO]),
    "name with a space": (changed(8, "size", "7+").replace("size", "-the size"), "", [TWO, TWO]),
    "two decimal marks": (changed(8, "amount", '"1,5"'), "", [TWO, TWO]),
    "two units": (rewritten("amount", "{} kg".format).replace("kg", "lb", 1), "", [TWO, TWO]),
    "no date": (changed(8, "day", "soon"), "", [TWO, TWO]),
    "fault in the test file": ({"train.csv": text(), "test.csv": changed(8, "size", "7+")}, "", [TWO, TWO]),
    "fraction or thousands": (rewritten("amount", lambda value: "1,250"), "", [TWO, TWO]),
    "only in the test file": (
        {"train.csv": text(), "test.csv": text([["1.250", *row[1:]] for row in ROWS], separator=";")},
        "",
        [TWO, TWO],
    ),
    "day or month": (rewritten("day", lambda day: f"0{int(day[-2:]) % 9 + 1}/03/2024"), "", [TWO, TWO]),
    "no header": (text(header=None), "", [TWO, TWO]),
    "empty label": (changed(8, "label", ""), "", [TWO]),
    "missing labels among numbers": (labelled("-1", "-1.0", "+1", "?", ""), "", [["-1+-1.0", "+1"]]),
    "lookalikes": (changed(9, "label", "OK"), "", [["ok+OK", "échec"], [*TWO, "OK"]]),
    "awkward lookalikes": (labelled("a,b", "a,b", "A,B", "c+"), "", [["a,b+A,B", "c+"], ["a,b", "A,B", "c+"]]),
    "fractions as labels": (labelled("0.5", "1.5"), "", [["0.5", "1.5"]]),
    "class of the test file alone": ({"train.csv": text(), "test.csv": changed(8, "label", "new")}, "", [TWO]),
    "clients of LIBSVM": (LIBSVM, "--algorithm FedAvg --partition column:1", [["0", "1"]]),
}


@pytest.mark.parametrize("case", PASTED)
def test_each_option_of_a_refusal_ends_it(tmp_path, case):
    content, options, classes = PASTED[case]
    place = saved(tmp_path, content)
    advice = ADVICE.findall(refusal(place, options))
    assert [run(place, f"{options} {one}").names for one in advice] == classes


@pytest.mark.parametrize(
    ("header", "line"), [("Title\n0,1,2,3,4", 2), ("Title\namount,,day,size,label", 2)], ids=["numbers", "a gap"]
)
def test_the_advised_header_line_is_the_header(tmp_path, header, line):
    place = saved(tmp_path, f"{header}\n{text(header=None)}")
    assert ADVICE.findall(refusal(place))[-1].strip() == f"--header-line {line}"
    assert run(place, f"--header-line {line}").counts == [18, 6]


MEASUREMENT_LAST = text([row[::-1] for row in ROWS], [*HEADER[:0:-1], "target"])
# The message names an option, and the user knows its value.
COMPLETED = {
    "measurement as label": (MEASUREMENT_LAST, "", "--label", "--label label"),
    "dropped label": (text(), "--drop-columns label", "--label", "--drop-columns label --label city"),
    "label as clients": (
        text(),
        "--algorithm FedAvg --partition column:5",
        "--label",
        "--algorithm FedAvg --partition column:5 --label city",
    ),
    "empty header line": ("\n" + text(), "--header-line 1", "leave it out", ""),
    "options for LIBSVM": (LIBSVM, "--label 1 --dates day-first", "--label and --dates; leave that out", ""),
}


@pytest.mark.parametrize("case", COMPLETED)
def test_the_option_that_a_refusal_names_ends_it(tmp_path, case):
    content, options, named, corrected = COMPLETED[case]
    place = saved(tmp_path, content)
    assert named in refusal(place, options)
    assert len(run(place, corrected).names) > 1


def test_dropping_columns_brings_a_table_under_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_COLUMNS", 5)
    place = saved(tmp_path, text())
    assert "--drop-columns" in refusal(place)
    assert run(place, "--drop-columns city").shape == (3,)


def test_a_stray_label_gets_a_warning_whose_options_drop_or_merge_it(tmp_path, capsys):
    place = saved(tmp_path, labelled("no", "no", "yes").replace("yes", "y", 1))
    run(place)
    warning = capsys.readouterr().err
    assert re.search(
        r"!!! warning.*'y': 1 of 18 examples, first in \S+, line 4,.*1/3 of every step", warning, re.DOTALL
    )
    assert [run(place, one).names for one in ADVICE.findall(warning)] == [["no", "yes"], ["no", "yes+y"]]
    assert "warning" not in capsys.readouterr().err


def test_a_rare_class_of_two_is_no_stray(tmp_path, capsys):
    run(saved(tmp_path, labelled("no", "no", "no") + "1,yes\n"))
    assert "warning" not in capsys.readouterr().err


def save_arrays(path, labels, **more):
    x = np.arange(len(labels), dtype=float)
    np.savez(path, x_train=x, y_train=labels, x_test=x, y_test=labels, **more)
    return path


def test_a_stray_label_in_arrays_is_named_with_its_row(tmp_path, capsys):
    path = save_arrays(tmp_path / "a.npz", [-100, *[0, 1] * 10, 11])
    run(path, dataset="Arrays")
    warning = capsys.readouterr().err
    assert "first in y_train[21]" in warning
    assert run(path, ADVICE.findall(warning)[0], "Arrays").names == ["0", "1"]


@pytest.mark.parametrize("missing", [np.nan, -100, "nan"])
@pytest.mark.parametrize("has_domains", [False, True])
def test_nan_and_minus_100_are_no_class_in_arrays(tmp_path, capsys, missing, has_domains):
    domains = {"domain_train": [0] * 24, "domain_test": [1] * 24} if has_domains else {}
    data = run(save_arrays(tmp_path / "a.npz", [0, missing, 1] * 8, **domains), dataset="Arrays")
    assert sorted(data.names) == ["0", "1"]
    for part in data.splits.values():
        assert (part.inputs[part.rows][:, 0] % 3 == 2 * np.array(data.names, int)[part.labels]).all()
    assert "8 labels of y_train" in capsys.readouterr().err
