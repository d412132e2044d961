"""The engine against plain autograd."""

import gc
import weakref
from copy import deepcopy
from dataclasses import replace

import awkward_models as zoo
import naive
import pytest
import torch
from awkward_models import TARGETS, in_fp64
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pcngd
from pcngd.gradients import backward_pass, costs, engine, parts, perceptron
from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.groups import groups_on_host
from pcngd.gradients.layers import convolution
from pcngd.gradients.matrix import zero_matrix
from pcngd.gradients.weighting import inverse_norms

CPU = torch.device("cpu")


def on_host(ids):
    return groups_on_host(ids.unique(return_inverse=True)[1].numpy(), CPU)


# On a GPU, a value may not be looked at.
ARRANGEMENTS = {"host": on_host, "unseen": lambda ids: replace(on_host(ids), can_branch=False)}


@pytest.fixture(autouse=True)
def _small_perceptrons_are_traced_too(monkeypatch):
    monkeypatch.setattr(perceptron, "TRACING_COST", 0)


def one_pass(model, inputs, targets, arrangement, loss=cross_entropy, groups=None):
    ids = targets if groups is None else groups
    return engine.forward(model, inputs, targets, loss, ARRANGEMENTS[arrangement](ids), naive.trainable(model))


def without_subtraction(logits, targets):
    """Cross-entropy for the oracle. Some of these models saturate torch's, even in fp64."""
    gaps = logits - logits.gather(1, targets[:, None])
    return nn.functional.softplus(gaps.scatter(1, targets[:, None], -torch.inf).logsumexp(1), threshold=40)


def direction_of(done, model):
    return done.weighted_sum(inverse_norms(done.norms)).flat(naive.trainable(model))


@pytest.mark.parametrize(("has_room", "arrangement"), [(True, "host"), (False, "unseen")])
@pytest.mark.parametrize("name", [*zoo.FAST, *zoo.SLOW])
def test_engine_equals_autograd_on_awkward_models(name, has_room, arrangement, monkeypatch):
    if not has_room:  # ghost norms, and one group at a time
        monkeypatch.setattr(parts, "GRAM_NUMBERS", 0)
        monkeypatch.setattr(costs, "CPU", replace(costs.CPU, call=0, cached=10**9, workspace=1, tile=3, is_gpu=True))
    build, draw = (zoo.FAST | zoo.SLOW)[name]
    model, inputs = in_fp64(build(), draw(len(TARGETS)))
    torch.manual_seed(1)
    expected = naive.group_gradients(model, inputs, TARGETS, loss=without_subtraction)
    torch.manual_seed(1)
    done = one_pass(model, inputs, TARGETS, arrangement)

    assert bool(done.slowdown) == (name in zoo.SLOW)
    exact = torch.stack(list(expected.values()))
    rows, columns = zero_matrix(done.groups.count, naive.trainable(model))
    done.write_rows(columns, torch.arange(len(rows)))
    assert naive.relative_error(rows, exact) < 1e-11
    assert naive.relative_error(done.gram(), exact @ exact.T) < 1e-11
    assert naive.relative_error(direction_of(done, model), naive.normalised_sum(exact)) < 1e-11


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


@pytest.mark.filterwarnings("ignore:the gradients of")
@pytest.mark.parametrize("name", GATED)
def test_mixing_that_the_first_batch_does_not_show_is_found(name):
    model = zoo.Custom(GATED[name]).double()
    inputs = zoo.vectors(len(TARGETS)).double()
    for model.gate in (0.0, 1.0):
        model.zero_grad()
        pcngd.backward(model, inputs, TARGETS)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, TARGETS).values())
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11


@pytest.mark.filterwarnings("ignore:the gradients of")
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
    dimensions = draw(st.sampled_from([1, 2, 2, 3]))
    sizes = lambda low, high: tuple(draw(st.integers(low, high)) for _ in range(dimensions))  # noqa: E731
    groups, is_transposed = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.sampled_from([False, False, True]))
    padding = (not is_transposed and draw(st.sampled_from(["same", "valid", None, None, None]))) or sizes(0, 3)
    stride = 1 if padding == "same" else sizes(1, 3)
    dilation = sizes(1, 3 if is_transposed else 2)
    layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{dimensions}d")(
        groups * draw(st.sampled_from([1, 1, 2, 9])),
        groups * draw(st.sampled_from([1, 1, 2, 3])),
        sizes(1, 4),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=draw(st.booleans()),
    )
    if is_transposed:
        layer.output_padding = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
    return layer, (layer.in_channels, *sizes(1, 7))


