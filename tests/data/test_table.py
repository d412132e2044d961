"""CSV files: what is read, what is fitted, and what is refused."""

import json

import numpy as np
import pytest
from runs import data_options
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import CodeBlocks
from pcngd.data.prepare import prepare
from pcngd.data.table import layout
from pcngd.errors import BadInput
from pcngd.runner.naming import run_path

HEADER = ["amount", "city", "day", "size", "label"]
CITIES, LABELS = ["Zürich", "New York", "Rome"], ["échec", "ok", "ok", "ok"]
ROWS = [
    [str(row * 7919 % 4000 - 500.25), CITIES[row % 3], f"2024-03-{row % 28 + 1:02}", str(row % 7), LABELS[row % 4]]
    for row in range(40)
]


def text(rows=ROWS, header=HEADER, separator=",", cell=lambda value: value):
    return "".join(separator.join(map(cell, row)) + "\n" for row in [header, *rows] if row)


def changed(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][HEADER.index(column)] = value
    return text(rows)


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepare(data_options({"Dataset": "Table", "DataFolder": path, **options}))


def inputs(examples):
    return examples.inputs[examples.rows]


def with_thousands(value, marks=",."):
    return f"{float(value):,}".translate(str.maketrans(",.", marks)) if "." in value else value


TWINS = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "spaces": text(separator="  ", cell='"{}"'.format),
    "decimal commas": text(separator=";").replace(".", ","),
    "thousands commas": text(cell=lambda value: f'"{with_thousands(value)}"'),
    "thousands points": text(separator=";", cell=lambda value: with_thousands(value, ".,")),
    "typographic minus": text().replace("\n-", "\n−"),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text(separator="\t").encode("utf-16"),
    "UTF-16 without its mark": text().encode("utf-16-be"),
    "Windows-1252": text().encode("cp1252"),
    "Windows line ends": text().replace("\n", "\r\n"),
    "Mac line ends": text().replace("\n", "\r"),
    "empty rows": text().replace("\n", "\n\n ,,,,\n"),
    "title": "Sales, by city\n\n" + text(),
    "padded title": "Sales,,,,\nExported,today,,,\n" + text(),
    "sep line": "sep=;\n" + text(separator=";"),
    "stray spaces": text(cell=" {} ".format),
    "spaces around quotes": text(cell=' "{}" '.format),
    "trailing separator": text().replace("\n", ",\n"),
    "separate accents": text().replace("é", "e\u0301", 3).replace("ü", "u\u0308", 3),
    "letter case of a category": text().replace("Rome", "ROME", 4),
    "period after a category": text().replace("Rome", "Rome.", 1),
    "order of the columns": text([[*row[3::-1], row[4]] for row in ROWS], [*HEADER[3::-1], "label"]),
}


@pytest.mark.parametrize("twin", TWINS)
def test_an_ordinary_file_gives_the_data_of_its_clean_twin(tmp_path, twin):
    assert read(tmp_path, TWINS[twin]).fingerprint == read(tmp_path, text()).fingerprint


