"""Predictions on a run's own training files must reproduce the loss that the run measured on them."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import CodeBlocks
import MainBlock
from pcngd.cli.predict import command
from pcngd.errors import BadInput

RANDOM = np.random.default_rng(0)
LABELS = np.arange(12) // 8
PIXELS = RANDOM.integers(0, 256, (12, 8, 8, 3), np.uint8)
ROWS = [[f"{x:.2f}" if row else "", "ab"[row % 2], str(LABELS[row])] for row, x in enumerate(RANDOM.normal(9, 3, 12))]


@pytest.fixture(autouse=True)
def _in_own_folder(monkeypatch, tmp_path, own_cache):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()


@pytest.fixture
def train(tmp_path):
    def train(dataset, data="data", options=""):
        arguments = f"1 runs {dataset} MultiPerceptron {data} 0.05 4 0 0 --steps 3 --wandb off --measurements 0"
        assert MainBlock.main([*arguments.split(), *options.split()]) == 0
        shutil.rmtree("data")
        return next(tmp_path.rglob("Sample1"))

    return train


@pytest.fixture
def predict(capsys):
    def predict(*arguments):
        capsys.readouterr()
        command([*map(str, arguments), "--weights", "last"])
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return predict


def write(rows, *paths, separator=","):
    for path in paths:
        with open(path, "w") as file:
            file.writelines(separator.join(row) + "\n" for row in rows)


def assert_gives_the_training_loss(run, rows):
    losses = np.array([-np.log(float(row[f"p({label})"])) for row, label in zip(rows, LABELS, strict=True)])
    measured = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["train/loss"]
    assert [losses[:8].mean(), losses[8:].mean()] == pytest.approx(measured, abs=1e-5)
    assert all(float(row[f"p({row['class']})"]) >= 0.5 for row in rows)


def test_new_rows_may_lack_the_label_and_come_in_another_form(train, predict):
    write([["x", "w", "y"], *ROWS], "data/train.csv", "data/test.csv")
    write([["W", "note", "x"], *([w, "?", x.replace(".", ",")] for x, w, _ in ROWS)], "new.csv", separator=";")
    write([["x", "w"], ROWS[5][:2]], "one.csv")
    run = train("Table")
    *rows, alone = predict(run, "new.csv", "one.csv")
    assert_gives_the_training_loss(run, rows)
    assert [row["row"] for row in rows] == [str(line) for line in range(2, 14)]
    assert float(alone["p(1)"]) == pytest.approx(float(rows[5]["p(1)"]), abs=1e-5)
    write([["x"], ["1"]], "short.csv")
    with pytest.raises(BadInput, match="lacks the column 'w'"):
        predict(run, "short.csv")


@pytest.mark.parametrize("first", [0, 1])
def test_rows_without_a_header_go_by_position_with_or_without_the_label(train, predict, first):
    write([row[::-1] for row in ROWS], "data/train.csv", "data/test.csv")
    write([row[::-1][first:] for row in ROWS], "new.csv")
    run = train("Table", options="--header-line 0 --label 1")
    assert_gives_the_training_loss(run, predict(run, "new.csv"))


def test_libsvm_rows_may_lack_the_label(train, predict):
    write([[y, f"2:{x or 1}"] for x, _, y in ROWS], "data/train.svm", "data/test.svm", separator=" ")
    write([[f"2:{x or 1}"] for x, _, _ in ROWS], "new.svm")
    run = train("Table")
    assert_gives_the_training_loss(run, predict(run, "new.svm"))


def test_new_images_are_resized_and_standardised_as_the_runs_were(train, predict, tmp_path):
    for folder in ("data/train", "data/test", "new"):
        for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            (tmp_path / folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{label}/{number:02}.png")
    run = train("ImageFolder", options="--image-size 6")
    assert_gives_the_training_loss(run, predict(run, "new"))
    (tmp_path / "new" / "z.png").write_text("broken")
    with pytest.raises(BadInput, match=r"z\.png"):
        predict(run, "new")


def test_new_arrays_must_be_like_the_runs_and_hold_no_objects(train, predict):
    np.savez("data/a.npz", x_train=PIXELS, y_train=LABELS, x_test=PIXELS, y_test=LABELS)
    run = train("Arrays", "data/a.npz", "--precision fp64")
    np.save("new.npy", PIXELS)
    assert_gives_the_training_loss(run, predict(run, "new.npy"))
    for inputs, cause in ((PIXELS[:, :6], "shape"), (PIXELS.transpose(0, 3, 1, 2) / 255, "floats"), ([{}], "objects")):
        np.save("new.npy", inputs)
        with pytest.raises(BadInput, match=cause):
            predict(run, "new.npy")


def test_no_name_becomes_a_formula_in_a_spreadsheet(train, predict):
    write([["x", "y"], *([f"{sign}{n}.5", y] for n in range(9) for sign, y in (("", "=1+1"), ("-", "-1")))], "data/t")
    write([["x"], ["9"], ["-9"]], "@new.csv")
    rows = predict(train("Table", "data/t", "--steps 30"), "@new.csv")
    assert [(row["file"], row["class"]) for row in rows] == [("'@new.csv", "'=1+1"), ("'@new.csv", "-1")]


def test_load_net_gives_the_final_network_and_leaves_the_random_state_alone(train):
    run = train("Digits")
    state = torch.get_rng_state()
    net = CodeBlocks.load_net(str(run))
    assert torch.equal(torch.get_rng_state(), state)
    assert isinstance(net, CodeBlocks.MultiPerceptron)
    assert (net.training, net.curve("step")) == (False, [0, 3])
    torch.testing.assert_close(net.state_dict(), torch.load(run / "weights.pt"), rtol=0, atol=0)
    with pytest.raises(BadInput, match=r"not a run's folder.*such as .*Sample1"):
        CodeBlocks.load_net("runs")
    (run / "status.json").write_text('{"state": "unfinished", "step": 3}')
    with pytest.raises(BadInput, match="is unfinished"):
        CodeBlocks.load_net(run)
