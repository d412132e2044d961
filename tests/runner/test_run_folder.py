"""A run's files: repeating, resuming, refusing."""

import errno
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import naive
import pytest
import runs
import torch
from algorithms.test_rules import Dropping
from dashboard_readers import tensorboard_curves, wandb_curves
from data.test_data import Touches

import CodeBlocks
import MainBlock
from pcngd import cli
from pcngd.seeds import clock_seed
from pcngd.store import files
from pcngd.store.finished import read_finished
from pcngd.store.folder import RunFolder

BUSY = {"imbalance": 10, "measure_every": 4, "momentum": 0.5, "augment": True, "refresh": 3, "LR": 0.02}


def test_a_run_writes_what_the_contract_lists(tmp_path, capsys):
    folder = runs.run(tmp_path, classes="7,1", imbalance=5, steps=3, precision="fp64", seed=None)
    config, rows, printed = runs.config(folder), runs.metrics(folder, without=()), capsys.readouterr().out
    assert (config["format"], config["classes"], config["class_counts"]) == (1, ["7", "1"], [110, 22])
    assert (folder / "seed.txt").read_text() == f"{config['seed']}\n" and f"seed {config['seed']}" in printed
    assert [row["step"] for row in rows] == [0, 1, 2, 3] and rows[-1]["seconds"] > 0
    assert f"{rows[-1]['test/recall'][1]:.1%}" in printed and f"--logdir {tmp_path}" in printed
    state = torch.load(folder / "weights.pt", weights_only=True)
    assert len(state) == 6 and all(tensor.dtype == torch.float64 for tensor in state.values())
    assert not (folder / "wandb").exists()


def test_the_stored_command_repeats_the_run_bit_for_bit_and_another_seed_does_not(tmp_path):
    first = runs.run(tmp_path / "first one", Architecture="CNN", steps=5, seed=None)
    words = shlex.split(runs.config(first)["command"])[2:]
    assert MainBlock.main([words[0], str(tmp_path / "again"), *words[2:]]) == 0
    assert torch.equal(runs.weights(first), runs.weights(runs.only_run(tmp_path / "again")))
    other = runs.run(tmp_path / "other", Architecture="CNN", steps=5, seed=runs.config(first)["seed"] + 2**32)
    assert not torch.equal(runs.weights(first), runs.weights(other))


def test_clock_seeds_are_far_apart_and_differ_within_a_millisecond(monkeypatch):
    seeds = []
    for milliseconds, process in [(1000, 7), (1001, 7), (1001, 8)]:
        monkeypatch.setattr(time, "time_ns", lambda now=milliseconds: now * 10**6)
        monkeypatch.setattr(os, "getpid", lambda number=process: number)
        seeds.append(clock_seed())
    assert abs(seeds[0] - seeds[1]) >= 2**24 and seeds[1] != seeds[2]


@pytest.mark.parametrize("rule", runs.RULES)
def test_a_larger_budget_continues_a_run_to_the_weights_of_an_unbroken_one(tmp_path, monkeypatch, rule):
    monkeypatch.setitem(CodeBlocks.NETS, "Dropping", Dropping)
    settings = {**BUSY, "algorithm": rule, "Architecture": "Dropping", "DP": 0.3}
    whole = runs.run(tmp_path / "whole", steps=18, **settings)
    runs.run(tmp_path / "parts", steps=0, **settings)
    runs.run(tmp_path / "parts", steps=8, seed=None, **settings)
    parts = runs.run(tmp_path / "parts", steps=18, **settings)
    assert torch.equal(runs.weights(whole), runs.weights(parts))
    assert runs.metrics(whole) == runs.metrics(parts)


def test_a_finished_run_is_skipped_and_another_seed_or_other_data_are_refused(tmp_path, capsys):
    data = runs.save_arrays(tmp_path / "data.npz", [20, 5])
    before = runs.contents(runs.run(tmp_path / "out", steps=4, **data))
    runs.run(tmp_path / "out", steps=4, **data), runs.run(tmp_path / "out", steps=2, **data)
    assert capsys.readouterr().out.count(": skipped") == 2
    runs.run(tmp_path / "out", status=2, steps=9, seed=6, **data)
    runs.save_arrays(tmp_path / "data.npz", [20, 5], seed=1)
    folder = runs.run(tmp_path / "out", status=2, steps=4, **data)
    assert "seed 5, not 6" in (errors := capsys.readouterr().err) and "data have changed" in errors
    assert runs.contents(folder) == before


