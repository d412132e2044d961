"""Micro-batches that are normalised together, as the trainers' steps are."""

import gc
from copy import deepcopy

import naive
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from pcngd.gradients import engine, joint
from pcngd.library.micro_batch import mean_loss
from pcngd.library.step import Step

LAYOUTS = {
    "mixed": [[0, 1, 2, 3, 4, 9], [9, 4, 3, 2, 1, 0, 7], [0, 1, 2, 3, 4, 9, -100, 5]],
    "sorted": [[0, 0, 0], [0, 1, 2, 3], [3, 4, 5], [6, 6], [7, 8], [8, 9]],
    "one ignored": [[-100, -100], [1, 2, 2]],
}


def network(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 10)).double()


def batches_of(layout):
    return [(torch.randn(len(targets), 4).double(), torch.tensor(targets)) for targets in LAYOUTS[layout]]


def joint_step(model, batches, preview=False, **options):
    step = Step(model, **options)
    for inputs, targets in batches:
        batch = step.add(inputs, targets)
        if preview:
            batch.preview()
    direction, norms = step.direction()
    direction.add_to_grad()
    return mean_loss(step.batches), norms


@pytest.fixture(params=[True, False], ids=["all groups fit", "two fit"])
def fits(request, monkeypatch):
    monkeypatch.setattr(joint, "MAX_NUMBERS", 2**28 * request.param)
    return request.param


@pytest.mark.filterwarnings("ignore:the gradients of")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weights", [None, lambda groups: groups.sizes / groups.gram.abs().sum(1)])
def test_micro_batches_give_the_step_and_the_statistics_of_one_pass_over_each(layout, weights, fits):
    model, batches = network(nn.Dropout(0.3), nn.BatchNorm1d(6), spectral_norm(nn.Linear(6, 6))), batches_of(layout)
    twin = deepcopy(model)
    torch.manual_seed(1)
    gradients = naive.accumulated_gradients(twin, batches)
    next_draw = torch.rand(())
    torch.manual_seed(1)
    _, norms = joint_step(model, batches, preview=not fits, weights=weights)
    rows, targets = torch.stack(list(gradients.values())), torch.cat([targets for _, targets in batches])
    sizes = targets[targets >= 0].unique(return_counts=True)[1]
    expected = (sizes / (rows @ rows.T).abs().sum(1) if weights else 1 / rows.norm(dim=1)) @ rows
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11
    torch.testing.assert_close(norms[list(gradients)], rows.norm(dim=1) / sizes)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert torch.rand(()) == next_draw


def test_the_loss_is_the_mean_over_all_examples_that_count():
    model, batches = network(), batches_of("mixed")
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    torch.testing.assert_close(joint_step(model, batches)[0], F.cross_entropy(model(inputs), targets))


class HeldStatistics(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, x.detach().mean(0), x.detach().var(0, correction=0), self.weight, self.bias)


def test_the_approximation_weighs_the_true_sums_by_the_norms_under_held_statistics(fits, recwarn):
    model, held, batches = network(nn.BatchNorm1d(6)), network(HeldStatistics(6)), batches_of("mixed")
    held.load_state_dict(model.state_dict())
    joint_step(model, batches, batch_norm="approximate")
    true, estimated = (naive.accumulated_gradients(one, batches) for one in (model, held))
    expected = sum(true[number] / estimated[number].norm() for number in true)
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11
    assert any("runs several times" in str(warning.message) for warning in recwarn) != fits


@pytest.mark.filterwarnings("error:the gradients of the groups")
def test_one_micro_batch_and_a_few_gradients_are_held_at_a_time(fits, monkeypatch):
    model, held, rows = network(), [], []
    passes = lambda: sum(type(thing) is engine.Pass for thing in gc.get_objects())  # noqa: E731
    model.register_forward_pre_hook(lambda *_: held.append(passes()))
    monkeypatch.setattr(
        joint, "GradientMatrix", lambda *given, make=joint.GradientMatrix: (rows.append(len(given[0])), make(*given))[1]
    )
    gc.collect()
    joint_step(model, batches_of("sorted"))
    assert held == [0] * 6 and rows == ([3] if fits else [2, 1])


def test_an_unused_parameter_gets_no_gradient_and_a_sparse_one_stays_sparse():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 10))
    model.spare = nn.Parameter(torch.ones(2))
    batches = [(torch.randint(9, targets.shape), targets) for _, targets in batches_of("mixed")]
    joint_step(model, batches)
    expected = naive.normalised_sum(naive.accumulated_gradients(model, batches).values())
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-5
    assert model.spare.grad is None and model[0].weight.grad.is_sparse
