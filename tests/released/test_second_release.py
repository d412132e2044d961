"""What release 9882a0a stored, against this code."""

import json
import shutil
from pathlib import Path

import pytest
from released import second

import CodeBlocks
import MainBlock
from pcngd.runner.command_line import read_command_line
from pcngd.runner.naming import run_path
from pcngd.store import files

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    second.save_inputs()
    shutil.unpack_archive(HERE / "second.tar.xz", "half")


@pytest.mark.parametrize("number", range(len(second.CASES)), ids=second.CASES)
def test_a_run_goes_on_and_loads_as_the_network_that_it_began_with(number, capsys):
    folder, logits = second.run(f"half/{number}", second.CASES[number], second.WHOLE)
    # A CNN without a checkpoint begins again, from the old initial weights up to their rounding in fp32.
    tolerance = 1e-7 if second.CASES[number].startswith("CNN") else 1e-9
    assert logits == pytest.approx(json.loads((HERE / "second.json").read_text())[number], abs=tolerance)
    assert "edited" not in capsys.readouterr().err
    assert files.read_config(folder)["likeness"]["the version that began it"] == "0.1.0"


def test_the_old_resnet18_has_its_new_name_by_which_it_is_found():
    (path,) = Path("half/2").rglob("config.json")
    config = files.read_config(path.parent)
    assert config["Architecture"] == "StandardResNet18" and " StandardResNet18 " in config["command"]
    words = second.words("half/2", second.CASES[2].replace("ResNet18", "StandardResNet18"), 2)
    assert run_path(CodeBlocks.checked(read_command_line(words, {}))) == path.parent


def test_a_new_run_of_an_old_command_is_another_network_and_not_alike():
    (old, old_logits), (new, new_logits) = (second.run(name, second.CASES[0], 0) for name in ("half/0", "new"))
    assert old_logits != pytest.approx(new_logits, abs=1e-3)
    assert files.read_config(old)["likeness"] != files.read_config(new)["likeness"]


def test_an_edit_of_a_users_rule_is_still_noticed(capsys):
    Path("mine.py").write_text(second.MINE.replace("unit_norm", "mean"))
    status = MainBlock.main(second.words("half/4", second.CASES[4], second.WHOLE))
    said = capsys.readouterr().err
    assert (status == 2 and "the rule Mine has been edited" in said) or "another version of Python" in said
