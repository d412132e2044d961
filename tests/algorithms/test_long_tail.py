"""The long-tail baselines and BISECTION, each against its formula."""

from copy import deepcopy

import naive
import numpy as np
import pytest
import runs
import torch
from algorithms.test_rules import COUNTS, bricks_for, take_step, whole_classes
from torch.nn import functional as F
from torch.nn.utils import vector_to_parameters

import CodeBlocks
import MainBlock

SIZES = torch.tensor(COUNTS, dtype=torch.float64)
PERCEPTRON = {"Architecture": "MultiPerceptron", "shape": (5,)}


def next_batch(bricks):
    batch = bricks.draw_batch()
    return batch.fetch(range(sum(batch.sizes)))


def direction(rule, model, losses, groups):
    if rule.startswith("SGD"):
        return naive.gradient(losses.mean(), model)
    return naive.normalised_sum(naive.gradient(losses[groups == number].sum(), model) for number in groups.unique())


def test_bisection_is_pcngds_direction_at_the_length_of_gds(tmp_path):
    bricks = bricks_for(tmp_path, algorithm="BISECTION", BS=4, **PERCEPTRON)
    for _ in range(3):
        gradients = [naive.summed_gradient(bricks.model, x, y) for x, y in whole_classes(tmp_path)]
        unit = naive.normalised_sum(gradients)
        assert naive.relative_error(take_step(bricks), unit / unit.norm() * sum(gradients).norm() / 18) < 1e-9


@pytest.mark.parametrize("rule", ["SGD", "PCNSGD+O"])
def test_ldam_takes_margins_from_scaled_cosines_and_weights_come_when_deferred(tmp_path, rule):
    bricks = bricks_for(tmp_path, algorithm=rule, loss="ldam", reweight_from=0.5, steps=4, LR=0.05, **PERCEPTRON)
    layers, weights = bricks.model.layers, 1 / (1 - 0.9999**SIZES)
    for step in range(4):
        x, y = next_batch(bricks)
        cosines = F.cosine_similarity(layers[:-1](x)[:, None], layers[-1].weight, dim=2)
        losses = F.cross_entropy(30 * (cosines - F.one_hot(y) * 0.5 * (4 / SIZES) ** 0.25), y, reduction="none")
        losses = losses * (weights * 18 / (weights @ SIZES))[y] if step >= 2 else losses
        expected = direction(rule, bricks.model, losses, y)
        assert naive.relative_error(take_step(bricks), expected) < 1e-9


@pytest.mark.parametrize("rule", ["SGD", "PCNSGD+O"])
def test_mixup_blends_inputs_and_losses_and_an_example_stays_in_its_larger_shares_class(tmp_path, rule):
    bricks = bricks_for(tmp_path, algorithm=rule, mixup=1, **PERCEPTRON)
    plain = bricks_for(tmp_path, algorithm=rule, **PERCEPTRON)
    (x, y), (mixed, targets) = next_batch(plain), next_batch(bricks)
    share = 1 - float(targets.second_share[0])
    partners = torch.cdist((mixed - share * x) / (1 - share), x).argmin(1)
    assert 0.5 <= share < 1 and sorted(partners.tolist()) == list(range(len(x)))
    logits = bricks.model(share * x + (1 - share) * x[partners])
    losses = F.cross_entropy(
        logits, share * F.one_hot(y).double() + (1 - share) * F.one_hot(y[partners]).double(), reduction="none"
    )
    expected = direction(rule, bricks.model, losses, y)
    assert naive.relative_error(take_step(bricks), expected) < 1e-9


@pytest.mark.parametrize("rule", ["SGD", "PCNSGD+O"])
def test_sam_takes_the_direction_again_uphill(tmp_path, rule):
    bricks = bricks_for(tmp_path, algorithm=rule, sam=0.3, **PERCEPTRON)
    for _ in range(2):
        (x, y), model = next_batch(bricks), deepcopy(bricks.model)
        first = direction(rule, model, F.cross_entropy(model(x), y, reduction="none"), y)
        vector_to_parameters(naive.flat(model.parameters()) + 0.3 * first / first.norm(), model.parameters())
        expected = direction(rule, model, F.cross_entropy(model(x), y, reduction="none"), y)
        assert naive.relative_error(take_step(bricks), expected) < 1e-9


