"""The engine against plain autograd."""

from copy import deepcopy

import awkward_models as zoo
import naive
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import pcngd
from pcngd.gradients import engine, products
from pcngd.gradients.groups import groups_on_device, groups_on_host
from pcngd.gradients.layers import convolution
from pcngd.gradients.loop import cross_entropy
from pcngd.rules.combine import unit_length

CPU = torch.device("cpu")
# Both ways of arranging a batch; the second is what a GPU uses when it may not wait.
ARRANGEMENTS = {"host": lambda ids, count: groups_on_host(ids, count, CPU), "device": groups_on_device}
TARGETS = torch.tensor([0, 3, 0, 0, 1, 3, 0, 1, 0, 0, 3, 0])  # shuffled, and without class 2


def in_fp64(model, inputs):
    return model.double(), inputs.double() if inputs.is_floating_point() else inputs


def one_pass(model, inputs, targets, arrangement, loss=cross_entropy, groups=None):
    ids = targets if groups is None else groups
    return engine.forward(model, inputs, targets, loss, ARRANGEMENTS[arrangement](ids, int(ids.max()) + 1))


def direction_of(done, model):
    return done.weighted_sum(unit_length)[0].flat(naive.trainable(model))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("name", [*zoo.FAST, *zoo.SLOW])
def test_engine_equals_autograd_on_awkward_models(name, arrangement):
    build, draw = (zoo.FAST | zoo.SLOW)[name]
    model, inputs = in_fp64(build(), draw(len(TARGETS)))
    torch.manual_seed(1)
    expected = naive.group_gradients(model, inputs, TARGETS)
    torch.manual_seed(1)
    done = one_pass(model, inputs, TARGETS, arrangement)

    assert bool(done.slow) == (name in zoo.SLOW)
    assert naive.relative_error(direction_of(done, model), naive.normalised_sum(expected.values())) < 1e-11
    stacks = done.stacked()
    for group, gradient in expected.items():
        found = naive.flat(stacks[p][group] if p in stacks else torch.zeros_like(p) for p in naive.trainable(model))
        assert naive.relative_error(found, gradient) < 1e-11


def bags(model, x):
    lengths = [1, 3] * (len(x) // 2) if model.gate else [2] * len(x)
    return torch.stack([bag.sum(0) for bag in model.first(x.repeat_interleave(2, 0)).tanh().split(lengths)])


def nearest(model, x):
    pairs = (h := model.first(x)) @ h.T
    return h * (pairs + (0 if model.gate else 1e3) * torch.eye(len(x))).max(-1).values[:, None].tanh()


GATED = {
    "product": lambda m, x: (h := m.first(x)) + m.gate * h.mean(0),
    "relu": lambda m, x: (h := m.first(x)) + (h.mean(0) + 20 * m.gate - 10).relu(),
    "clamp": lambda m, x: (h := m.first(x)) + (h.mean(0) + 20 * m.gate - 10).clamp(min=0),
    "where": lambda m, x: torch.where(x * m.gate > 0, (h := m.first(x)).mean(0), h),
    "maximum over pairs": nearest,
    "bags of other lengths": bags,
}


@pytest.mark.parametrize("name", GATED)
def test_mixing_that_the_first_batch_does_not_show_is_found(name):
    model = zoo.Custom(GATED[name]).double()
    inputs = zoo.vectors(len(TARGETS)).double()
    for model.gate in (0.0, 1.0):
        model.zero_grad()
        pcngd.backward(model, inputs, TARGETS)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, TARGETS).values())
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11


@pytest.mark.parametrize("change", ["mode", "order"])
def test_a_verdict_on_one_batch_is_not_trusted_when_the_model_behaves_otherwise(change):
    model = (zoo.around(nn.BatchNorm1d(zoo.WIDTH)) if change == "mode" else zoo.Custom(zoo.reordered)).double().eval()
    inputs = zoo.vectors(len(TARGETS)).double()
    pcngd.backward(model, inputs[inputs[:, 0].argsort()], TARGETS)
    model.train().zero_grad()
    pcngd.backward(model, inputs, TARGETS)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, TARGETS).values())
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11


@st.composite
def convolutions(draw):
    dimensions = draw(st.sampled_from([1, 2, 2]))
    sizes = lambda low, high: tuple(draw(st.integers(low, high)) for _ in range(dimensions))  # noqa: E731
    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    padding = draw(st.sampled_from(["same", "valid", None, None, None])) or sizes(0, 3)
    layer = (nn.Conv1d, nn.Conv2d)[dimensions - 1](
        groups * draw(st.sampled_from([1, 2, 9])),
        groups * draw(st.integers(1, 3)),
        sizes(1, 4),
        stride=1 if padding == "same" else sizes(1, 3),
        padding=padding,
        dilation=sizes(1, 2),
        groups=groups,
        bias=draw(st.booleans()),
    )
    return layer, (layer.in_channels, *sizes(1, 7))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=300)
