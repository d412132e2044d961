"""CSV files: what is read, what is fitted, and what is refused."""

import json
from datetime import date

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from small_tables import HEADER, ROWS, changed, read, rewritten, text

import CodeBlocks
from pcngd.data.table import columns
from pcngd.errors import BadInput
from pcngd.runner.naming import run_path


def inputs(examples):
    return examples.inputs[examples.rows]


def with_thousands(value, marks=",."):
    return f"{float(value):,}".translate(str.maketrans(",.", marks)) if "." in value else value


def dated(form):
    return rewritten("day", lambda day: date.fromisoformat(day).strftime(form))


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
    "padding with NULs": text().replace("Rome", "Rome\0\0"),
    "R's row names": "\t".join(HEADER) + "\n" + text([[f"r{n}", *row] for n, row in enumerate(ROWS)], None, "\t"),
    "dollars": rewritten("amount", lambda value: f"${with_thousands(value)}".replace("$-", "-$")),
    "an accountant's dollars": rewritten("amount", lambda value: f"(${value[1:]})" if value < "0" else f"${value}"),
    "euros": rewritten("amount", lambda value: f"{with_thousands(value, '.,')}\xa0€"),
    "a currency's code": rewritten("amount", "CHF {}".format),
    "percent": rewritten("amount", "{}%".format),
    "a unit": rewritten("amount", "{} km/h".format),
    **{form: dated(form) for form in ("%d-%m-%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%Y.%m.%d")},
    **{form: dated(form) for form in ("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%m/%d/%Y 12:00 AM")},
    "order of the columns": text([[*row[3::-1], row[4]] for row in ROWS], [*HEADER[3::-1], "label"]),
}


@pytest.mark.parametrize("twin", TWINS)
def test_an_ordinary_file_gives_the_data_of_its_clean_twin(tmp_path, twin):
    assert read(tmp_path, TWINS[twin]).fingerprint == read(tmp_path, text()).fingerprint


