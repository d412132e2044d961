"""Bad input, and the way from a command line to a folder's name."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import runs
from hypothesis import given, settings
from hypothesis import strategies as st

import CodeBlocks
import MainBlock
from pcngd.config.options import spelling
from pcngd.errors import BadInput
from pcngd.runner.command_line import command_for, read_command_line
from pcngd.runner.help import options_by_topic
from pcngd.runner.naming import run_path


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"Dataset": "Cifar1O"}, "Did you mean CIFAR10?"),
        ({"Architecture": "resnet19"}, "Did you mean ResNet18?"),
        ({"algorithm": "PCNSGD+0"}, "Did you mean PCNSGD"),
        ({"epoch": 3}, "Did you mean --epochs?"),
        *[({"LR": value}, "LR must be a number above 0") for value in ("0", "-1e-3", "nan", "inf", "0,1")],
        ({"BS": 0}, "BS must be at least 1"),
        ({"BS": 1.5}, "BS must be a whole number"),
        ({"DP": 1}, "DP must be a number below 1"),
        ({"Architecture": "VGG16", "GF": 5}, "use 1, 2, 4, 8, 16, 32 or 64"),
        ({"classes": "3"}, "only one class"),
        ({"classes": "3,3"}, "twice"),
        ({"classes": "3,12"}, "unknown class '12'"),
        ({"imbalance": 0.5}, "--imbalance must be a number of 1 or more"),
        ({"device": "cuda:99"}, "use --device cpu"),
        ({"wandb": "online"}, "needs a login"),
        ({"Dataset": "Arrays", "DataFolder": "absent.npz"}, "no file absent.npz"),
        ({"loss": "focal:-1"}, "0 or more"),
        ({"first_rule": "SGD"}, "--first-steps"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_no_folder(tmp_path, capsys, bad, message):
    assert MainBlock.main(runs.arguments(tmp_path / "results", **bad)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": np.zeros(6)}, "has no training example"),
        ({"y_train": np.zeros(6), "y_test": np.zeros(6)}, "only one class"),
        ({"y_train": np.arange(5)}, "one label for each"),
        ({"y_train": np.arange(6) / 4}, "neither whole numbers nor text"),
        ({"x_train": np.full((6, 2), np.nan)}, "NaN or infinity in row 0"),
        ({"x_test": np.ones((6, 3))}, "save them alike"),
        ({"x_valid": np.ones((6, 2))}, "lacks y_valid"),
        ({}, "CNN takes images"),
    ],
)
def test_unusable_arrays_are_refused_with_their_cause(tmp_path, change, message):
    x, y = np.ones((6, 2)), np.arange(6) % 2
    np.savez(tmp_path / "own.npz", **{"x_train": x, "y_train": y, "x_test": x, "y_test": y, **change})
    with pytest.raises(BadInput, match=message):
        CodeBlocks.Bricks({"Dataset": "Arrays", "DataFolder": tmp_path / "own.npz", "Architecture": "CNN"})


def test_an_unknown_key_in_params_is_refused():
    with pytest.raises(BadInput, match="Did you mean --algorithm"):
        CodeBlocks.Bricks({"algoritm": "SGD"})


def test_an_unknown_option_gets_its_nearest_match_and_no_list(capsys):
    assert MainBlock.main(runs.arguments("nowhere", momentun=0.9)) == 2
    assert capsys.readouterr().err == "error: unknown option '--momentun'. Did you mean --momentum?\n"


def test_help_is_short_names_every_option_and_explains_each_under_its_topic(capsys):
    def shown(*topic):
        with pytest.raises(SystemExit):
            MainBlock.main(["--help", *topic])
        return capsys.readouterr().out

    overview = shown()
    assert len(overview.splitlines()) < 80 and overview.index("--algorithm X") < overview.index("--momentum")
    for topic, options in options_by_topic().items():
        page = " ".join(shown(topic).split())
        assert all(spelling(name) in overview and option.help in page for name, option in options.items())


def test_projections_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("pcngd.machine.Machine.memory", lambda self: 10**6)
    with pytest.raises(BadInput, match=r"use PCNSGD\+O"):
        CodeBlocks.Bricks({"algorithm": "PCNSGD+R"})


def test_help_and_refusals_do_not_load_torch_and_the_library_loads_no_dashboard():
    script = """
