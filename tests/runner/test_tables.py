"""Losses, optimisers, schedules and scores of a user's own, with the examples of docs/extending.md."""

import io

import naive
import pytest
import runs
import torch
from dashboard_readers import tensorboard_curves
from runs import DEFINITIONS
from sklearn.metrics import brier_score_loss
from torch.nn import functional as F

import CodeBlocks
import MainBlock
from pcngd import cli

SMALL = {"Architecture": "MLP:8", "classes": "3,8", "majority": 20, "imbalance": 4, "BS": 10, "gradient_sample": 0}
OWN = {"loss": "Smoothed:0.2", "optimizer": "RMSprop", "schedule": "Linear", "horizon": 4, "weight_decay": 0.1}


def test_a_users_loss_optimiser_and_schedule_take_the_steps_of_plain_torch(mine):
    bricks = CodeBlocks.Bricks(SMALL | OWN | {"define": mine, "precision": "fp64", "LR": 0.01, "algorithm": "PCNGD"})
    twin = torch.load(saved(bricks.model), weights_only=False)
    optimiser = torch.optim.RMSprop(twin.parameters(), weight_decay=0.1)
    for step in range(3):
        batch = next(zip(*bricks.loaders, strict=True))
        losses = [F.cross_entropy(twin(x), y, label_smoothing=0.2) for x, y in batch]
        direction = naive.normalised_sum(naive.gradient(loss, twin) for loss in losses)
        for parameter, part in zip(twin.parameters(), direction.split([512, 8, 16, 2]), strict=True):
            parameter.grad = part.view_as(parameter)
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        optimiser.step()
        bricks.update(bricks.direction(batch))
    assert naive.relative_error(naive.flat(bricks.model.parameters()), naive.flat(twin.parameters())) < 1e-7


def saved(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return buffer


@pytest.mark.parametrize("options", [OWN, {"loss": "Tempered"}, {"loss": "Tempered", "algorithm": "FedAvg"}], ids=str)
def test_a_run_with_them_resumes_bit_for_bit(tmp_path, mine, options):
    settings = SMALL | options | {"define": mine, "measure_every": 2, "clients": 2}
    runs.run(tmp_path / "parts", steps=2, **settings)
    parts, whole = (runs.run(tmp_path / name, steps=4, **settings) for name in ("parts", "whole"))
    assert torch.equal(runs.weights(parts), runs.weights(whole)) and runs.metrics(parts) == runs.metrics(whole)
    if options["loss"] == "Tempered":
        assert CodeBlocks.load_net(whole).layers[-1].log_temperature != 0


def test_a_users_score_is_taken_on_each_split_and_shown(tmp_path, mine):
    folder = runs.run(tmp_path / "out", steps=2, define=mine, **SMALL | OWN)
    assert {"optimizer-RMSprop=0.99", "schedule-Linear", "loss-Smoothed=0.2"} < set(folder.parent.name.split("_"))
    splits = runs.trainer_on("cpu", seed=0, **runs.POSITIONAL | SMALL).splits
    for name, split in splits.items():
        inputs, targets = split.take(range(len(split)))
        probabilities = CodeBlocks.load_net(folder)(inputs).softmax(1)[:, 1].detach()
        assert runs.metrics(folder)[-1][f"{name}/brier"] == pytest.approx(2 * brier_score_loss(targets, probabilities))
    assert "test/brier" in tensorboard_curves(folder)
    assert cli.main(["report", str(tmp_path / "out")]) == 0
    assert "brier" in (tmp_path / "out/report/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("label_smoothing=smoothing", "label_smoothing=smoothing / 2", "the loss Smoothed"),
        ("lr, alpha=alpha", "lr, alpha=alpha, centered=True", "the optimiser RMSprop"),
        ("1 - step / horizon", "1 - step / horizon / 2", "the schedule Linear"),
    ],
)
def test_an_edit_of_one_is_noticed(tmp_path, mine, capsys, old, new, what):
    runs.run(tmp_path / "out", steps=1, define=mine, **SMALL | OWN)
    assert old in DEFINITIONS
    mine.write_text(DEFINITIONS.replace(old, new), encoding="utf-8")
    runs.run(tmp_path / "out", status=2, steps=2, define=mine, **SMALL | OWN)
    assert f"{what} has been edited" in capsys.readouterr().err