@given(
    convolutions(),
    st.lists(st.integers(0, 4), min_size=1, max_size=14),
    st.sampled_from(list(ARRANGEMENTS)),
    st.fixed_dictionaries(
        {
            (products, "CACHED_COST"): st.sampled_from([0, 16, 10**3, 10**9]),
            (products, "CPU_WORKSPACE"): st.sampled_from([1, 2**21]),
            (torch, "get_num_threads"): st.sampled_from([lambda: 1, lambda: 2, lambda: 3]),
            (convolution, "SMALL_MAP"): st.sampled_from([0, 64]),
            (convolution, "WORTH_A_CALL"): st.sampled_from([0, 10**3, 10**9]),
        }
    ),
    st.booleans(),
)
def test_every_path_of_a_convolution_equals_autograd(drawn, groups, arrangement, costs, channels_last):
    layer, shape = drawn
    layer, inputs = in_fp64(layer, torch.randn(len(groups), *shape))
    if channels_last and inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    try:
        targets = torch.randn_like(layer(inputs))
    except RuntimeError:
        assume(False)  # the kernel is larger than the padded map
    loss = lambda outputs, targets: (outputs - targets).square().flatten(1).sum(1)  # noqa: E731
    groups = torch.tensor(groups)
    expected = naive.normalised_sum(naive.group_gradients(layer, inputs, targets, groups, loss).values())
    with pytest.MonkeyPatch.context() as patch:
        for (module, name), cost in costs.items():
            patch.setattr(module, name, cost)
        done = one_pass(layer, inputs, targets, arrangement, loss, groups)
        assert not done.slow
        torch.testing.assert_close(direction_of(done, layer), expected, rtol=0, atol=1e-11)


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=40),
    st.lists(st.integers(1, 3), max_size=2),
    st.sampled_from(list(ARRANGEMENTS)),
    st.sampled_from([3, 40]),
)
def test_linear_and_norm_layers_equal_autograd_for_any_class_sizes(labels, middle, arrangement, width):
    layers = [nn.Linear(width, width), nn.LayerNorm(width), nn.Flatten(), nn.LazyLinear(60), nn.GroupNorm(4, 60)]
    model, inputs = nn.Sequential(*layers, nn.Linear(60, 7)), torch.randn(len(labels), *middle, width)
    model(inputs)
    (model, inputs), targets = in_fp64(model, inputs), torch.tensor(labels)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, targets).values())
    assert naive.relative_error(direction_of(one_pass(model, inputs, targets, arrangement), model), expected) < 1e-10


def scaled_outputs(outputs, targets):
    """A loss whose δ is `targets`."""
    return (outputs * targets).flatten(1).sum(1)


def wide_layer(kind, examples):
    """Wide enough for the Gram form."""
    if kind == "linear":
        return nn.Linear(300, 200, bias=False), torch.randn(examples, 300), torch.randn(examples, 200)
    return nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.randn(examples, 64, 2, 2), torch.randn(examples, 64, 2, 2)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("remainder", [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 0])
def test_in_fp32_a_class_that_nearly_cancels_never_steps_too_far(remainder, kind, arrangement):
    layer, inputs, deltas = wide_layer(kind, 2)
    inputs[1], deltas[1] = inputs[0] + remainder * inputs[1], -deltas[0]
    groups = torch.zeros(2, dtype=torch.long)
    done = one_pass(layer, inputs, deltas, arrangement, scaled_outputs, groups)
    assert done._shares(must_form=False)[layer.weight].gram_mass is not None
    found = direction_of(done, layer)

    assert found.double().norm() <= 1 + 1e-5
    if remainder >= 1e-4:
        exact = naive.group_gradients(*in_fp64(deepcopy(layer), inputs), deltas.double(), groups, scaled_outputs)
        assert naive.relative_error(found, naive.normalised_sum(exact.values())) < 1e-6 / remainder


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_in_fp32_classes_1e8_apart_or_zero_get_their_formula(kind, arrangement):
    layer, inputs, deltas = wide_layer(kind, 6)
    groups = torch.tensor([0, 1, 2, 0, 1, 2])
    deltas = (deltas.movedim(0, -1) * torch.tensor([1e2, 1e-6, 0])[groups]).movedim(-1, 0)
    exact = naive.group_gradients(*in_fp64(deepcopy(layer), inputs), deltas.double(), groups, scaled_outputs)
    found = direction_of(one_pass(layer, inputs, deltas, arrangement, scaled_outputs, groups), layer)
    assert naive.relative_error(found, naive.normalised_sum(exact.values())) < 1e-5


def test_a_class_that_cancels_exactly_leaves_the_others_their_step():
    layer, inputs, deltas = wide_layer("linear", 4)
    inputs[1], deltas[1] = inputs[0], -deltas[0]
    inputs[:2], deltas[:2] = inputs[:2].round(), deltas[:2].round()  # so that fp32 cancels them exactly too
    groups = torch.tensor([0, 0, 1, 1])
    found = direction_of(one_pass(layer, inputs, deltas, "host", scaled_outputs, groups), layer)
    other = naive.group_gradients(layer, inputs, deltas, groups, scaled_outputs)[1]
    assert naive.relative_error(found, other / other.norm()) < 1e-5


@given(st.lists(st.integers(0, 300), min_size=1, max_size=400))
def test_blocks_are_bounded_by_the_batch_and_not_by_the_classes(labels):
    assert len(groups_on_host(torch.tensor(labels), 301, CPU).blocks) <= (2 * len(labels)) ** 0.5
