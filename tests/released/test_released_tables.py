import io
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from released import tables

from pcngd.cli.predict import command
from pcngd.errors import BadInput


@pytest.mark.parametrize("name", tables.CASES)
def test_a_released_run_on_a_table_predicts_as_it_did_and_resumes(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).parent / "tables.tar.xz", "tables")
    folder = tables.train(name, 2)
    assert "Already finished" in capsys.readouterr().out
    command([str(folder), name, "--weights", "last"])
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(f"tables/{name}/predicted.csv"), atol=2e-6)
    with pytest.raises(BadInput, match="an older version made it; repeat its command"):
        command([str(folder), name, "--frequencies", "train"])
    tables.train(name, 3)
    assert "Resuming at step 2" in capsys.readouterr().out


def test_a_released_run_whose_table_is_now_read_differently_is_refused_with_that_cause(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).parent / "tables.tar.xz", "tables")
    text, encoding, options = tables.CASES["libsvm"]
    monkeypatch.setitem(tables.CASES, "libsvm", (f"{text}\n{text}", encoding, options))
    with pytest.raises(AssertionError):
        tables.train("libsvm", 3)
    assert re.search(r"was run by version 0\.1\.0.*60 of the 120 examples repeat", capsys.readouterr().err)
