"""No row and no signal is lost: quotes, dates, times, infinities, formulas and free text."""

import csv
import io
from datetime import date, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from small_tables import ADVICE, read, refusal, run, saved, text

from pcngd.data.options import DataOptions
from pcngd.data.table import read_new
from pcngd.errors import BadInput


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def values_of(folder, cells, typed=False):
    """What a column's cells become, before they are standardised."""
    rows = [["x", "y"], *([cell, "ab"[number % 2]] for number, cell in enumerate(cells))]
    csv.writer(file := io.StringIO()).writerows(rows)
    content = workbook(rows) if typed else file.getvalue()
    form = read(folder, {"train.x": content, "test.x": content}).preprocessing["table"]
    (entry,) = form["columns"]
    inputs, _ = read_new(folder / "train.x", form | {"columns": [entry | {"mean": 0, "std": 1}]}, DataOptions())
    return inputs[np.arange(len(cells))][:, 0].tolist()


MONTHS = [date(2015, 3, 1), date(2019, 11, 1), date(1999, 5, 1)]
DAYS = [date(2015, 3, 14), date(2019, 11, 2), date(1999, 5, 31)]


@pytest.mark.parametrize(
    ("days", "form"),
    [
        *((MONTHS, form) for form in ("%b-%Y", "%B %Y", "%b-%y", "%Y-%m", "%m/%Y", "%Y %b")),
        *((DAYS, form) for form in ("%A, %B %d, %Y", "%d.%m.%y", "%d%b%Y", "%Y-%b-%d", "%a, %d %b %Y 00:00:00 GMT")),
    ],
)
def test_dates_become_days_since_1970(tmp_path, days, form):
    assert values_of(tmp_path, [day.strftime(form) for day in days]) == [(day - date(1970, 1, 1)).days for day in days]


@pytest.mark.parametrize(
    "seconds",
    [
        {"09:30": 34200, "0:05": 300, "23:59:30": 86370},
        {"12:05 AM": 300, "12:30 pm": 45000, "9 PM": 75600},
        {"26:10:00": 94200, "1 day, 2:03:04": 93784, "0 days 00:00:01.5": 1.5},
        {"59:30": 3570, "1:02:03": 3723, "12:30": 750},
        {"1h 30m": 5400, "45m": 2700, "2 hours": 7200, "PT1M30S": 90, "0": 0},
        {"1:23.5": 83.5, "0:59.25": 59.25},
    ],
    ids=lambda seconds: next(iter(seconds)),
)
def test_times_and_durations_become_seconds(tmp_path, seconds):
    assert values_of(tmp_path, list(seconds)) == list(seconds.values())


def test_a_workbooks_own_dates_and_times(tmp_path):
    assert values_of(tmp_path, [date(2023, 3, 14), date(2023, 3, 16), 45000], True) == [19430, 19432, 19431]
    assert values_of(tmp_path, [time(9, 30), time(0, 0, 5)], True) == [34200, 5]
    assert values_of(tmp_path, [timedelta(hours=26), timedelta(seconds=5)], True) == [93600, 5]


@pytest.mark.parametrize("cells", [["2h", "9d", "5s"], ["market 2015", "junior 2019"], ["16:9", "4:3"]])
def test_what_only_resembles_a_time_stays_text(tmp_path, cells):
    data = read(
        tmp_path, text([[cell, f"{n}.5", "ab"[n % 5 % 2]] for n, cell in enumerate(cells * 6)], ["c", "x", "y"])
    )
    assert data.preprocessing["table"]["columns"][0]["kind"] == "text"


@pytest.mark.parametrize("infinity", ["inf", "-Infinity", "∞", "1e999"])
def test_infinite_cells_are_counted_gaps(tmp_path, capsys, infinity):
    def table(gap):
        return text([[f"{n}.5" if n % 4 else gap, f"{n}.25", "ab"[n % 3 % 2]] for n in range(20)], ["v", "x", "y"])

    assert read(tmp_path, table(infinity)).fingerprint == read(tmp_path, table("")).fingerprint
    assert "read as gaps: 5 in 'v'" in capsys.readouterr().err


def test_formulas_without_values_are_refused_unless_their_column_is_dropped(tmp_path):
    content = workbook([["x", "twice", "y"], *([n + 0.5, f"=2*A{n + 2}", n % 2] for n in range(10))])
    with pytest.raises(BadInput, match="column 'twice': the workbook holds a formula, but no stored value"):
        read(tmp_path, content)
    assert read(tmp_path, content, drop_columns="twice").shape == (1,)


def with_notes(notes, separator):
    rows = [[f"{n}.5", notes.get(n, "plain"), str(n % 2)] for n in range(30)]
    return text(rows, ["x", "note", "y"], separator)


def rows_read(data):
    return sum(len(split.rows) for split in data.splits.values())


@pytest.mark.parametrize("notes", [{3: '"ask', 20: 'shelf 24"'}, {3: '"rush" job'}, {3: '"open'}], ids=str)
def test_stray_quotes_are_text_between_tabs_and_are_refused_between_commas(tmp_path, notes):
    assert rows_read(read(tmp_path, with_notes(notes, "\t"))) == 30
    for more in ({}, {25: '"a, b"'}):
        with pytest.raises(BadInput, match="line 5: a quotation mark"):
            read(tmp_path, with_notes(notes | more, ","))


@pytest.mark.parametrize("separator", ",\t")
def test_a_cell_may_still_hold_several_lines(tmp_path, separator):
    assert rows_read(read(tmp_path, with_notes({3: '"Hi,\nwell, bye\nBob"', 9: '"a ""b"""'}, separator))) == 30


def test_free_text_becomes_scikit_learns_tf_idf_of_the_training_rows(tmp_path, capsys):
    random = np.random.default_rng(0)
    words = [f"Word{number}" for number in range(80)]
    frame = pd.DataFrame({"message": [" ".join(random.choice(words, 6)) for _ in range(60)], "y": np.arange(60) % 2})
    data = read(tmp_path, frame.to_csv(index=False))
    expected = TfidfVectorizer(min_df=2).fit(frame.message[data.splits["train"].rows]).transform(frame.message)
    np.testing.assert_allclose(data.splits["test"].inputs[np.arange(60)], expected.toarray(), atol=1e-7)
    assert "PerClassTrainer" in capsys.readouterr().err
    frame.message.to_csv(tmp_path / "new.csv", index=False)
    new, _ = read_new(tmp_path / "new.csv", data.preprocessing["table"], DataOptions())
    np.testing.assert_allclose(new[np.arange(60)], expected.toarray(), atol=1e-7)


MESSAGES = [["spam" if n % 5 == 0 else "ham", f"see you at gate {n} soon"] for n in range(60)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (text(MESSAGES, None, "\t").replace("see you at gate 7 ", '"see you '), "--header-line 0"),
        (
            text([[*row, "more" * (n == 30), ""] for n, row in enumerate(MESSAGES)], ["v1", "v2", "", ""]),
            "--header-line 1",
        ),
    ],
    ids=["no header", "unnamed columns"],
)
def test_no_message_is_taken_for_the_header_and_the_advice_leads_to_all_rows(tmp_path, content, options):
    place = saved(tmp_path, content)
    assert options in refusal(place)
    data = run(place, f"{options} {ADVICE.search(refusal(place, options))[0]}")
    assert (data.names, rows_read(data)) == (["ham", "spam"], 60)
