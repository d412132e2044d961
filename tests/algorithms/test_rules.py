"""Each rule's steps against its formula."""

from copy import deepcopy
from itertools import product

import naive
import numpy as np
import pytest
import runs
import torch
from torch import nn

import CodeBlocks
from pcngd.networks import anatomy as network

COUNTS, RATE = [9, 5, 4], 0.05


def bricks_for(tmp_path, counts=COUNTS, shape=(3, 8, 8), **params):
    data = runs.save_arrays(tmp_path / "data.npz", counts, shape)
    defaults = {"LR": RATE, "BS": 9, "seed": 3, "precision": "fp64", "device": "cpu", "wandb": "off"}
    return CodeBlocks.Bricks({"FolderName": tmp_path / "results", **data, **defaults, **params})


def whole_classes(tmp_path):
    arrays = np.load(tmp_path / "data.npz")
    x, y = torch.tensor(arrays["x_train"]), torch.tensor(arrays["y_train"])
    return [(x[y == label], y[y == label]) for label in y.unique()]


def formula(rule, model, batch, whole, floor=0.01):
    parts = whole if rule in ("GD", "PCNGD") else [part for part in batch if len(part[1])]
    gradients = [naive.summed_gradient(model, x, y) for x, y in parts]
    if not rule.startswith("PCN"):
        return sum(gradients) / sum(len(y) for _, y in parts)
    if rule != "PCNSGD+R":
        return naive.normalised_sum(gradients)
    total = 0
    for g, (x, y) in zip(gradients, whole, strict=True):
        full = naive.summed_gradient(model, x, y)
        p = float(g @ full / g.norm() / full.norm())
        total = total + g / (np.copysign(max(abs(p), floor), p) * g.norm())
    return total


def take_step(bricks):
    before = naive.flat(bricks.model.parameters())
    bricks.update(bricks.direction(bricks.draw_batch()))
    return (before - naive.flat(bricks.model.parameters())) / RATE


def assert_steps_follow_formula(bricks, rule, whole, steps, **options):
    batches = (batch for _ in range(steps) for batch in zip(*bricks.loaders, strict=True))
    for _, batch in zip(range(steps), batches, strict=False):
        expected = formula(rule, bricks.model, batch, whole, **options)
        assert naive.relative_error(take_step(bricks), expected) < 1e-9


@pytest.mark.parametrize(
    ("architecture", "rule"),
    [
        *product(["Linear", "MultiPerceptron", "CNN", "ResNet32"], runs.RULES),
        *product(["VGG16", "ResNet18"], ["SGD", "PCNGD", "PCNSGD+O"]),  # the naive loop is slow on these
    ],
)
def test_a_step_equals_its_formula(tmp_path, architecture, rule):
    bricks = bricks_for(tmp_path, Architecture=architecture, algorithm=rule, GF=8)
    assert_steps_follow_formula(bricks, rule, whole_classes(tmp_path), steps=1 if "1" in architecture else 3)


@pytest.mark.parametrize("rule", runs.RULES)
@pytest.mark.parametrize(("engine", "size", "room"), [("loop", 9, 2**25), ("auto", 2, 2**25), ("auto", 60, 1)])
def test_the_formula_holds_for_the_loop_for_tiny_batches_and_in_pieces(tmp_path, monkeypatch, rule, engine, size, room):
    monkeypatch.setattr(network, "CPU_ACTIVATIONS", room)
    bricks = bricks_for(
        tmp_path, [60, 14, 9, 5, 2], (3, 16, 16), Architecture="CNN", algorithm=rule, engine=engine, BS=size
    )
    assert_steps_follow_formula(bricks, rule, whole_classes(tmp_path), steps=4)


def test_the_projection_floor_keeps_the_sign_and_counts_its_uses(tmp_path):
    bricks = bricks_for(
        tmp_path, [40, 30], (3,), Architecture="Linear", algorithm="PCNSGD+R", BS=2, projection_floor=0.6
    )
    whole, seen = whole_classes(tmp_path), []
    for _ in range(40):  # once trained, some examples pull against their class
        take_step(bricks)
    bricks._trainer.step = 0
    bricks._trainer.phase.rule.floored.zero_()
    for batch in zip(*bricks.loaders, strict=True):
        pairs = [[naive.summed_gradient(bricks.model, *part) for part in two] for two in zip(batch, whole, strict=True)]
        seen.append([float(torch.cosine_similarity(g, full, dim=0)) for g, full in pairs])
        expected = formula("PCNSGD+R", bricks.model, batch, whole, floor=0.6)
        assert naive.relative_error(take_step(bricks), expected) < 1e-9
    assert np.min(seen) < 0
    assert bricks._trainer.phase.rule.floored.tolist() == (np.abs(seen) < 0.6).sum(0).tolist()