@pytest.mark.parametrize("rate", [1e37, 1e300])
@pytest.mark.parametrize("rule", ["SGD", "PCNSGD"])
def test_a_diverged_run_names_its_step_and_keeps_its_measurements(tmp_path, capsys, rule, rate):
    for _ in range(2):
        folder = runs.run(tmp_path, status=1, algorithm=rule, LR=rate, steps=500, measurements=0)
        status = json.loads((folder / "status.json").read_text())
        assert status["state"] == "diverged" and 0 < status["step"] < 20
        assert f"diverged at step {status['step']}" in capsys.readouterr().err
        assert [row["step"] for row in runs.metrics(folder)] == [0]


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam"}])
def test_a_rate_beyond_fp32_is_a_divergence_under_any_optimiser(tmp_path, options):
    runs.run(tmp_path, status=1, LR=1e38, steps=5, **options)


def test_a_finished_run_stands_with_its_weights_until_its_extension_finishes(tmp_path, capsys):
    def results(folder):
        return [(folder / name).read_bytes() for name in ("weights.pt", "best.pt", "validation.pt")]

    settings = {"measure_every": 2, "algorithm": "SGD"}
    folder = runs.run(tmp_path / "parts", steps=2, **settings)
    short_results = results(folder)
    for share in (0.5, 0.75):
        runs.run(tmp_path / "parts", steps=16, pause_at=share, **settings)
    assert (folder / "extension-best.pt").exists() and results(folder) == short_results
    finished = read_finished(folder)
    assert ([row["step"] for row in finished.rows], finished.config["steps"]) == ([0, 2], 2)
    runs.run(tmp_path / "parts", steps=2, **settings)
    assert "Already finished, at step 2" in capsys.readouterr().out

    runs.run(tmp_path / "parts", steps=16, **settings)
    whole = runs.run(tmp_path / "whole", steps=16, **settings)
    assert results(folder) == results(whole) and not list(folder.glob("extension-*"))
    assert files.read_status(folder) == {"state": "finished", "step": 16}


def test_a_continuation_that_diverges_leaves_the_shorter_budget_done(tmp_path):
    settings = {"algorithm": "SGD", "LR": 10, "weight_decay": 1}
    finished = runs.weights(runs.run(tmp_path, steps=3, **settings))
    runs.run(tmp_path, status=1, steps=200, **settings)
    assert torch.equal(runs.weights(runs.run(tmp_path, steps=3, **settings)), finished)


def test_a_direction_of_the_users_own_is_applied(tmp_path):
    bricks = CodeBlocks.Bricks({"FolderName": tmp_path, "steps": 2, "wandb": "off", "Architecture": "Linear"})
    with bricks.open_run():
        for _ in bricks.remaining_steps():
            bricks.update({parameter: torch.ones_like(parameter) for parameter in bricks.model.parameters()})
            bricks.measure_if_due()
    assert bricks.model.curve("weights/distance")[-1] == pytest.approx(0.2 * 650**0.5)


def test_data_that_moved_keep_their_run_and_other_data_of_the_same_name_get_their_own(tmp_path):
    for number, site in enumerate("aba"):
        (tmp_path / site).mkdir(exist_ok=True)
        data = runs.save_arrays(tmp_path / site / "data.npz", [20, 5], seed=number % 2)
        assert MainBlock.main(runs.arguments(tmp_path / "out", steps=1, **data)) == 0
    moved = (tmp_path / "a").rename(tmp_path / "c") / "data.npz"
    assert MainBlock.main(runs.arguments(tmp_path / "out", steps=1, Dataset="Arrays", DataFolder=moved)) == 0
    assert len(list((tmp_path / "out").rglob("config.json"))) == 2


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", flip_a_byte),
        ("checkpoint.pt", lambda path: os.truncate(path, 999)),
        ("checkpoint.pt", lambda path: path.unlink()),
        ("checkpoint.pt", lambda path: shutil.copy(path.with_name("weights.pt"), path)),
        ("checkpoint.pt", lambda path: torch.save({"step": Touches(path.with_name("ran"))}, path)),
        ("metrics.jsonl", lambda path: path.write_text("{\n" + path.read_text())),
        ("metrics.jsonl", lambda path: os.truncate(path, path.stat().st_size - 9)),
        ("metrics.jsonl", lambda path: path.write_text(path.read_text().partition("\n")[2])),
        ("status.json", lambda path: path.write_text('{"state": "finished", "step": null}')),
        ("status.json", lambda path: path.write_text('{"state": null, "step": 2}')),
        ("config.json", lambda path: os.truncate(path, 99)),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_overwritten(tmp_path, capsys, name, damage):
    folder = runs.run(tmp_path, steps=2)
    damage(folder / name)
    before = runs.contents(folder)
    runs.run(tmp_path, status=2, steps=4)
    assert f"{name} is damaged" in capsys.readouterr().err
    assert runs.contents(folder) == before


