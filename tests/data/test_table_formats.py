"""Every format gives the data of the same table as CSV."""

import bz2
import gzip
import io
import lzma
import zipfile
from decimal import Decimal

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_tables import HEADER, ROWS, read, text

from pcngd.data import limits
from pcngd.errors import BadInput

FRAME = pd.read_csv(io.StringIO(text()), parse_dates=["day"])


def workbook(**sheets):
    content = io.BytesIO()
    with pd.ExcelWriter(content) as writer:
        for title, (frame, place) in sheets.items():
            frame.to_excel(writer, sheet_name=title, index=False, **place)
    return content.getvalue()


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, text())
    return content.getvalue()


def arff(rows, order=range(5), more=""):
    kinds = ["real [0, 9]", "{Zürich, 'New York', Rome}", 'date "yyyy-MM-dd"', "integer", "{ok,échec}"]
    attributes = "".join(f"@ATTRIBUTE '{HEADER[place]}' {kinds[place]}\n" for place in order)
    data = text([[row[place] for place in order] for row in rows], None, ", ").replace("New York", "'New York'")
    return f"% Who's who\n@relation sales\n{attributes}{more}@data\n% it's, 'a comment\n{data}"


NOTES = pd.DataFrame({"Notes": ["Exported today"]}), {}
FORMATS = {
    "gzip": gzip.compress(text().encode("cp1252")),
    "bzip2": bz2.compress(text().encode()),
    "xz": lzma.compress(text().encode()),
    "zip": zipped("table.csv", "__MACOSX/._table.csv"),
    "xlsx": workbook(data=(FRAME, {})),
    "xlsx between notes and off the corner": workbook(a=NOTES, b=(FRAME, {"startrow": 2, "startcol": 1}), c=NOTES),
    "xlsx of text": workbook(data=(pd.DataFrame(ROWS, columns=HEADER), {})),
    "Parquet": FRAME.to_parquet(),
    "Parquet of other types": FRAME.assign(amount=FRAME.amount.map(str).map(Decimal), day=FRAME.day.dt.date)
    .astype({"city": "category", "size": "Int8"})
    .set_index("city")
    .assign(lists=[[1]] * 40)
    .to_parquet(),
    "JSON lines": FRAME.to_json(orient="records", lines=True, date_format="iso"),
    "JSON list": FRAME.to_json(orient="records", indent=2, date_format="iso"),
    "ARFF": arff(ROWS),
    "KEEL": arff(ROWS, [4, 0, 1, 2, 3], "@inputs amount, city, day, size\n@outputs label\n").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_gives_the_data_of_its_csv_twin(tmp_path, form):
    assert read(tmp_path, FORMATS[form]).fingerprint == read(tmp_path, text()).fingerprint


@pytest.mark.parametrize("form", ["xlsx", "Parquet", "ARFF", "gzip"])
def test_a_test_file_may_have_another_format(tmp_path, form):
    twins = (read(tmp_path, {"train.csv": text(), "test.x": test}) for test in (FORMATS[form], text()))
    assert len({data.fingerprint for data in twins}) == 1


def test_a_stored_fraction_is_never_thousands(tmp_path):
    frame = pd.DataFrame({"a": [1.125] * 10, "b": ["2,5"] * 10, "c": [Decimal("3.125")] * 10, "y": [0, 1] * 5})
    for content in (workbook(data=(frame.astype({"c": float}), {})), frame.to_parquet()):
        assert [entry["mean"] for entry in read(tmp_path, content).preprocessing["table"]["columns"]] == [
            1.125,
            2.5,
            3.125,
        ]


def test_the_fullest_sheet_is_read_unless_another_is_named(tmp_path, capsys):
    content = workbook(small=(FRAME[:20], {}), large=(FRAME, {}))
    assert sum(read(tmp_path, content).counts) == 24
    assert "--sheet chooses another" in capsys.readouterr().err
    assert sum(read(tmp_path, content, sheet="small").counts) == 12


def test_a_nominal_attribute_is_text_even_if_it_is_digits(tmp_path):
    plan = read(tmp_path, arff(ROWS).replace("integer", "{0,1,2,3,4,5,6}")).preprocessing["table"]["columns"]
    assert [entry["kind"] for entry in plan] == ["number", "text", "date", "text"]


@pytest.mark.parametrize(
    "names", [("sales.data", "sales.test"), ("my_train.csv", "my-test.csv"), ("train.csv.gz", "test.csv.gz")]
)
def test_a_pair_of_files_is_known_by_its_names(tmp_path, names):
    dotted = "|1x3 Cross validator\n" + text([[*row[:4], row[4] + "."] for row in ROWS[:16]], None, ", ")
    data = read(tmp_path, {names[0]: text(header=None), names[1]: dotted, "sales.names": "…"}, header_line=0)
    assert (data.names, [len(split.rows) for split in data.splits.values()]) == (["ok", "échec"], [40, 8, 8])


def test_a_file_wins_over_its_packed_copy(tmp_path):
    assert sum(read(tmp_path, {"train.csv": text(ROWS[:20]), "train.csv.gz": FORMATS["gzip"]}).counts) == 12


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zip", "xlsx", "Parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "MOST_UNPACKED", len(text()) - 1)
    with pytest.raises(BadInput, match="unpacks to more than the limit"):
        read(tmp_path, FORMATS[form])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped("a.csv", "b.csv"), "an archive of 2 files"),
        (FORMATS["gzip"][:-20], "cannot read"),
        (arff([]) + "{0 1, 4 ok}\n", "sparse ARFF"),
        (arff(ROWS).replace("\n3418.75", "\nmuch"), "line 11, column 'amount'"),
        (workbook(data=(FRAME.replace(3418.75, "much"), {"startrow": 1})), "line 4, column 'amount'"),
        (workbook(data=(pd.DataFrame(), {})), "is empty"),
        ('{"a": 1, "y": 0}\n{"a": 2, "y"\n', "line 2: this is no whole JSON"),
        (FRAME.to_json(date_format="iso"), "is one JSON object"),
        (b"SQLite format 3\0", "is an SQLite database"),
        (FRAME.to_html(), "is an XML or HTML document"),
        (zipped("x.npy", "y.npy"), "the Dataset Arrays reads"),
    ],
    ids=[
        "archive",
        "cut short",
        "sparse",
        "ARFF",
        "xlsx",
        "empty workbook",
        "JSON",
        "columns",
        "SQLite",
        "HTML",
        "npz",
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, content)


@settings(max_examples=20)
@given(st.sampled_from(["zip", "xlsx", "Parquet", "KEEL"]), st.integers(0, 9999), st.binary(min_size=1, max_size=3))
def test_a_damaged_file_gives_two_classes_or_a_refusal(tmp_path_factory, form, place, damage):
    content = FORMATS[form].encode() if form == "KEEL" else FORMATS[form]
    place %= len(content)
    try:
        data = read(tmp_path_factory.mktemp("damaged"), content[:place] + damage + content[place + len(damage) :])
    except BadInput as refusal:
        assert "\n" not in str(refusal)
    else:
        assert len(data.names) >= 2