def test_a_network_whose_class_stands_in_a_define_file_can_be_pickled(tmp_path):
    text = "import torch, CodeBlocks\nclass Own(torch.nn.Sequential): pass\n"
    text += "CodeBlocks.NETS['Own'] = lambda spec: Own(torch.nn.Flatten(), torch.nn.Linear(64, 10))"
    (tmp_path / "own_network.py").write_text(text)
    model = CodeBlocks.Bricks({"Architecture": "Own", "define": tmp_path / "own_network.py"}).model
    model.record({"step": 3})
    again = torch.load(saved(model), weights_only=False)
    assert type(again) is type(model) and again.curve("step") == [3] and torch.equal(again[1].weight, model[1].weight)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("LOSSES['L'] = lambda logits, targets, counts: logits.sum()", {"loss": "L"}, "one value for each example"),
        ("LOSSES['L'] = lambda logits, targets: logits[:, 0]", {"loss": "L"}, "from (logits, targets, counts) to"),
        ("LOSSES['L'] = lambda logits, targets, counts: logits[:, 0].detach()", {"loss": "L"}, "do not detach"),
        ("pass", {"loss": "focal", "gamma": 1}, "write --loss focal:gamma=VALUE"),
        ("import torch; OPTIMIZERS['O'] = torch.optim.LBFGS", {"optimizer": "O"}, "needs a closure"),
        ("SCORES['s'] = lambda logits, targets: None", {}, "returns nothing"),
        ("SCORES['macro_recall'] = lambda logits, targets: 1", {}, "built-in measure"),
        ("LOSSES['L'] = 3", {"loss": "L"}, "put a function there"),
        ("pass", {"loss": "focal:1,2"}, "takes gamma; leave out '2'"),
        ("pass", {"loss": "focal:gama=1"}, "Did you mean gamma?"),
        ("OPTIMIZERS['O'] = lambda parameters, lr: 3", {"optimizer": "O"}, "return a torch optimiser"),
        ("SCHEDULES['S'] = lambda step, horizon: -1", {"schedule": "S"}, "gives -1 at step 0"),
        ("SCHEDULES['S'] = lambda step: 1", {"schedule": "S"}, "SCHEDULES['S'] fails"),
        ("SCHEDULES['S'] = open_ended(lambda step, end: 1 / end)", {"schedule": "S"}, "remove @open_ended"),
        ("SCORES['s'] = lambda logits, targets: 1 / 0", {}, "SCORES['s'] fails"),
        ("SCORES['tau'] = lambda logits, targets: 1", {}, "built-in measure"),
    ],
)
def test_a_faulty_entry_gets_one_message_before_any_training(tmp_path, capsys, text, options, message):
    (tmp_path / "faulty.py").write_text(f"from CodeBlocks import *; {text}")
    assert MainBlock.main(runs.arguments(tmp_path / "out", define=tmp_path / "faulty.py", **SMALL | options)) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("weights.pt"))


def test_replicas_are_alike_and_a_run_of_an_edited_network_is_not(mine):
    def likeness(**params):
        return CodeBlocks.Bricks(SMALL | {"define": mine, "Architecture": "Wide"} | params).config["likeness"]

    first = likeness(seed=1)
    assert first == likeness(seed=2, LR=0.3, momentum=0.5, loss="focal")
    mine.write_text(DEFINITIONS.replace("nn.ReLU()", "nn.Tanh()"), encoding="utf-8")
    assert first != likeness(seed=1)
