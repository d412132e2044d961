import json
import os
import subprocess
import sys

import numpy as np
import pytest
import runs
from dashboard_readers import tensorboard_curves, tensorboard_events, wandb_curves, wandb_records
from tensorboard.plugins.hparams import metadata

NAMES = ["good part", "écaille/<b>", "x" * 200]


@pytest.fixture
def own_names(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(60, 3)), np.repeat(NAMES, [30, 20, 10])
    np.savez(tmp_path / "own.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return {"Dataset": "Arrays", "DataFolder": tmp_path / "own.npz", "wandb": "auto", "measure_every": 2}


def test_both_dashboards_hold_each_measurement_once_under_the_class_names(tmp_path, own_names):
    runs.run(tmp_path / "out", steps=3, **own_names)
    folder = runs.run(tmp_path / "out", steps=6, **own_names)
    rows = runs.metrics(folder)
    assert [row["step"] for row in rows] == [0, 2, 3, 4, 6]
    for curves, joint in ((tensorboard_curves(folder), "/"), (wandb_curves(folder), "_")):
        assert curves["valid/macro_recall"] == [(row["step"], pytest.approx(row["valid/macro_recall"])) for row in rows]
        for number, name in enumerate(NAMES):
            for key in ("test/recall", "train/loss", "grad/norm"):
                expected = [(row["step"], pytest.approx(row[key][number])) for row in rows]
                assert curves[f"{key.replace('/', joint)}/{name}"] == expected
    for picture in ("test/confusion", "grad/cosine"):
        assert len(tensorboard_events(folder).Images(picture)) == len(wandb_curves(folder)[f"{picture}.path"]) == 5


def test_replicas_share_a_group_and_the_settings_are_searchable(tmp_path, own_names):
    groups = []
    for replica, rate in [(1, 0.1), (2, 0.1), (1, 0.2)]:
        folder = runs.run(tmp_path / f"{replica}-{rate}", replica=replica, LR=rate, steps=0, **own_names)
        (run,) = [record.run for record in wandb_records(folder) if record.HasField("run")]
        assert {item.key: json.loads(item.value_json) for item in run.config.update}["LR"] == rate
        (content,) = tensorboard_events(folder).PluginTagToContent("hparams").values()
        session = metadata.parse_session_start_info_plugin_data(content)
        assert session.hparams["LR"].number_value == rate and session.hparams["algorithm"].string_value == "PCNSGD+O"
        groups.append((run.run_group, session.group_name))
    assert groups[0] == groups[1] and not set(groups[0]) & set(groups[2])


def test_wandb_failing_mid_run_costs_one_warning(tmp_path, own_names, monkeypatch, capsys):
    from wandb.sdk.wandb_run import Run

    real = Run.log
    monkeypatch.setattr(Run, "log", lambda run, data, step, commit: real(run, data, step=step) if step < 2 else 1 / 0)
    folder = runs.run(tmp_path / "out", steps=6, **own_names)
    assert capsys.readouterr().err.count("warning: W&B failed") == 1
    assert len(runs.metrics(folder)) == len(tensorboard_curves(folder)["test/accuracy"]) == 4


def test_a_fault_in_making_the_panels_costs_warnings_and_not_the_run(tmp_path, own_names, monkeypatch, capsys):
    monkeypatch.setattr("pcngd.runner.dashboards.panels", lambda row, config: 1 / 0)
    assert len(runs.metrics(runs.run(tmp_path / "out", steps=4, **own_names))) == 3
    assert "warning: TensorBoard failed" in capsys.readouterr().err


def test_no_local_path_and_no_idle_option_reaches_a_dashboard(tmp_path, own_names):
    (tmp_path / "mine.py").write_text("")
    folder = runs.run(tmp_path / "out", steps=2, irm_weight=3, define=tmp_path / "mine.py", **own_names)
    sent = [record for record in wandb_records(folder) if not record.HasField("files")]
    text = " ".join(map(str, sent))
    assert not any(word in text for word in (tmp_path.name, str(runs.ROOT), sys.prefix, "irm_weight", "local_steps"))
    assert {path.parent.name for path in folder.glob("wandb/offline*/files/**/*.*")} <= {
        "test",
        "valid",
        "grad",
        "features",
    }


def test_tensorboard_has_few_sections_and_columns_and_the_overview_first(tmp_path):
    folder = runs.run(tmp_path, steps=2, classes="3,8", imbalance=5)
    sections = sorted({tag.partition("/")[0] for tag in tensorboard_curves(folder)})
    assert sections[0] == "0_overview" and len(sections) <= 10
    (content,) = tensorboard_events(folder).PluginTagToContent("hparams").values()
    columns = set(metadata.parse_session_start_info_plugin_data(content).hparams)
    assert columns == {"algorithm", "LR", "BS", "Architecture", "Dataset", "classes", "imbalance"}
    assert len(tensorboard_events(folder).Histograms("weights/histogram")) >= 1


def test_the_mode_is_what_the_wandb_client_was_told_and_offline_without_a_login(tmp_path):
    """In processes of their own, since the client remembers. None of these commands asks a server anything."""

    def python(*words, **variables):
        environment = os.environ | {"PYTHONPATH": str(runs.ROOT), "WANDB_CONFIG_DIR": str(tmp_path), **variables}
        environment["WANDB_ERROR_REPORTING"] = "false"
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    def mode(**variables):
        script = "from pcngd.runner.dashboards.wandb_view import wandb_mode; print(wandb_mode('auto'))"
        return python("-c", script, **variables).stdout.strip()

    assert mode() == "offline"
    assert python("-m", "wandb", "login", "--no-verify", "0" * 40).returncode == 0
    assert (mode(), mode(WANDB_MODE="disabled")) == ("online", "off")
    assert python("-m", "wandb", "offline").returncode == 0
    assert mode() == "offline"