@pytest.mark.parametrize("name", ["weights.pt", "best.pt"])
def test_cut_weights_of_a_finished_run_are_named(tmp_path, capsys, name):
    os.truncate(runs.run(tmp_path, steps=2) / name, 999)
    runs.run(tmp_path, status=2, steps=2)
    assert f"{name} is damaged" in capsys.readouterr().err


def test_measurements_lost_from_an_unfinished_run_are_named(tmp_path, capsys):
    folder = runs.run(tmp_path, steps=8, measure_every=1, pause_at=0.5)
    (folder / "metrics.jsonl").write_text((folder / "metrics.jsonl").read_text().partition("\n")[0] + "\n")
    runs.run(tmp_path, status=2, steps=8)
    assert "metrics.jsonl is damaged" in capsys.readouterr().err


def test_a_resumed_run_keeps_the_samples_that_it_began_with(tmp_path, capsys):
    first = {"gradient_sample": 50, "train_sample": 100, "measure_every": 2}
    runs.run(tmp_path / "parts", steps=2, **first)
    parts = runs.run(tmp_path / "parts", steps=4, measure_every=2, gradient_sample=200)
    assert runs.metrics(parts) == runs.metrics(runs.run(tmp_path / "whole", steps=4, **first))
    assert "keeps the --gradient-sample" in capsys.readouterr().err and runs.config(parts)["gradient_sample"] == 50


def test_a_paused_run_ends_as_an_unbroken_one(tmp_path):
    settings = {"steps": 20, "schedule": "cosine", "even_measurements": 5}
    paused = runs.run(tmp_path / "parts", pause_at=0.25, **settings)
    assert runs.metrics(paused)[-1]["step"] == 8 and not (paused / "weights.pt").exists()
    assert_same_run(runs.run(tmp_path / "parts", **settings), runs.run(tmp_path / "whole", **settings))


def test_best_pt_holds_the_first_best_measurement_and_stop_after_ends_a_run_that_stalls(tmp_path, capsys):
    settings = {"LR": 1, "algorithm": "PCNSGD", "imbalance": 10, "measure_every": 1, "steps": 60}
    folder = runs.run(tmp_path / "early", stop_after=3, **settings)
    scores = [row["valid/macro_recall"] for row in runs.metrics(folder)]
    best = scores.index(max(scores))
    assert len(scores) == best + 4 < 60
    at_best = runs.weights(runs.run(tmp_path / "short", **settings | {"steps": best}))
    assert torch.equal(naive.flat(CodeBlocks.load_net(folder, "best").parameters()), at_best)
    runs.run(tmp_path / "early", stop_after=3, **settings)
    assert "skipped" in capsys.readouterr().out
    assert len(runs.metrics(runs.run(tmp_path / "early", **settings))) == 61


def test_a_break_ends_a_valid_shorter_run(tmp_path):
    params = {"FolderName": tmp_path / "broken", "steps": 50, "measurements": 0, "seed": 5, "wandb": "off"}
    for _ in range(2):
        bricks = CodeBlocks.Bricks(params | runs.POSITIONAL)
        with bricks.open_run():
            bricks.measure_if_due()
            for step in bricks.remaining_steps():
                bricks.update(bricks.direction(bricks.draw_batch()))
                if step == 7:
                    break
    assert CodeBlocks.load_net(bricks.folder).curve("step") == bricks.model.curve("step") == [0, 7]
    assert torch.equal(runs.weights(bricks.folder), runs.weights(runs.run(tmp_path / "short", steps=7)))


