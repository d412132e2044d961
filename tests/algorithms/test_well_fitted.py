"""A normalised rule's direction in the default precision, all along a run that fits its training set."""

from copy import deepcopy

import naive
import pytest
import runs
import torch
from torch.nn import functional as F

import CodeBlocks

SMALL = {"Architecture": "MLP:16", "classes": "0,1,2", "majority": 12, "imbalance": 3, "BS": 12, "seed": 1}


def without_subtraction(logits, targets):
    """The cross-entropy in a form whose gradient never computes p_y − 1."""
    margins = logits - logits.gather(1, targets[:, None])
    return F.softplus(margins.scatter(1, targets[:, None], -torch.inf).logsumexp(1), threshold=50)


def focal(logits, targets, counts):
    losses = without_subtraction(logits, targets)
    return torch.expm1(-losses) ** 2 * losses


ORACLES = {
    "cross-entropy": lambda logits, targets, counts: without_subtraction(logits, targets),
    "focal": focal,
    "logit-adjustment": lambda logits, targets, counts: without_subtraction(logits + counts.log(), targets),
    "ldam": lambda logits, targets, counts: without_subtraction(
        logits - 15 * F.one_hot(targets, len(counts)) * (counts.min() / counts) ** 0.25, targets
    ),
}
ORACLES["Mine"] = ORACLES["inverse-frequency"] = ORACLES["cross-entropy"]


def class_gradients(model, batch, loss, counts):
    return torch.stack([naive.gradient(loss(model(x.double()), y, counts).sum(), model) for x, y in batch])


@pytest.mark.parametrize(
    "params",
    [
        *({"algorithm": name} for name in ("PCNGD", "PCNSGD", "PCNSGD+O")),
        {"algorithm": "PCNSGD+R", "rescale": "product"},
        *({"loss": name} for name in ORACLES if name != "cross-entropy"),
        {"Architecture": "OneLogitMLP:16", "classes": "0,1"},
        {"Architecture": "CNN"},
    ],
    ids=str,
)
def test_the_fp32_direction_is_the_fp64_one_down_to_the_floor_on_the_norm(params):
    CodeBlocks.LOSSES["Mine"] = lambda logits, targets, counts: F.cross_entropy(logits, targets, reduction="none")
    bricks = CodeBlocks.Bricks(SMALL | {"LR": 0.1} | params)
    oracle = ORACLES[params.get("loss", "cross-entropy")]
    counts = torch.tensor(bricks.config["class_counts"]).double()
    whole_set = next(zip(*CodeBlocks.Bricks(SMALL | params | {"algorithm": "GD"}).loaders, strict=True))
    batches = (batch for _ in range(400) for batch in zip(*bricks.loaders, strict=True))
    smallest_norm = 1
    for step, batch in zip(range(400), batches, strict=False):
        direction = bricks.direction(batch)
        if step % 4 == 0:
            exact = deepcopy(bricks.model).double()
            gradients = class_gradients(exact, batch, oracle, counts)
            norms = gradients.norm(dim=1)
            if (smallest_norm := min(smallest_norm, norms.min())) < 1e-11:
                break
            weights = 1 / norms
            if "rescale" in params:
                projections = F.cosine_similarity(gradients, class_gradients(exact, whole_set, oracle, counts), eps=0)
                weights *= projections.prod() / projections
            found = naive.flat(direction[parameter] for parameter in bricks.model.parameters())
            assert naive.relative_error(found.double(), weights @ gradients) < 1e-3, step
        bricks.update(direction)
    assert smallest_norm < 1e-8  # so the run has passed the margin at which p_y rounds to 1


@pytest.mark.parametrize(
    "params",
    [
        {"algorithm": "BISECTION", "LR": 1},  # its unit gradients nearly cancel
        {"algorithm": "PCNSGD+R", "LR": 0.03},
        {"mixup": 0.02},  # 1 − a share rounds to 0
        {"sam": 0.05},
    ],
    ids=str,
)
def test_the_fp32_direction_is_that_of_an_fp64_run_at_the_same_weights(params):
    params = SMALL | {"Architecture": "MLP:32", "majority": 30, "imbalance": 5, "BS": 24} | params
    single, double = (CodeBlocks.Bricks(params | {"precision": precision}) for precision in ("fp32", "fp64"))
    for step in range(360 if params.get("algorithm") == "BISECTION" else 200):
        direction = single.direction(single.draw_batch())
        if step % 5 == 0:
            double.model.load_state_dict(single.model.state_dict())
            double._trainer.step = step
            expected = double.direction(double.draw_batch()).flat(double.model.parameters())
            assert naive.relative_error(direction.flat(single.model.parameters()).double(), expected) < 1e-3, step
        single.update(direction)


def test_the_gradient_measures_of_a_fitted_network_are_the_fp64_ones(tmp_path):
    folder = runs.run(tmp_path, steps=60, measurements=0, **SMALL | {"algorithm": "PCNGD"})
    whole_set = next(zip(*CodeBlocks.Bricks(SMALL | {"algorithm": "GD"}).loaders, strict=True))
    gradients = class_gradients(CodeBlocks.load_net(folder).double(), whole_set, ORACLES["cross-entropy"], None)
    expected = gradients.norm(dim=1) / torch.tensor(runs.config(folder)["class_counts"])
    assert expected.max() < 1e-8
    assert runs.metrics(folder)[-1]["grad/norm"] == pytest.approx(expected.tolist(), rel=1e-3, abs=0)
