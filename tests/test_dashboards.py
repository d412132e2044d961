import json

import numpy as np
import pytest
import runs
from dashboard_readers import tensorboard_curves, tensorboard_events, wandb_curves, wandb_records
from tensorboard.plugins.hparams import metadata

from pcngd.dashboards.wandb_view import wandb_mode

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
    for curves in (tensorboard_curves(folder), wandb_curves(folder)):
        assert curves["valid/macro_recall"] == [(row["step"], pytest.approx(row["valid/macro_recall"])) for row in rows]
        for number, name in enumerate(NAMES):
            for key in ("test/recall", "train/loss", "grad/norm"):
                expected = [(row["step"], pytest.approx(row[key][number])) for row in rows]
                assert curves[f"{key.replace('/', '_')}/{name}"] == expected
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


def test_auto_follows_wandb_mode_and_then_the_login(tmp_path, monkeypatch):
    assert wandb_mode("auto") == "offline"
    (tmp_path / "no-netrc").write_text("machine api.wandb.ai login user password made-up")
    assert wandb_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert (wandb_mode("auto"), wandb_mode("offline")) == ("off", "offline")
