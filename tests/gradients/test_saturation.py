"""Well-fitted classes keep their direction in fp32 and bf16. The oracle is the formula, with no subtraction."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pcngd
from pcngd.gradients import engine, perceptron
from pcngd.gradients.gradient import cross_entropy, gradient_of
from pcngd.gradients.groups import consecutive_groups

LABELS = torch.tensor([0, 0, 1, 1, 2, 2])
ROUTES = ("one pass", "perceptron", "loop", "plain")
GROUPS = consecutive_groups((2, 2, 2), torch.device("cpu"))


def picked(values, labels):
    return values.gather(1, labels[:, None])[:, 0]


SOFTMAX_LOSSES = {
    "ours": cross_entropy,
    "functional": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "module": nn.CrossEntropyLoss(reduction="none"),
    "probabilities": lambda z, y: F.cross_entropy(z, F.one_hot(y, 4).to(z.dtype), reduction="none"),
    "log_softmax": lambda z, y: F.nll_loss(z.log_softmax(-1), y, reduction="none"),
    "softmax": lambda z, y: -picked(z.softmax(1), y).log(),
    "logsumexp": lambda z, y: z.logsumexp(1) - picked(z, y),
    "by hand": lambda z, y: -picked(z - z.logsumexp(-1, keepdim=True), y),
    "checkpointed": lambda z, y: checkpoint(F.cross_entropy, z, y, reduction="none", use_reentrant=False),
}


def fitted(margin, dtype, outputs=4):
    torch.manual_seed(0)
    model = nn.Linear(4, outputs)
    model.weight.data = margin * torch.eye(4)[:outputs]
    inputs = F.one_hot(LABELS, 4) + 0.02 * torch.randn(6, 4)
    return model.to(dtype), inputs.to(dtype)


def by_formula(grad_logits, inputs):
    rows = torch.cat([(grad_logits[:, :, None] * inputs.double()[:, None]).flatten(1), grad_logits], 1)
    return rows.view(3, 2, -1).sum(1)


def by_route(route, model, inputs, targets, loss):
    parameters = list(model.parameters())
    if route == "plain":
        gradients = [gradient_of(loss(model(inputs), targets), parameters, group == LABELS) for group in range(3)]
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(perceptron, "TRACING_COST", 1e9 if route == "perceptron" else 0)
            done = engine.forward(model, inputs, targets, loss, GROUPS, parameters, one_pass=route != "loop")
        assert done.slowdown is None
        gradients = [done.gradient(group) for group in range(3)]
    return torch.stack([gradient.flat(parameters) for gradient in gradients]).double()


def assert_close_rows(found, expected, dtype):
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < {torch.float32: 1e-5, torch.bfloat16: 0.1}[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOFTMAX_LOSSES)
def test_softmax_losses_at_any_margin(name, dtype):
    for margin in (-3, 0.5, 8, 18, 27, 45):
        model, inputs = fitted(margin, dtype)
        is_true = F.one_hot(LABELS, 4).bool()
        wrong = model(inputs).detach().double().softmax(1).masked_fill(is_true, 0)
        expected = by_formula(wrong - is_true * wrong.sum(1, keepdim=True), inputs)
        for route in ROUTES:
            assert_close_rows(by_route(route, model, inputs, LABELS, SOFTMAX_LOSSES[name]), expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("margin", [0.5, 18, 27])
def test_binary_cross_entropy_at_any_margin(margin, dtype):
    model, inputs = fitted(2 * margin, dtype, outputs=1)
    model.bias.data -= margin
    targets = (LABELS == 0).to(dtype)[:, None]
    signs = 2 * targets.double() - 1
    grad_logits = -signs * (-signs * model(inputs).detach().double()).sigmoid() * 2 * (1 + 2 * targets)
    weighted = nn.BCEWithLogitsLoss(torch.tensor([2.0]), reduction="none", pos_weight=torch.tensor([3.0]))
    for route in ROUTES:
        found = by_route(route, model, inputs, targets, lambda z, t: weighted(z, t)[:, 0])
        assert_close_rows(found, by_formula(grad_logits, inputs), dtype)


@pytest.mark.parametrize("margin", [-30, 0.5, 18, 27])
@pytest.mark.parametrize(
    "loss",
    [
        nn.BCELoss(reduction="none"),
        lambda p, t: F.binary_cross_entropy(p[:, None], t[:, None], reduction="none")[:, 0],
        lambda p, t: -t * p.log() - (1 - t) * torch.log1p(-p * (1 - t) * (p < 1)),
    ],
)
def test_a_sigmoid_as_the_last_layer_at_any_margin(loss, margin):
    linear, inputs = fitted(2 * abs(margin), torch.float32, outputs=1)
    linear.bias.data -= abs(margin)
    targets = (LABELS == 0).float() if margin > 0 else torch.ones(6)
    signs = 2 * targets.double()[:, None] - 1
    grad_logits = -signs * (-signs * linear(inputs).detach().double()).sigmoid()
    found = by_route("one pass", nn.Sequential(linear, nn.Sigmoid(), nn.Flatten(0)), inputs, targets, loss)
    assert_close_rows(found, by_formula(grad_logits, inputs), torch.float32)


def test_a_sigmoid_keeps_its_gradient_where_a_class_takes_several_chunks():
    linear = nn.Linear(2, 1, bias=False)
    linear.weight.data = torch.tensor([[20.0, -22.0]])
    inputs, targets = torch.eye(2).repeat_interleave(5, 0), torch.tensor([1.0, 0.0]).repeat_interleave(5)
    model = nn.Sequential(linear, nn.Sigmoid(), nn.Flatten(0))
    pcngd.backward(model, inputs, targets, nn.BCELoss(reduction="none"), groups=targets.long(), chunk_size=2)
    assert linear.weight.grad.flatten().tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.cross_entropy(z, y, reduction="none", label_smoothing=0.1),
        lambda z, y: F.cross_entropy(z, F.one_hot(y, 4) * 0.7 + F.one_hot(y + 1, 4) * 0.3, reduction="none"),
        lambda z, y: z.logsumexp(1).square() + z.logsumexp(1) - picked(z, y) + z.softmax(0)[:, 0],
        lambda z, y: F.binary_cross_entropy_with_logits(z, z.detach().cos().square()).expand(6),
    ],
)
def test_other_gradients_stay_those_of_autograd(loss):
    model, inputs = fitted(2, torch.float64)
    weights = torch.arange(6.0)
    (expected,) = torch.autograd.grad(loss(model(inputs), LABELS), model.weight, weights.double())
    found = gradient_of(loss(model(inputs), LABELS), [model.weight], weights)[model.weight]
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-14)


def test_our_cross_entropy_is_right_outside_the_engine():
    logits = torch.tensor([[[25.0, 0.0]], [[0.0, 18.0]]])
    small = torch.tensor([-25.0, -18.0]).exp()
    with_value = torch.func.grad_and_value(lambda z, y: cross_entropy(z, y).sum())
    gradients, values = torch.vmap(with_value)(logits, torch.tensor([[0], [1]]))
    torch.testing.assert_close(values, small, rtol=1e-4, atol=0)
    torch.testing.assert_close(gradients[:, 0], small[:, None] * (1 - 2 * torch.eye(2)), rtol=1e-4, atol=0)