import sys, MainBlock
assert MainBlock.main("1 out Digits CNN data -1 8 0 0".split()) == 2 and "torch" not in sys.modules
try:
    MainBlock.main(["--help"])
except SystemExit:
    assert "torch" not in sys.modules
import pcngd; pcngd.backward
assert not {"wandb", "matplotlib", "tensorboard", "sklearn", "pandas", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, check=True)


WORDS = st.one_of(
    st.text(max_size=8),
    st.floats().map(str),
    st.integers(-3, 10**20).map(str),
    st.sampled_from(["sgd", "cosine", "focal:1", "fp64", "step", "crop", "0,1", "a/b", "..", "x" * 300, "-x", "0.5"]),
)
OPTIONS = st.dictionaries(
    st.sampled_from([spelling(name) for section in options_by_topic().values() for name in section]), WORDS, max_size=2
)


@settings(max_examples=300)
@given(OPTIONS)
def test_any_command_line_is_refused_or_gives_a_safe_folder_and_a_command_that_repeats_it(options):
    words = ["1", "my results", "digits", "CNN", "data", "0.1", "8", "-1", "-1"]
    words += ["--no-defaults", *(f"{name}={value}" for name, value in options.items())]
    try:
        found = CodeBlocks.checked(read_command_line(words, {}))
    except BadInput:
        return
    edited = {"momentum": 0.3, "steps": 7, "imbalance": 3, "augment": True}
    again = CodeBlocks.checked(read_command_line(shlex.split(command_for(found))[2:], edited))
    assert again.values() == found.values() | {"pause_at": None}
    parts = run_path(found).parts[1:]
    assert len(parts) == 4 and all(re.fullmatch(r"\w[\w.,+=~-]{0,200}", part) for part in parts)


def test_settings_that_change_the_result_get_folders_of_their_own_and_no_others_do():
    changing = [{}, {"LR": 0.1000001}, {"BS": 65}, {"algorithm": "SGD"}, {"SampleIndex": 2}]
    changing += [{"classes": words} for words in ("a,b", "b,a", "a+b,c", "a b,c", "a/b,c", "a-b,c", "a" * 99, "a" * 98)]
    changing += [
        {"imbalance": 2},
        {"imbalance": 2, "profile": "step"},
        {"majority": 5},
        {"data_seed": 1},
        {"precision": "fp64"},
    ]
    changing += [{"Architecture": "VGG16", **own} for own in ({}, {"GF": 2}, {"DP": 0.1}, {"norm": "batch"})]
    changing += [{"algorithm": "PCNSGD+R", **own} for own in ({}, {"refresh": 2}, {"projection_floor": 0.1})]
    changing += [{"algorithm": "PCNSGD+R", "rescale": "product"}, {"schedule": "decades"}, {"optimizer": "adamw"}]
    changing += [{"reweight_from": 0.8, "steps": steps} for steps in (10, 20)] + [{"valid_from": "train"}]
    changing += [{"momentum": 0.5}, {"optimizer": "adam"}, {"augment": True}]
    changing += [{"schedule": "cosine", "steps": steps} for steps in (None, 10, 20)] + [
        {"loss": "focal:1"},
        {"loss": "focal"},
    ]
    assert len({run_path(CodeBlocks.checked(params)) for params in changing}) == len(changing)
    same = [{}, {"seed": 4}, {"epochs": 3}, {"steps": 1}, {"device": "cpu"}, {"wandb": "off"}, {"measure_every": 2}]
    same += [
        {"GF": 2},
        {"DP": 0.1},
        {"norm": "batch"},
        {"refresh": 2},
        {"irm_weight": 2},
        {"clients": 3},
        {"horizon": 5},
    ]
    same += [{"profile": "step"}, {"label": "a"}, {"freeze": True}, {"stop_after": 3}]
    assert (
        len({run_path(CodeBlocks.checked(params)) for params in [*same, {"GF": -1, "DP": -1}, {"Dataset": "DIGITS"}]})
        == 1
    )
