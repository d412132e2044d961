"""Whole runs on clients: their folders, their refusals, and real processes."""

import json
import os
import signal
import socket
import subprocess
import time

import dashboard_readers
import naive
import numpy as np
import pytest
import runs
import torch

import MainBlock

SMALL = {"classes": "0,1,2", "majority": 40, "imbalance": 4, "BS": 6, "clients": 5, "measure_every": 2}
SEEDED = {"no_secret_noise": True}
CASES = [
    {"algorithm": "FedAvg", "partition": "dirichlet:0.05", "compress": "topk:0.1", "compress_down": "topk:0.3"},
    {"algorithm": "FedAvg", "participation": 0.4, "selection": "loss", "compress": "quantize:4", "optimizer": "adam"},
    {"algorithm": "FedPCN", "partition": "shards:1", "compress": "topk:0.2", "failure_rate": 0.5, "momentum": 0.5},
    {"algorithm": "LocalSGD", "local_steps": 2, "schedule": "inverse", "horizon": 9, "average_iterates": True},
    {
        "algorithm": "MinibatchSGD",
        "participation": 0.4,
        "clip": 0.1,
        "noise": 0.5,
        "compress_down": "randk:0.5",
        **SEEDED,
    },
    {"algorithm": "FedAvg", "Architecture": "MLP:9", "DP": 0.2, "augment": True, "local_rule": "PCNSGD+R"},
    {"algorithm": "FedProx", "prox_mu": 0.5, "participation": 0.6, "compress": "topk:0.2", "failure_rate": 0.3},
    {"algorithm": "SCAFFOLD", "participation": 0.6, "compress": "quantize:3", "compress_down": "randk:0.3"},
    {"algorithm": "SCAFFOLD", "selection": "size", "participation": 0.6, "failure_rate": 0.3, "engine": "loop"},
    {"algorithm": "FedProx", "Architecture": "CNN", "selection": "loss", "participation": 0.6},
    {"algorithm": "SCAFFOLD", "Architecture": "MLP:9", "DP": 0.2, "selection": "loss", "participation": 0.4},
]


@pytest.mark.parametrize("case", CASES)
def test_a_larger_budget_continues_a_run_to_the_weights_and_measurements_of_an_unbroken_one(tmp_path, case):
    whole = runs.run(tmp_path / "whole", rounds=4, **SMALL | case)
    runs.run(tmp_path / "parts", rounds=2, **SMALL | case)
    parts = runs.run(tmp_path / "parts", rounds=4, **SMALL | case)
    assert torch.equal(runs.weights(whole), runs.weights(parts))
    assert runs.metrics(whole) == runs.metrics(parts) and runs.metrics(whole)[-1]["round"] == 4


WORKER = """
import gc, json, os, sys, weakref
sys.path.insert(0, sys.argv[1])
import CodeBlocks, MainBlock, pcngd.data.prepare as preparing
assert not any(MainBlock.main(words) for words in json.loads(sys.argv[2]))

read, seen = preparing.read_source, []
preparing.read_source = lambda settings: (source := read(settings), seen.append(weakref.ref(source.train.inputs)))[0]
trainer = CodeBlocks.Bricks({"algorithm": "FedAvg", "clients": 4, "majority": 50, "wandb": "off"})._trainer
gc.collect()
assert seen[0]() is None and len(trainer.splits["train"].stored) == 250

params = {"algorithm": "FedAvg", "FolderName": sys.argv[3], "majority": 50, "data_seed": 1, "wandb": "off"}
preparing._fingerprint = lambda *_: os.environ["RANK"]
try:
    CodeBlocks.Bricks(params).open_run().__enter__()
except ValueError as refusal:
    print(refusal)
"""


