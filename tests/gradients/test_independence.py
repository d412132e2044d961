"""The checks behind `chunk_size` refuse mixing, and nothing else."""

import awkward_models as zoo
import naive
import pytest
import torch
from awkward_models import TARGETS, WIDTH
from torch import nn
from torch.nn import functional as F

import pcngd
from pcngd.gradients.independence import trial


def error_in_chunks(model, inputs):
    pcngd.backward(model, inputs, TARGETS, chunk_size=5)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, TARGETS).values())
    return naive.relative_error(naive.flat_grad(model), expected)


def rounded_by_size(values):
    """As a kernel does that adds in another order for another number of rows."""
    return values * (1 + len(values) % 3 * torch.finfo(values.dtype).eps)


def test_a_lazy_layer_draws_its_weights_as_usual():
    model = zoo.around(nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d().eval()))
    assert error_in_chunks(model, zoo.vectors(len(TARGETS))) < 1e-5
    assert model.middle[0].weight.unique().numel() == WIDTH**2


@pytest.mark.parametrize("build", [lambda: torch.arange(3).expand(2, 3), torch.inference_mode()(lambda: torch.ones(3))])
def test_a_buffer_that_cannot_be_written_is_no_obstacle(build):
    model = zoo.around(nn.Tanh())
    model.register_buffer("table", table := build())
    assert error_in_chunks(model, zoo.vectors(len(TARGETS))) < 1e-5 and model.table is table


def test_a_trial_leaves_running_statistics_as_they_were():
    model = nn.BatchNorm1d(WIDTH)
    with trial(model):
        model(zoo.vectors(4))
        assert model.running_mean.any()
    assert not model.running_mean.any() and not model.num_batches_tracked


@pytest.mark.parametrize("is_training", [False, True])
def test_rrelu_does_not_hide_the_mixing_before_it(is_training):
    model = zoo.Custom(lambda m, x: m.first(F.rrelu(x - m.share * x.mean(0), training=is_training)))
    model.share = 0
    pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS, chunk_size=5)
    model.share = 1
    model.zero_grad()
    with pytest.raises(ValueError, match="mixes the examples"):
        pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS, chunk_size=5)


@pytest.mark.parametrize(("whole", "part"), [(torch.float64, torch.float32), (torch.float32, torch.bfloat16)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_less_precise_part_does_not_look_like_mixing(whole, part, is_frozen):
    model = zoo.Custom(lambda m, x: rounded_by_size(m.first(x.to(part))).to(whole)).to(whole)
    model.first.to(part).requires_grad_(not is_frozen)
    model.second.requires_grad_(False), model.register_parameter("listed_first", nn.Parameter(torch.ones(1).to(whole)))
    assert error_in_chunks(model, zoo.vectors(len(TARGETS)).to(whole)) < 30 * torch.finfo(part).eps


def test_rounding_in_a_model_that_fits_its_data_does_not_look_like_mixing():
    model, inputs = zoo.Custom(lambda m, x: rounded_by_size(m.first(x))), zoo.vectors(len(TARGETS))
    targets = model(inputs).detach() + 1e-6 * torch.randn(len(TARGETS), zoo.CLASSES)
    pcngd.backward(model, inputs, targets, lambda y, t: (y - t).square().sum(1), groups=TARGETS, chunk_size=5)
    assert 0 < naive.flat_grad(model).norm() <= 3


def test_a_trial_keeps_recurrent_layers_off_cudnn_which_refuses_their_dropout_switched_off():
    with trial(nn.LSTM(2, 2, 2, dropout=0.5)):
        assert not torch.backends.cudnn.enabled
    with trial(nn.Conv1d(2, 2, 2)):
        assert torch.backends.cudnn.enabled
