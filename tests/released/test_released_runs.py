"""What release 4a7cbcd named, computed and stored, against this code."""

import json
import shutil
from pathlib import Path

import pytest
from released import cases

HERE = Path(__file__).parent


@pytest.mark.parametrize("number", range(len(cases.CASES)), ids=cases.CASES)
def test_a_run_has_its_old_name_and_weights_and_a_half_done_one_resumes(number, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cases.save_data()
    shutil.unpack_archive(HERE / "half.tar.xz", "half")
    name, weights = json.loads((HERE / "whole.json").read_text())[number]
    assert cases.run("half", number, cases.WHOLE) == (name, pytest.approx(weights, abs=1e-9))
    assert "Resuming at step 4" in capsys.readouterr().out
    has_idle_options = any(words in cases.CASES[number] for words in ("SGD --refresh", "ERM --whole-set --dro"))
    new_name, new_weights = cases.run("new", number, cases.WHOLE)
    assert new_weights == pytest.approx(weights, abs=1e-9) and (new_name == name) != has_idle_options