REFUSED = {
    "word among numbers": (changed(8, "amount", "about 3"), r"line 10, column 'amount': 'about 3'.*--text-columns"),
    "underscore": (changed(8, "size", "1_0"), r"line 10, column 'size': '1_0'"),
    "infinity": (changed(8, "amount", "inf"), r"line 10, column 'amount': 'inf'"),
    "two decimal marks": (changed(8, "amount", '"1,5"'), r"line 10, column 'amount'.*decimal point"),
    "day first": (changed(8, "day", "01/02/2024"), r"line 10, column 'day'.*2024-01-31"),
    "units": (text([[f"{row[0]} kg", *row[1:]] for row in ROWS]), r"line 2, column 'amount'.*no plain number"),
    "empty label": (changed(8, "label", ""), r"line 10, column 'label': the label is empty"),
    "missing label": (changed(8, "label", "NA"), r"line 10, column 'label'.*stands for a gap"),
    "lookalike label": (changed(8, "label", "OK"), r"line 10, column 'label'.*'OK' and 'ok'"),
    "long row": (changed(8, "city", "Rome, Italy"), r"line 10:.*6 cells.*5 columns"),
    "short row": (text() + "3.5,Rome\n", r"line 42:.*2 cells"),
    "totals": ("name,x,y\na,1,0\na,2,1\nb,3,1\nTotal,6,2\n", r"line 5, column 'name'.*row of totals"),
    "open quote": (changed(8, "label", '"ok'), r"line 10: a quotation mark"),
    "no header": (text(header=None), r"line 1:.*--header-line 0"),
    "same name twice": (text().replace("size", "city"), r"2 columns are called 'city'"),
    "measurement as label": (text([row[::-1] for row in ROWS], HEADER[::-1]), r"column 'amount'.*--label"),
    "header alone": (text([]), "no rows"),
    "empty": ("\n", "is empty"),
    "spreadsheet": (b"PK\x03\x04rest", "save the table as CSV"),
    "too wide": (text([["1"] * 100_001], [f"c{n}" for n in range(100_001)]), "100,001 columns.*limit is 100,000"),
    "too many classes": (text([["1", f"c{n}"] for n in range(50_001)], ["x", "y"]), "limit is 50,000"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_file_is_refused_with_its_place_and_cause(tmp_path, case):
    with pytest.raises(BadInput, match=REFUSED[case][1]):
        read(tmp_path, REFUSED[case][0])


def test_a_fraction_or_thousands_is_left_to_the_user(tmp_path):
    content = text([["1,250", str(row % 2)] for row in range(10)], ["x", "y"], ";")
    with pytest.raises(BadInput, match=r"line 2, column 'x': '1,250'.*--decimal"):
        read(tmp_path, content)
    for mark, value in (("comma", 1.25), ("point", 1250)):
        assert read(tmp_path, content, decimal=mark).preprocessing["table"]["columns"][0]["mean"] == value


def test_options_settle_what_was_refused(tmp_path):
    assert read(tmp_path, text(header=None), header_line=0).fingerprint == read(tmp_path, text()).fingerprint
    assert read(tmp_path, changed(8, "label", "OK"), text_columns="label").names == ["ok", "échec", "OK"]
    plan = read(tmp_path, changed(8, "size", "7+"), text_columns="SIZE", drop_columns="1,day").preprocessing
    assert [(entry["name"], entry["kind"]) for entry in plan["table"]["columns"]] == [
        ("city", "text"),
        ("size", "text"),
    ]
    assert sorted(read(tmp_path, text(), label="city").names) == ["New York", "Rome", "Zürich"]


def test_numeric_labels_go_by_value_but_codes_keep_their_zeros(tmp_path):
    def names(labels):
        return read(tmp_path, text([[f"{n}.5", label] for n, label in enumerate(labels * 5)], ["x", "y"])).names

    assert names(["+1", "1.0", "1", "-1"]) == ["1", "-1"]
    assert names(["007", "007", "7"]) == ["007", "7"]


def test_inputs_are_scikit_learns_fitted_on_the_rows_that_a_cut_keeps(tmp_path):
    random = np.random.default_rng(0)
    numbers = np.where(random.random((400, 1)) < 0.1, np.nan, random.normal(5, 3, (400, 1)))
    words = random.choice(["a", "b", "c"], (400, 1))
    rows = [
        [str(x[0]).replace("nan", ""), w[0], str(n % 2)] for n, (x, w) in enumerate(zip(numbers, words, strict=True))
    ]
    data = read(tmp_path, text(rows, ["x", "w", "y"]), imbalance=4)
    train = data.splits["train"].rows
    assert data.counts == [120, 30]
    filled = SimpleImputer(strategy="median").fit(numbers[train]).transform(numbers)
    expected = np.hstack(
        [
            StandardScaler().fit(filled[train]).transform(filled),
            np.isnan(numbers),
            OneHotEncoder(sparse_output=False).fit(words[train]).transform(words),
        ]
    )
    for examples in data.splits.values():
        np.testing.assert_allclose(inputs(examples), expected[examples.rows], atol=1e-6)
    json.dumps(data.preprocessing, allow_nan=False)


def test_a_test_file_goes_by_names_and_changes_nothing_in_training(tmp_path):
    def with_test(content):
        (tmp_path / "train.csv").write_text(text(), encoding="utf-8")
        (tmp_path / "TEST.tsv").write_text(content, encoding="utf-8")
        return prepare(data_options({"Dataset": "Table", "DataFolder": tmp_path}))

    first = with_test(text(ROWS[:8]))
    other = with_test(text([["ok", "1e9", "2030-01-01", "Oslo", ""]] * 2, HEADER[::-1], "\t"))
    assert first.preprocessing == other.preprocessing
    assert np.array_equal(inputs(first.splits["train"]), inputs(other.splits["train"]))
    assert [other.names[label] for label in other.splits["test"].labels] == ["ok"]
    assert inputs(other.splits["test"])[0, 3:].tolist() == [0, 0, 0]  # Oslo is none of the three cities
    with pytest.raises(BadInput, match="lacks the column 'label'"):
        with_test(text([row[:4] for row in ROWS], HEADER[:4]))


def test_the_size_of_a_chunk_changes_nothing(tmp_path, monkeypatch):
    rows = [["" if n < 20 else "x", "" if n < 9 else "3" if n < 30 else "2,5", str(n % 2)] for n in range(40)]
    content = text(rows, ["late text", "late comma", "y"], ";")
    whole = read(tmp_path, content)
    monkeypatch.setattr(layout, "CELLS_AT_ONCE", 1)
    monkeypatch.setattr(layout, "FEWEST_ROWS_AT_ONCE", 4)
    assert read(tmp_path, content).fingerprint == whole.fingerprint


@pytest.mark.parametrize("identifier", [str, "T-{:05}".format])
def test_an_identifier_gets_a_notice_until_it_is_dropped(tmp_path, capsys, identifier):
    content = text([[identifier(n), *row] for n, row in enumerate(ROWS)], ["ref", *HEADER])
    read(tmp_path, content)
    assert "'ref' looks like an identifier" in capsys.readouterr().err
    assert read(tmp_path, content, drop_columns="ref").fingerprint == read(tmp_path, text()).fingerprint
    assert "identifier" not in capsys.readouterr().err


def test_it_prints_what_it_read(tmp_path, capsys):
    read(tmp_path, ("Title\n" + TWINS["decimal commas"]).encode("cp1252"))
    printed = capsys.readouterr().out
    assert "40 rows; Windows-1252, separated by semicolons, decimal comma, header in line 2" in printed
    assert "'ok' (30), 'échec' (10)" in printed


def test_each_table_option_has_its_own_run_folder():
    options = [{"label": "a"}, {"drop_columns": "a"}, {"text_columns": "a"}, {"header_line": 0}, {"decimal": "comma"}]
    assert len({run_path(CodeBlocks.checked({"Dataset": "Table", **option})) for option in [{}, *options]}) == 6
