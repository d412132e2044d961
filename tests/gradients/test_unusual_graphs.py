"""Graphs that break an assumption of the one pass give the exact direction, or a refusal that names a fix."""

from functools import partial

import awkward_models as zoo
import naive
import pytest
import torch
from awkward_models import TARGETS, WIDTH, in_fp64
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pcngd

pytestmark = pytest.mark.filterwarnings("ignore:the gradients of")
cross_entropy = partial(F.cross_entropy, reduction="none")


def error_of(model, inputs, loss=cross_entropy):
    """Against a fresh forward pass for each class."""
    losses = [loss(model(inputs), TARGETS)[number == TARGETS].sum() for number in TARGETS.unique()]
    expected = naive.normalised_sum(naive.gradient(value, model) for value in losses)
    pcngd.backward(model, inputs, TARGETS, loss)
    return naive.relative_error(naive.flat_grad(model), expected)


NORMS = {
    "a group for each channel": lambda: nn.GroupNorm(4, 4),
    "two groups": lambda: nn.GroupNorm(2, 4),
    "one group": lambda: nn.GroupNorm(1, 4),
    "layer": lambda: nn.LayerNorm(5),
    "root mean square": lambda: nn.RMSNorm(5),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "batch": lambda: nn.BatchNorm1d(4),
    "batch, in evaluation": lambda: nn.BatchNorm1d(4).eval(),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_gradient_penalty_through_a_norm_layer(name):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3), NORMS[name](), nn.GELU(), nn.Flatten(), nn.Linear(20, zoo.CLASSES)
    ).double()
    inputs = torch.randn(len(TARGETS), 3, 7, dtype=torch.float64)
    seen = []

    def differentiable(module, arguments):
        seen.append(arguments[0].clone().requires_grad_())
        return seen[-1]

    def loss(logits, targets):
        losses = cross_entropy(logits, targets)
        (slopes,) = torch.autograd.grad(losses.sum(), seen[-1], create_graph=True)
        return losses + slopes.square().sum((1, 2))

    model.register_forward_pre_hook(differentiable)
    assert error_of(model, inputs, loss) < 1e-10


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h.add_(h.flip(0)),
        lambda h: h.mul_(h.roll(1, 0).tanh()),
        lambda h: h.sub_(h.mean(0)).add_(h.flip(0), alpha=0.5),
        lambda h: h.add_(h[torch.tensor([1, 0, *range(2, len(h))])]),
        lambda h: h.add_(zoo.Reversed.apply(h)),
        lambda h: (h[:, 0].add_(h.flip(0)[:, 1]), h)[1],
    ],
)
def test_a_view_that_is_changed_in_place_by_its_own_values(change):
    def run(model, x):
        view = model.first(x)
        change(view)
        return view.tanh().mean(1)

    assert error_of(*in_fp64(zoo.Custom(run), zoo.sequences(len(TARGETS)))) < 1e-10


def tanh_whose_backward(formula):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result, ctx.scratch = x.tanh(), torch.empty_like(x)
            return ctx.result.clone()

        backward = staticmethod(formula)

    return Tanh.apply


PLACES = {
    "between layers": lambda tanh: lambda m, x: m.second(tanh(m.first(x))),
    "behind mixing": lambda tanh: lambda m, x: m.second(tanh(m.first(x)).cumsum(0)),
    "before mixing": lambda tanh: lambda m, x: tanh(m.first(x).cumsum(0)),
    "on a weight": lambda tanh: lambda m, x: F.linear(x, tanh(m.first.weight)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_backward_that_uses_up_its_tensors_is_refused(place):
    tanh = tanh_whose_backward(lambda ctx, grad: ctx.result.square_().neg_().add_(1).mul_(grad))
    model, inputs = in_fp64(zoo.Custom(PLACES[place](tanh)), zoo.vectors(len(TARGETS)))
    with pytest.raises(ValueError, match=r"TanhBackward gives another gradient.*out of place"):
        pcngd.backward(model, inputs, TARGETS)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("place", PLACES)
def test_a_backward_that_only_writes_to_scratch_space_is_exact(place):
    tanh = tanh_whose_backward(lambda ctx, grad: torch.mul(grad, 1 - ctx.result.square(), out=ctx.scratch))
    assert error_of(*in_fp64(zoo.Custom(PLACES[place](tanh)), zoo.vectors(len(TARGETS)))) < 1e-10


def test_a_backward_that_draws_at_random_is_not_refused():
    tanh = tanh_whose_backward(lambda ctx, grad: F.dropout(grad))
    model = zoo.Custom(PLACES["between layers"](tanh))
    pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS)
    assert model.first.weight.grad.any()


@pytest.mark.parametrize("mixes", [False, True])
def test_selective_checkpointing_is_refused_with_its_fix(mixes):
    context = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def run(model, x):
        hidden = checkpoint(
            lambda h: model.second(h.tanh()).tanh(), model.first(x), use_reentrant=False, context_fn=context
        )
        return hidden.cumsum(0) if mixes else hidden

    with pytest.raises(ValueError, match="without context_fn"):
        pcngd.backward(zoo.Custom(run), torch.randn(len(TARGETS), WIDTH), TARGETS)