REFUSED = {
    "word among numbers": (changed(8, "amount", "about 3"), r"line 10, column 'amount': 'about 3'.*--text-columns"),
    "underscore": (changed(8, "size", "1_0"), r"line 10, column 'size': '1_0'"),
    "too large": (changed(8, "amount", "1e31"), r"line 10, column 'amount': '1e.31' is beyond"),
    "two decimal marks": (changed(8, "amount", '"1,5"'), r"line 10, column 'amount'.*decimal point"),
    "day or month": (changed(8, "day", "01/02/2024"), r"line 10, column 'day'.*--dates"),
    "no such day": (changed(8, "day", "31/02/2024"), r"line 10, column 'day'.*is no date"),
    "two orders": (dated("%d/%m/%Y").replace("20/03", "03/20"), r"line 21, column 'day'.*day-first"),
    "two units": (rewritten("amount", "{} kg".format).replace("kg", "lb", 1), r"line 2, .*the unit 'kg'"),
    "a fraction among percents": (rewritten("amount", "{}%".format).replace("%", "", 1), r"line 2, .*the unit '%'"),
    "after a cell of two lines": (changed(8, "size", "x").replace("Rome", '"Ro\nme"', 1), r"line 11, column 'size'"),
    "empty label": (changed(8, "label", ""), r"line 10, column 'label': the label is empty"),
    "missing label": (changed(8, "label", "NA"), r"line 10, column 'label'.*stands for a gap"),
    "lookalike label": (changed(8, "label", "OK"), r"line 10, column 'label'.*'OK' and 'ok'"),
    "long row": (changed(8, "city", "Rome, Italy"), r"line 10:.*6 cells.*5 columns"),
    "short row": (text() + "3.5,Rome\n", r"line 42:.*2 cells"),
    "totals": ("name,x,y\na,1,0\na,2,1\nb,3,1\nTotal,6,2\n", r"line 5, column 'name'.*row of totals"),
    "open quote": (changed(8, "label", '"ok'), r"line 10: a quotation mark"),
    "no header": (text(header=None), r"line 1:.*--header-line 0"),
    "stray quotes": (text().replace("Rome", '"Rome', 2), r"line 4: a quotation mark"),
    "measurement as label": (
        text([row[::-1] for row in ROWS], ["a", "b", "c", "d", "e"]),
        r"'e' holds measurements.*--label a ",
    ),
    "header alone": (text([]), "no rows"),
    "empty": ("\n", "is empty"),
    "old spreadsheet": (b"\xd0\xcf\x11\xe0rest", r"is an old Excel workbook.*save it as .xlsx"),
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
    numbers = random.normal(5, 3, (400, 1))
    words = random.choice(["a", "b", "c"], (400, 1))
    numbers[[2, 4, 6], 0], words[[2, 4, 6], 0] = np.nan, ["a", "b", "c"]  # more gaps would be copies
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
        return read(tmp_path, {"train.csv": text(), "TEST.tsv": content})

    first = with_test(text(ROWS[:8]))
    other = with_test(text([["ok", size, "2030-01-01", "Oslo", ""] for size in ("1e9", "2e9")], HEADER[::-1], "\t"))
    assert first.preprocessing == other.preprocessing
    assert np.array_equal(inputs(first.splits["train"]), inputs(other.splits["train"]))
    assert [other.names[label] for label in other.splits["test"].labels] == ["ok"]
    assert inputs(other.splits["test"])[0, 3:].tolist() == [0, 0, 0]  # Oslo is none of the three cities
    with pytest.raises(BadInput, match="lacks the column 'amount'"):
        with_test(text([row[1:] for row in ROWS], HEADER[1:]))


def test_a_test_file_with_doubtful_dates_has_the_training_files_order(tmp_path):
    def fingerprint(form):
        return read(
            tmp_path, {"train.csv": dated(form), "test.csv": "".join(dated(form).splitlines(True)[:9])}
        ).fingerprint

    assert fingerprint("%m/%d/%Y") == fingerprint("%d/%m/%Y") == fingerprint("%Y-%m-%d")


def test_what_only_later_rows_show_is_found(tmp_path, monkeypatch):
    rows = [["" if n < 20 else "x", "" if n < 9 else "3" if n < 30 else "2,5", str(n % 2)] for n in range(40)]
    content = text(rows, ["late text", "late comma", "y"], ";")
    whole = read(tmp_path, content)
    monkeypatch.setattr(columns, "CELLS_TO_JUDGE", 1)
    monkeypatch.setattr(columns, "FEWEST_ROWS_TO_JUDGE", 4)
    assert read(tmp_path, content).fingerprint == whole.fingerprint


def test_it_prints_what_it_read(tmp_path, capsys):
    read(tmp_path, ("Title\n" + TWINS["decimal commas"]).encode("cp1252"))
    printed = capsys.readouterr().out
    assert "40 rows; Windows-1252, separated by semicolons, decimal comma, header in line 2" in printed
    assert "'ok' (30), 'échec' (10)" in printed


def test_each_table_option_has_its_own_run_folder():
    options = [{"label": "a"}, {"drop_columns": "a"}, {"text_columns": "a"}, {"header_line": 0}, {"decimal": "comma"}]
    options += [{"dates": "day-first"}, {"sheet": "a"}]
    assert len({run_path(CodeBlocks.checked({"Dataset": "Table", **option})) for option in [{}, *options]}) == 8


def test_dollars_with_one_comma_are_thousands(tmp_path):
    data = read(tmp_path, rewritten("amount", lambda value: f"${abs(int(float(value))) % 900 + 60_000:,}"))
    assert 60_000 < data.preprocessing["table"]["columns"][0]["mean"] < 61_000


def test_repeated_names_are_numbered(tmp_path, capsys):
    data = read(tmp_path, text().replace("size", "amount"), drop_columns="amount.1")
    assert "the later ones are called 'amount.1'" in capsys.readouterr().err
    assert data.fingerprint == read(tmp_path, text(), drop_columns="size").fingerprint


def test_a_table_gets_a_perceptron_unless_a_network_is_named(tmp_path):
    (tmp_path / "t.csv").write_text(text(), encoding="utf-8")
    params = {"Dataset": "table", "DataFolder": tmp_path / "t.csv", "FolderName": tmp_path}
    assert isinstance(CodeBlocks.Bricks(params).model, CodeBlocks.MultiPerceptron)
    assert CodeBlocks.checked({}).network.Architecture == "CNN"
    with pytest.raises(BadInput, match="CNN takes images"):
        CodeBlocks.Bricks(params | {"Architecture": "CNN"})