def test_running_out_of_memory_on_resuming_is_not_blamed_on_the_checkpoint(tmp_path, monkeypatch, capsys):
    def full(*arguments):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    runs.run(tmp_path, steps=2)
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", full)
    runs.run(tmp_path, status=1, steps=4)
    assert "out of memory; the checkpoint is whole" in capsys.readouterr().err


def test_a_folder_in_use_is_left_to_its_process(tmp_path, capsys):
    folder = runs.run(tmp_path, steps=2)
    holder, before = RunFolder(folder), runs.contents(folder)
    holder.acquire()
    runs.run(tmp_path, status=2, steps=4)
    assert "another process" in capsys.readouterr().err and runs.contents(folder) == before
    holder.release()


def assert_same_run(broken, whole):
    assert torch.equal(runs.weights(broken), runs.weights(whole))
    assert runs.metrics(broken) == runs.metrics(whole)
    expected = [(row["step"], pytest.approx(row["train/loss"][0])) for row in runs.metrics(whole)]
    assert tensorboard_curves(broken)["train/loss/0"] == expected
    if (broken / "wandb").exists():
        assert wandb_curves(broken)["train_loss/0"] == expected


def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch, capsys):
    settings, real = {**BUSY, "steps": 6, "algorithm": "PCNSGD+R"}, os.fsync
    whole = runs.run(tmp_path / "whole", **settings)
    for writes in range(12):  # config, seed, status; three checkpoints and measurements; best.pt; weights, status
        room = iter(range(writes))

        def fsync(descriptor, room=room):
            if next(room, None) is None:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - 2)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(files.os, "fsync", fsync)
        assert MainBlock.main(runs.arguments(tmp_path / str(writes), **settings)) == 1
        assert "No space left on device" in capsys.readouterr().err
        monkeypatch.setattr(files.os, "fsync", real)
        assert_same_run(runs.run(tmp_path / str(writes), **settings), whole)


def measured(folder):
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("*/*/*/*/metrics.jsonl"))


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    rule = "PCNSGD+R"  # it has the most state; every rule's resuming is tested above
    chance = random.Random(rule)
    settings = {**BUSY, "momentum": 0, "algorithm": rule, "majority": 40, "steps": 90, "checkpoint_seconds": 0.005}
    whole, broken = runs.run(tmp_path / "whole", **settings), tmp_path / "broken"
    settings["wandb"] = "offline"
    for number in (signal.SIGKILL, chance.choice([signal.SIGTERM, signal.SIGINT])):
        awaited = measured(broken) + chance.randint(1, 5)
        with subprocess.Popen(runs.command(broken, **settings), stderr=subprocess.PIPE, text=True) as process:
            while measured(broken) < awaited and process.poll() is None:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.04))
            process.send_signal(number)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert_same_run(runs.run(broken, **settings), whole)


def test_running_out_of_memory_names_the_setting_to_lower(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(CodeBlocks.Bricks, "draw_batch", lambda self: torch.empty(2**60, dtype=torch.uint8))
    runs.run(tmp_path, status=1, steps=2)
    assert "out of memory; lower BS" in capsys.readouterr().err


def test_a_run_folder_of_format_1_is_reported_on_and_resumed(tmp_path):
    shutil.copytree(runs.ROOT / "tests/format_1", tmp_path / "stored")
    assert cli.main(["report", str(tmp_path / "stored"), "--figures", "none", "--jobs", "1"]) == 0
    assert "PCNSGD+R" in (tmp_path / "stored/report/summary.csv").read_text(encoding="utf-8-sig")
    settings = {"Architecture": "Linear", "algorithm": "PCNSGD+R", "classes": "3,8", **BUSY, "imbalance": 5}
    settings |= {"precision": "fp64", "BS": 16, "steps": 12}
    earlier = runs.metrics(runs.only_run(tmp_path / "stored"))
    resumed, whole = runs.run(tmp_path / "stored", **settings), runs.run(tmp_path / "whole", **settings)
    assert runs.metrics(resumed)[:2] == earlier and len(runs.metrics(resumed)) == 4
    torch.testing.assert_close(runs.weights(resumed), runs.weights(whole), rtol=1e-9, atol=1e-12)
