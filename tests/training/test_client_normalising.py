"""On clients, the formula in CodeBlocks.py is the one that runs, and it stays right where rounding could spoil it."""

import copy

import federated
import numpy as np
import pytest
import runs
import torch
from federated import after, bricks, close, examples, flat, one_round
from torch import nn
from torch.nn import functional as F

import CodeBlocks
from pcngd.training.clients.stacked import Stacked

NORMALISED = [{"algorithm": "LocalSGD", "local_rule": "PCNSGD+O"}, {"algorithm": "FedPCN"}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "data.npz", federated.COUNTS, shape=(24,))


def class_gradients(model, inputs, targets, precision):
    """In fp64, of cross-entropy written as softplus(logsumexp of the others' leads), which never subtracts from 1."""
    if precision == "bf16":  # its rounding moves the logits and flips ReLUs, so the network's pass stays in bf16
        with torch.autocast("cpu"):
            logits = model(inputs).double()
    else:
        model = copy.deepcopy(model).double()
        logits = model(inputs.double())
    leads = (logits - logits.gather(1, targets[:, None])).scatter(1, targets[:, None], -torch.inf)
    losses = F.softplus(leads.logsumexp(1), threshold=99)
    parts = (
        torch.autograd.grad(losses[targets == label].sum(), list(model.parameters()), retain_graph=True)
        for label in range(logits.shape[1])
    )
    return torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in parts]).double()


def exact_direction(made, planned, algorithm, precision="fp32"):
    by_client = torch.stack(
        [class_gradients(made.model, *examples(made, task.batches[0]), precision) for task in planned.tasks]
    )
    if algorithm == "FedPCN":
        by_client = by_client.sum(0, keepdim=True)
    norms = by_client.norm(dim=2, keepdim=True)
    return (by_client / norms.clamp(min=1e-12)).sum(1).mean(0), norms


@pytest.mark.parametrize("rule", NORMALISED, ids=str)
@pytest.mark.parametrize(
    ("precision", "engine", "tolerance"), [("fp32", "auto", 1e-3), ("fp32", "loop", 1e-3), ("bf16", "auto", 0.02)]
)
def test_the_direction_is_right_all_along_a_run_that_fits_the_training_set(data, rule, precision, engine, tolerance):
    made = bricks(data, **rule, Architecture="MLP:16", clients=2, BS=99, LR=0.2, precision=precision, engine=engine)
    for number in range(99):
        planned = made.draw_batch()
        direction = made.direction(planned)
        if number % 4 == 0:
            expected, norms = exact_direction(made, planned, rule["algorithm"], precision)
            assert close(direction.flat(made.model.parameters()).double(), expected, tolerance)
            if norms.max() < 1e-8:  # every example's p − 1 is now 0 in fp32
                return
        made.update(direction)
    pytest.fail("the training set was not fitted")


@pytest.mark.parametrize("rule", NORMALISED, ids=str)
@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("remainder", [1e-2, 1e-4])
def test_a_class_whose_examples_nearly_cancel_gets_a_step_of_its_formulas_length(tmp_path, rule, engine, remainder):
    rng = np.random.default_rng(1)
    half = rng.normal(size=(4, 20))
    x = np.concatenate([half, remainder * rng.normal(size=half.shape) - half, rng.normal(size=(4, 20))]).astype("f4")
    y = np.repeat([0, 1], [8, 4])
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    CodeBlocks.NETS["NoBias"] = lambda spec: nn.Sequential(nn.Linear(20, 2, bias=False))
    data = {"Dataset": "Arrays", "DataFolder": tmp_path / "data.npz", "Architecture": "NoBias"}
    made = bricks(data, **rule, clients=1, BS=16, precision="fp32", engine=engine)
    nn.init.zeros_(made.model[0].weight)
    planned = made.draw_batch()
    expected, _ = exact_direction(made, planned, rule["algorithm"])
    assert close(made.direction(planned).flat(made.model.parameters()).double(), expected, 1e-6 / remainder)


def tempered(groups):
    return groups.sizes**0.5 * (1 + groups.numbers) / groups.norms**0.5


def by_root_of_size(groups):
    return (1 + groups.numbers) / groups.sizes.double() ** 0.5 / len(groups.sizes)


def against_the_mean_norm(groups):
    return 1 / (groups.norms + groups.norms.mean())


@pytest.mark.parametrize(
    ("name", "edit", "rule", "is_stacked"),
    [
        ("unit_norm", tempered, "PCNSGD", True),
        ("unit_norm", against_the_mean_norm, "PCNSGD", False),
        ("mean", by_root_of_size, "SGD", True),
    ],
)
def test_an_edit_to_a_formula_changes_a_local_rules_step(data, edit_formula, name, edit, rule, is_stacked):
    options = {"algorithm": "FedAvg", "local_rule": rule, "clients": 4, "partition": "unequal:1", "LR": 0.01}
    before = after(data, 1, **options)
    edit_formula(name, edit)
    made = bricks(data, **options)
    one_round(made)
    assert isinstance(made._trainer.workers, Stacked) == is_stacked
    assert close(flat(made.model), after(data, 1, **options, engine="loop")) and not close(flat(made.model), before)
    alone = after(data, 1, algorithm="LocalSGD", local_rule=rule, clients=1, local_steps=3, LR=0.01)
    assert close(alone, after(data, 3, algorithm=rule, LR=0.01))


@pytest.mark.parametrize("edit", [tempered, against_the_mean_norm])
def test_fedpcn_stays_pcngd_when_their_formula_is_edited(data, edit_formula, edit):
    options = {"algorithm": "FedPCN", "clients": 4, "partition": "dirichlet:0.5", "BS": 99}
    before = after(data, 2, **options)
    edit_formula("unit_norm", edit)
    edited = after(data, 2, **options)
    assert close(edited, after(data, 2, algorithm="PCNGD")) and not close(edited, before)


@pytest.fixture
def edit_formula(monkeypatch):
    """As if the body had been edited in CodeBlocks.py, with its decorator left in place."""

    def edit(name, body):
        formula = getattr(CodeBlocks, name)

        def edited(groups):
            return body(groups)

        vars(edited).update(vars(formula))
        for entry in CodeBlocks.RULES.values():
            if getattr(entry, "weights", None) is formula:
                monkeypatch.setattr(entry, "weights", edited)

    return edit