def test_two_processes_give_the_simulators_result_also_when_resumed(tmp_path):
    """In the same launch: each keeps only its own clients' inputs, and processes with other data are refused."""
    cases = [SMALL | case | {"precision": "fp64", "checkpoint_seconds": 0} for case in CASES]
    calls = [
        runs.arguments(tmp_path / f"two{number}", rounds=rounds, **case)
        for number, case in enumerate(cases)
        for rounds in (2, 3)
    ]
    done = runs.torchrun(tmp_path, 2, WORKER, json.dumps(calls), tmp_path / "refused")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("process 1 has other data") == 2 and not (tmp_path / "refused").exists()
    for number, case in enumerate(cases):
        one, two = runs.run(tmp_path / f"one{number}", rounds=3, **case), runs.only_run(tmp_path / f"two{number}")
        assert naive.relative_error(runs.weights(two), runs.weights(one)) < 1e-10
        last, expected = runs.metrics(two)[-1], runs.metrics(one)[-1]
        for key in ("train/loss", "grad/norm", "clients/accuracy", "clients/drift", "comm/bytes_up", "comm/bytes_down"):
            np.testing.assert_allclose(np.array(last[key], float), np.array(expected[key], float), 1e-8, 1e-14)


@pytest.mark.parametrize(("fate", "algorithm"), [("killed", "SCAFFOLD"), ("frozen", "FedAvg")])
def test_a_lost_process_ends_the_run_with_one_message_and_the_run_resumes(tmp_path, fate, algorithm):
    """Without a launcher that would stop the survivor, as on two machines."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    settings = SMALL | CASES[0] | {"algorithm": algorithm, "precision": "fp64"}
    settings |= {"process_timeout": 12 if fate == "frozen" else 600}
    command = runs.command(tmp_path / "two", rounds=10**6, **settings)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    first, second = (subprocess.Popen(command, env=os.environ | place | {"RANK": rank}, **pipes) for rank in "01")
    try:
        while not any(len(path.read_text().splitlines()) > 2 for path in tmp_path.rglob("metrics.jsonl")):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.05)
        second.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        errors = first.communicate(timeout=60)[1]
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    assert first.returncode == 1 and "another process has died" in errors and "Traceback" not in errors
    rounds = runs.metrics(runs.only_run(tmp_path / "two"))[-1]["round"] + 4
    resumed, whole = (runs.run(tmp_path / name, rounds=rounds, **settings) for name in ("two", "one"))
    assert naive.relative_error(runs.weights(resumed), runs.weights(whole)) < 1e-9


def test_t_steps_take_t_over_h_rounds_rounded_up_and_the_dashboards_show_them(tmp_path):
    folder = runs.run(tmp_path, algorithm="LocalSGD", local_steps=5, steps=12, wandb="offline", **SMALL)
    rows, size = runs.metrics(folder), 4 * len(runs.weights(folder))
    assert [(row["step"], row["round"]) for row in rows] == [(0, 0), (5, 1), (10, 2), (12, 3)]
    assert [row["comm/bytes_up"] for row in rows] == [5 * size * number for number in range(4)]
    counts, last = np.array(runs.config(folder)["client_class_counts"]), rows[-1]
    assert counts.sum(0).tolist() == runs.config(folder)["class_counts"]
    assert counts.sum(1) @ last["clients/accuracy"] / counts.sum() == pytest.approx(last["train/accuracy"])
    hits = counts * np.nan_to_num(np.array(last["clients/recall"], float))
    assert hits.sum(0) / counts.sum(0) == pytest.approx(last["train/recall"])
    assert {"comm/bytes_down", "clients/drift", "clients/accuracy/4"} <= set(
        dashboard_readers.tensorboard_curves(folder)
    )
    assert {"comm/bytes_down", "clients/drift", "clients_accuracy/4"} <= set(dashboard_readers.wandb_curves(folder))


def test_one_seed_gives_one_initial_network_under_every_rule(tmp_path):
    first, *others = (
        runs.weights(runs.run(tmp_path / rule, algorithm=rule, steps=0)) for rule in ("SGD", "FedAvg", "FedPCN")
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("rule", ["FedAvg", "FedPCN"])
@pytest.mark.parametrize("hardship", [{"partition": "dirichlet:1e-30"}, {"failure_rate": 1}, {"deadline": 1e-9}])
def test_empty_clients_and_silent_rounds_give_no_nan(tmp_path, rule, hardship):
    folder = runs.run(tmp_path, algorithm=rule, rounds=3, **SMALL | hardship | {"clients": 30})
    assert runs.weights(folder).isfinite().all() and runs.metrics(folder)[-1]["round"] == 3
    assert (runs.metrics(folder)[-1]["weights/distance"] > 0) == ("partition" in hardship)


@pytest.mark.parametrize("options", [{}, {"compress": "quantize:4"}, {"compress": "randk:0.01"}, {"engine": "loop"}])
@pytest.mark.parametrize("rate", [1e30, 1e300])
def test_a_diverged_client_ends_the_run(tmp_path, options, rate):
    runs.run(tmp_path, status=1, algorithm="FedAvg", Architecture="MLP:9", LR=rate, rounds=9, **SMALL | options)


def test_clients_can_be_tested_on_another_domain(tmp_path):
    x, y, site = np.eye(12), np.arange(12) % 2, np.repeat(["a", "b"], 6)
    np.savez(tmp_path / "sites.npz", x_train=x, y_train=y, domain_train=site, x_test=x, y_test=y, domain_test=site)
    data = {"Dataset": "Arrays", "DataFolder": tmp_path / "sites.npz", "test_domains": "b"}
    last = runs.metrics(runs.run(tmp_path / "out", algorithm="FedAvg", clients=2, rounds=1, **data))[-1]
    assert last["test/domain_accuracy"] == [last["test/accuracy"]]


def test_a_tables_column_names_the_clients_and_is_no_input(tmp_path, capsys):
    rows = [
        f"{number * 7 % 11 + number / 1000},{['north', 'south ', 'south'][number % 3]},{number % 2}\n"
        for number in range(60)
    ]
    (table := tmp_path / "loans.csv").write_text("".join(["amount,bank,repaid\n", *rows]))
    settings = {"Dataset": "Table", "DataFolder": table, "algorithm": "FedAvg", "partition": "column:Bank", "rounds": 1}
    folder = runs.run(tmp_path / "out", **settings)
    config = runs.config(folder)
    assert config["client_names"] == ["north", "south"] and config["input_shape"] == [1]
    assert sum(config["client_class_counts"][0]) < sum(config["client_class_counts"][1])
    assert len(runs.metrics(folder)[-1]["clients/test_accuracy"]) == 2
    for change, words in [({"clients": 3}, "makes 2 clients"), ({"partition": "column:repaid"}, "which is the label")]:
        assert MainBlock.main(runs.arguments(tmp_path / "no", **settings | change)) == 2
        assert words in capsys.readouterr().err
    table.write_text("".join(["amount,bank,repaid\n", *rows, "1,,0\n"]))
    assert MainBlock.main(runs.arguments(tmp_path / "no", **settings)) == 2
    assert "line 62, column 'bank': the client is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clients": 10**6}, "more than the"),
        ({"clients": 900, "partition": "shards:9"}, "fewer clients or shards"),
        ({"local_steps": 0}, "at least 1"),
        ({"participation": 0}, "above 0 and at most 1"),
        ({"participation": 1.1}, "above 0 and at most 1"),
        ({"local_steps": 2, "local_epochs": 2}, "give one of them"),
        ({"sync_steps": "2,4", "rounds": 3}, "lists 2 rounds"),
        ({"partition": "dirichlet:0"}, "above 0"),
        ({"partition": "column:bank"}, "for the Dataset Table"),
        ({"compress": "topk:2"}, "at most 1"),
        ({"compress": "zip"}, "unknown compress"),
        ({"noise": 1}, "add --clip"),
        ({"noise": 1e6, "clip": 1}, "to 1e3"),
        ({"bandwidth": 1e-310}, "from 1e-12"),
        ({"noise": 1, "clip": 1, "selection": "size"}, "accountant"),
        ({"selection": "loss", "candidates": 2}, "at least the 10"),
        ({"Architecture": "MLP:200x"}, "as in MLP:200x200"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(tmp_path, capsys, options, words):
    assert MainBlock.main(runs.arguments(tmp_path / "out", **{"algorithm": "FedAvg"} | options)) == 2
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert words in message and not (tmp_path / "out").exists()