COSTS = st.builds(
    costs.Costs,
    call=st.sampled_from([0, 10**3, 10**9]),
    cached=st.sampled_from([0, 16, 10**3, 10**9]),
    stored=st.just(80),
    overlap=st.just(80),
    tile=st.sampled_from([1, 128]),
    is_gpu=st.booleans(),
    has_tensor_cores=st.booleans(),
    cache=st.just(2**22),
    workspace=st.sampled_from([1, 2**21]),
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=300)
@given(
    convolutions(),
    st.lists(st.integers(0, 4), min_size=1, max_size=14),
    st.sampled_from(list(ARRANGEMENTS)),
    st.fixed_dictionaries(
        {
            (costs, "CPU"): COSTS,
            (torch, "get_num_threads"): st.sampled_from([lambda: 1, lambda: 2, lambda: 3]),
            (convolution, "SMALL_MAP"): st.sampled_from([0, 64]),
            (convolution, "WORTH_A_CALL"): st.sampled_from([0, 10**3, 10**9]),
        }
    ),
    st.booleans(),
)
def test_every_path_of_a_convolution_equals_autograd(drawn, groups, arrangement, patches, channels_last):
    layer, shape = drawn
    layer, inputs = in_fp64(layer, torch.randn(len(groups), *shape))
    if channels_last and inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    try:
        targets = torch.randn_like(layer(inputs))
        assume(targets.numel())
    except RuntimeError:
        assume(False)  # the kernel is larger than the padded map
    loss = lambda outputs, targets: (outputs - targets).square().flatten(1).sum(1)  # noqa: E731
    groups = torch.tensor(groups)
    exact = torch.stack(list(naive.group_gradients(layer, inputs, targets, groups, loss).values()))
    with pytest.MonkeyPatch.context() as patch:
        for (module, name), cost in patches.items():
            patch.setattr(module, name, cost)
        done = one_pass(layer, inputs, targets, arrangement, loss, groups)
        assert not done.slowdown
        torch.testing.assert_close(done.gram(), exact @ exact.T, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(direction_of(done, layer), naive.normalised_sum(exact), rtol=0, atol=1e-11)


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


def nearly_cancelling(kind, remainder):
    """Two examples of one group pull against each other. Another group's example has no gradient."""
    layer, inputs, deltas = wide_layer(kind, 3)
    inputs[1], deltas[1], deltas[2] = inputs[0] + remainder * inputs[1], -deltas[0], 0
    return layer, inputs, deltas, torch.tensor([0, 0, 1])


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("remainder", [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 0])
def test_in_fp32_a_class_that_nearly_cancels_never_steps_too_far(remainder, kind, arrangement):
    layer, inputs, deltas, groups = nearly_cancelling(kind, remainder)
    done = one_pass(layer, inputs, deltas, arrangement, scaled_outputs, groups)
    assert done.parts[0].squares()[0].mass is not None
    gram = done.gram()
    found = direction_of(done, layer)

    assert found.double().norm() <= 1 + 1e-5
    torch.testing.assert_close(gram.diagonal().sqrt(), done.norms.float())
    # Where values cannot be looked at, a margin stands in for the check, and shortens the step.
    if remainder >= (1e-4 if arrangement == "host" else 1e-2):
        exact = naive.group_gradients(*in_fp64(deepcopy(layer), inputs), deltas.double(), groups, scaled_outputs)
        assert naive.relative_error(found, naive.normalised_sum(exact.values())) < (
            1e-6 / remainder if arrangement == "host" else 4e-6 / remainder**2
        )


class TF32(TorchDispatchMode):
    """Matrix products that read 10 bits of each entry, as a GPU's tensor cores do."""

    def __enter__(self):
        torch.backends.cuda.matmul.allow_tf32 = True
        return super().__enter__()

    def __exit__(self, *error):
        torch.backends.cuda.matmul.allow_tf32 = False
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = [((matrix.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for matrix in args]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
@pytest.mark.parametrize("remainder", [1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 0])
def test_under_tf32_a_class_that_nearly_cancels_never_steps_too_far(remainder, kind, arrangement):
    layer, inputs, deltas, groups = nearly_cancelling(kind, remainder)
    inputs[1], deltas[1] = inputs[1] * 1.37, deltas[1] / 1.37  # so that the two round differently
    with TF32():
        length = direction_of(one_pass(layer, inputs, deltas, arrangement, scaled_outputs, groups), layer).norm()
    assert length <= 1.001 and (remainder < 1 or length > 0.99)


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
    groups = on_host(torch.tensor(labels))
    assert len(groups.blocks(range(groups.count), max_padding=0)) <= (2 * len(labels)) ** 0.5


@pytest.mark.parametrize("count", [2, 33, 34, 70])
def test_mixing_between_any_two_of_many_groups_is_found(count):
    for other in {1, count // 2, count - 1}:
        order = torch.arange(count).index_put((torch.tensor([0, other]),), torch.tensor([other, 0]))
        model = zoo.Custom(lambda m, x, order=order: m.first(x)[order]).double()
        inputs, targets = zoo.vectors(count).double(), torch.arange(count) % zoo.CLASSES
        assert one_pass(model, inputs, targets, "host", groups=torch.arange(count)).slowdown


# Only these hide something from the rules.
NEED_CONFIRMING = {"custom function", "custom function on a weight", "hook on a hidden output", "full backward hook"}


@pytest.mark.parametrize("name", zoo.FAST)
def test_known_operations_take_no_second_pass_and_leave_no_graph(name, monkeypatch):
    build, draw = zoo.FAST[name]
    model, inputs, passes, graphs = build(), draw(len(TARGETS)), [], []
    model(inputs)  # the first checkpoint imports much, and leaves garbage
    send_back = backward_pass.BackwardPass._send_back
    monkeypatch.setattr(backward_pass.BackwardPass, "_send_back", lambda *a, **k: passes.append(send_back(*a, **k)))

    def loss(logits, targets):
        losses = cross_entropy(logits, targets)
        graphs.extend(map(weakref.ref, (logits, losses)))
        return losses

    gc.disable()
    try:
        pcngd.backward(model, inputs, TARGETS, loss)
        assert [graph() for graph in graphs] == [None, None]
    finally:
        gc.enable()
    assert len(passes) == 1 + (name in NEED_CONFIRMING)


def test_a_parameter_that_acts_on_empty_tensors_gets_zeros():
    build, draw = zoo.FAST["empty parts"]
    pcngd.backward(model := build(), draw(len(TARGETS)), TARGETS)
    assert model.registers.grad.shape == model.registers.shape and not model.second.weight.grad.any()


def test_one_group_takes_one_plain_pass():
    model, inputs = in_fp64(zoo.around(nn.Tanh()), zoo.vectors(1))
    expected, passes = naive.summed_gradient(model, inputs, TARGETS[1:2]), []
    model.head.bias.register_hook(passes.append)
    done = one_pass(model, inputs, TARGETS[1:2], "host")
    torch.testing.assert_close(done.gram(), expected.square().sum().view(1, 1))
    assert naive.relative_error(direction_of(done, model), expected / expected.norm()) < 1e-11
    assert len(passes) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_further_up_does_not_make_a_custom_function_look_like_mixing(dtype):
    model = zoo.Custom(lambda m, x: m.second(zoo.Reversed.apply(m.first(x).float())).tanh() / 20)
    with torch.autocast("cpu", dtype):
        assert not one_pass(model, zoo.vectors(len(TARGETS)), TARGETS, "host").slowdown


def test_an_earlier_pass_under_the_same_autocast_leaves_the_weights_on_the_fast_way():
    model, inputs = zoo.around(nn.Tanh()), zoo.vectors(len(TARGETS))
    with torch.autocast("cpu"):
        model(inputs)
        done = one_pass(model, inputs, TARGETS, "host")
    assert done.parts and not any(isinstance(part, parts.ThroughAutograd) for part in done.parts)


def test_a_shared_network_that_is_repeated_for_a_few_groups_is_reported():
    prompts = torch.randn(40_000, zoo.WIDTH)
    model = zoo.Custom(lambda m, x: x * m.second(m.first(prompts).tanh()).tanh().mean(0))
    assert "all examples share" in one_pass(model, zoo.vectors(len(TARGETS)), TARGETS, "host").slowdown.cause