def test_under_sam_a_rules_state_and_batch_norm_move_once_a_step(tmp_path):
    bricks = bricks_for(tmp_path, algorithm="PCNSGD+R", sam=0.1, Architecture="ResNet32", norm="batch")
    take_step(bricks)
    assert bricks._trainer.phase.rule.uses == bricks.model.layers[1].num_batches_tracked == 1


@pytest.fixture
def first_stage(tmp_path):
    options = {"Architecture": "CifarResNet32", "imbalance": 5, "classes": "1,7", "majority": 20, "gradient_sample": 0}
    folder = runs.run(tmp_path / "first", algorithm="SGD", steps=2, **options)
    return torch.load(folder / "weights.pt"), options | {"init_from": tmp_path / "first"}


def test_crt_trains_a_new_last_layer_on_fixed_features(tmp_path, first_stage):
    before, options = first_stage
    at = [
        torch.load(
            runs.run(tmp_path / "second", algorithm="SGD+O", steps=n, retrain_head=True, **options) / "weights.pt"
        )
        for n in (0, 2)
    ]
    for earlier, later in ((before, at[0]), at):
        assert [key for key in before if not torch.equal(earlier[key], later[key])] == list(before)[-2:]


def test_tau_normalisation_divides_each_classs_weights_by_a_power_of_their_norm(tmp_path, first_stage):
    before, options = first_stage
    *_, weight, bias = torch.load(
        runs.run(tmp_path / "second", steps=0, tau_norm=0.7, **options) / "weights.pt"
    ).values()
    old = list(before.values())[-2]
    torch.testing.assert_close(weight, old / old.norm(dim=1, keepdim=True) ** 0.7)
    assert not bias.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"replica": 2}, "no run for replica 2"),
        ({"classes": "7,1"}, "other classes"),
        ({"Architecture": "CNN"}, "does not fit CNN"),
        ({"loss": "ldam"}, "a last layer of its own"),
    ],
)
def test_a_first_stage_that_does_not_fit_is_refused(tmp_path, first_stage, capsys, change, message):
    assert MainBlock.main(runs.arguments(tmp_path / "second", **first_stage[1] | change)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "second").exists()


def test_the_standard_resnet_has_its_published_size_and_torchvisions_networks_train(tmp_path, capsys):
    net = CodeBlocks.CifarResNet32(CodeBlocks.NetSpec("CifarResNet32", (3, 32, 32), 10))
    assert sum(parameter.numel() for parameter in net.parameters()) == 464_154
    options = {"Architecture": "torchvision:Shufflenet_v2_x0_5", "classes": "1,7", "majority": 8, "gradient_sample": 0}
    folder = runs.run(tmp_path / "exact", steps=2, BS=8, image_size=16, **options)
    assert capsys.readouterr().err.count("--batch-norm approximate") == 1
    assert CodeBlocks.load_net(folder)(torch.zeros(1, 1, 8, 8)).shape == (1, 2)
    runs.run(tmp_path / "approximate", steps=2, BS=8, batch_norm="approximate", **options)
    assert "backward pass for each group" not in capsys.readouterr().err


def test_validation_can_come_from_the_training_split_or_be_absent(tmp_path):
    data = runs.save_arrays(tmp_path / "data.npz", [40, 11, 1])
    held, whole = (
        runs.trainer_on("cpu", seed=0, valid_from=kind, Architecture="Linear", **data).splits
        for kind in ("train", "none")
    )
    train, valid = (runs.rows_of(held[name].take(range(len(held[name])))[0]) for name in ("train", "valid"))
    assert sorted(train + valid) == list(range(52)) and held["valid"].counts == [8, 2, 0]
    assert [len(whole[name]) for name in whole] == [52, 0, 18] and len(held["test"]) == 18
    last = runs.metrics(runs.run(tmp_path / "out", steps=2, valid_from="none", **data))[-1]
    assert last["valid/macro_recall"] is None and np.sum(last["test/confusion"]) == 18
