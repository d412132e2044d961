"""The options around a rule: losses, optimisers, schedules, augmentation and the switch of rules."""

import math
from copy import deepcopy

import naive
import pytest
import runs
import torch
from algorithms.test_rules import RATE, bricks_for, formula, take_step, whole_classes
from torch.nn import functional as F

import CodeBlocks
from pcngd.training.augment import crop_and_flip
from pcngd.training.losses import make_loss

COUNTS = [90.0, 8.0, 2.0]


def loss_named(name, counts):
    options = CodeBlocks.checked({"loss": name}).training
    return make_loss(options.loss_entry, counts, options.weights_entry)


def with_mean_one(weights):
    return [weight * sum(COUNTS) / sum(w * n for w, n in zip(weights, COUNTS, strict=True)) for weight in weights]


# From an example's softmax p and its class y.
LOSSES = {
    "inverse-frequency": lambda p, y: -with_mean_one([1 / n for n in COUNTS])[y] * math.log(p[y]),
    "effective-number:0.9": lambda p, y: -with_mean_one([0.1 / (1 - 0.9**n) for n in COUNTS])[y] * math.log(p[y]),
    "focal:1.5": lambda p, y: -((1 - p[y]) ** 1.5) * math.log(p[y]),
    "balanced-softmax": lambda p, y: -math.log(COUNTS[y] * p[y] / sum(n * q for n, q in zip(COUNTS, p, strict=True))),
    "logit-adjustment:0.5": lambda p, y: math.log(
        sum((n / COUNTS[y]) ** 0.5 * q / p[y] for n, q in zip(COUNTS, p, strict=True))
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_equals_its_published_formula(name):
    logits, targets = torch.randn(9, 3, dtype=torch.float64), torch.arange(9) % 3
    expected = [LOSSES[name](p, y) for p, y in zip(logits.softmax(1).tolist(), targets.tolist(), strict=True)]
    found = loss_named(name, torch.tensor(COUNTS, dtype=torch.float64))(logits, targets)
    assert found.tolist() == pytest.approx(expected, rel=1e-12)


def test_focal_loss_has_a_finite_gradient_on_a_certain_example():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    loss_named("focal:0.5", torch.ones(2))(logits, torch.tensor([0])).sum().backward()
    assert logits.grad.isfinite().all()


def test_class_weights_cancel_under_normalisation_and_the_user_is_told(tmp_path, capsys):
    weighted = take_step(bricks_for(tmp_path, algorithm="PCNSGD", loss="inverse-frequency"))
    assert "cancels" in capsys.readouterr().err
    assert naive.relative_error(weighted, take_step(bricks_for(tmp_path, algorithm="PCNSGD"))) < 1e-9
    assert (
        naive.relative_error(weighted, take_step(bricks_for(tmp_path, algorithm="PCNSGD", loss="balanced-softmax")))
        > 0.01
    )


@pytest.mark.parametrize("rule", ["SGD", "PCNSGD+R"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_the_optimiser_and_the_schedule_act_on_the_rules_direction(tmp_path, rule, optimizer):
    options = {"optimizer": optimizer, "weight_decay": 0.01, "schedule": "cosine", "horizon": 6}
    bricks = bricks_for(tmp_path, algorithm=rule, **options, **({"momentum": 0.9} if optimizer == "sgd" else {}))
    twin, first, second = deepcopy(bricks.model), 0, 0
    batches = (batch for _ in range(4) for batch in zip(*bricks.loaders, strict=True))
    for step, batch in zip(range(1, 5), batches, strict=False):
        weights = naive.flat(twin.parameters())
        direction = formula(rule, twin, batch, whole_classes(tmp_path))
        direction += 0.01 * weights * (optimizer != "adamw")
        if optimizer == "sgd":
            move = first = 0.9 * first + direction
        else:
            first, second = 0.9 * first + 0.1 * direction, 0.999 * second + 0.001 * direction**2
            move = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
            move += 0.01 * weights * (optimizer == "adamw")
        move = move * (1 + math.cos(math.pi * (step - 1) / 6)) / 2
        torch.nn.utils.vector_to_parameters(weights - RATE * move, twin.parameters())
        assert naive.relative_error(take_step(bricks), move) < 1e-7


def test_the_step_schedule_warms_up_for_5_of_200_epochs_and_falls_at_160_and_180():
    found = [CodeBlocks.SCHEDULES["step"](epoch, 200) for epoch in (0, 1, 4, 159, 160, 179, 180, 250)]
    assert found == pytest.approx([0.2, 0.4, 1, 1, 1e-2, 1e-2, 1e-4, 1e-4])


def test_decades_divides_the_rate_from_the_8th_and_80th_epoch_and_a_larger_budget_continues(tmp_path):
    settings = {"algorithm": "SGD", "schedule": "decades", "classes": "0,1", "majority": 4, "imbalance": 1, "BS": 4}
    settings |= {"Architecture": "Linear", "LR": 1, "gradient_sample": 0}
    runs.run(tmp_path, steps=15, measure_every=1, **settings)
    rates = {
        row["step"]: row["lr"] for row in runs.metrics(runs.run(tmp_path, steps=158, measure_every=157, **settings))
    }
    assert [rates[step] for step in (0, 13, 14, 157, 158)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_an_augmented_image_is_a_shifted_and_perhaps_mirrored_copy_and_all_of_them_occur():
    image = torch.rand(3, 16, 20)
    padded = F.pad(image, (2, 2, 2, 2))
    crops = [padded[:, top : top + 16, left : left + 20] for top in range(5) for left in range(5)]
    allowed = torch.stack([*crops, *(crop.flip(-1) for crop in crops)])
    found = crop_and_flip(image.expand(600, -1, -1, -1), torch.rand(600, 3), crop=True, flip=True)
    matches = (found[:, None] == allowed).flatten(2).all(2)
    assert matches.any(1).all() and matches.any(0).all()


def test_augmentation_changes_training_but_not_measuring(tmp_path):
    plain, shifted = (runs.run(tmp_path / str(kind), steps=3, augment=kind) for kind in (None, True))
    assert runs.metrics(plain)[0] == runs.metrics(shifted)[0]
    assert not torch.equal(runs.weights(plain), runs.weights(shifted))


def test_a_late_switch_follows_one_rule_and_then_the_other(tmp_path):
    bricks = bricks_for(tmp_path, algorithm="PCNGD", first_rule="GD", first_steps=2, first_lr=2 * RATE)
    for rule, factor in [("GD", 2), ("GD", 2), ("PCNGD", 1)]:
        expected = factor * formula(rule, bricks.model, None, whole_classes(tmp_path))
        assert naive.relative_error(take_step(bricks), expected) < 1e-9