def test_refresh_reuses_the_whole_set_gradients_for_that_many_steps(tmp_path):
    bricks = bricks_for(tmp_path, [40, 20], (4,), Architecture="MultiPerceptron", algorithm="PCNSGD+R", refresh=3)
    for step, batch in enumerate(zip(*bricks.loaders, strict=True)):
        if step % 3 == 0:
            full = [naive.summed_gradient(bricks.model, *part) for part in whole_classes(tmp_path)]
        gradients = [naive.summed_gradient(bricks.model, *part) for part in batch]
        expected = sum(g * big.norm() / (g @ big) for g, big in zip(gradients, full, strict=True))
        assert naive.relative_error(take_step(bricks), expected) < 1e-9


class Dropping(CodeBlocks.Net):
    def __init__(self, spec):
        super().__init__(nn.Flatten(), nn.LazyLinear(20), nn.Tanh(), *spec.dropout(), nn.Linear(20, spec.classes))
        self(torch.zeros(1, *spec.shape))


class Coupling(CodeBlocks.Net):
    def __init__(self, spec):
        super().__init__(nn.Linear(spec.shape[0], 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, spec.classes))


def test_with_dropout_both_engines_agree_and_whole_set_gradients_have_it_off(tmp_path, monkeypatch):
    monkeypatch.setitem(CodeBlocks.NETS, "Dropping", Dropping)
    auto, loop = (
        bricks_for(tmp_path, Architecture="Dropping", DP=0.5, algorithm="PCNSGD+R", engine=engine)
        for engine in ("auto", "loop")
    )
    still = deepcopy(auto.model).eval()
    assert naive.relative_error(take_step(auto), take_step(loop)) < 1e-9
    expected = torch.stack([naive.summed_gradient(still, *part) for part in whole_classes(tmp_path)])
    assert naive.relative_error(auto._trainer.phase.rule.whole_set.rows, expected) < 1e-9


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("rule", ["PCNGD", "PCNSGD+O"])
def test_a_new_network_with_batch_norm_goes_through_one_joint_pass(tmp_path, monkeypatch, rule, engine):
    monkeypatch.setitem(CodeBlocks.NETS, "Coupling", Coupling)
    bricks = bricks_for(tmp_path, shape=(4,), Architecture="coupling", algorithm=rule, engine=engine, BS=6)
    inputs, targets = map(torch.cat, zip(*next(zip(*bricks.loaders, strict=True)), strict=True))
    expected = naive.normalised_sum(naive.group_gradients(bricks.model, inputs, targets).values())
    assert naive.relative_error(take_step(bricks), expected) < 1e-9


def test_pcngd_lowers_both_losses_and_gd_does_so_only_where_the_theory_says(tmp_path):
    signs = set()
    for seed in range(6):
        for rule in ("GD", "PCNGD"):
            settings = {"classes": "3,8", "imbalance": 20, "algorithm": rule, "steps": 1, "precision": "fp64"}
            folder = runs.run(tmp_path / f"{rule}{seed}", Architecture="CNN", LR=1e-6, seed=seed, **settings)
            before, after = runs.metrics(folder)
            sums = np.array(before["grad/norm"]) * runs.config(folder)["class_counts"]
            predicted = (1 + sums[::-1] / sums * before["grad/cosine"][0][1] > 0) | (rule == "PCNGD")
            assert (np.array(after["train/loss"]) < before["train/loss"]).tolist() == predicted.tolist()
            signs |= set(predicted)
    assert signs == {True, False}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("CNN", 14_048 + 2_049 * 7), ("VGG16", 14_723_136 + 513 * 7), ("ResNet18", 11_181_312 + 513 * 7)],
)
def test_networks_have_their_published_sizes(name, expected):
    with torch.device("meta"):
        model = CodeBlocks.NETS[name](CodeBlocks.NetSpec(name, (3, 32, 32), 7, GF=4, DP=0.1))
    assert isinstance(model, CodeBlocks.NetVariables)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected
    assert sum(isinstance(layer, nn.Dropout) for layer in model.modules()) == (9 if name == "VGG16" else 0)
