"""The shortcut for small perceptrons is exact where it is taken, and is not taken on their look-alikes."""

import awkward_models as zoo
import naive
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pcngd.gradients import engine
from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.groups import groups_on_host
from pcngd.gradients.perceptron import Perceptron

SIDE = 6  # of the batch and of every layer, so that shapes tell nothing
TARGETS = torch.tensor([2, 0, 1, 1, 2, 1])


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.a, self.b, self.c = (
            run,
            nn.Linear(SIDE, SIDE),
            nn.Linear(SIDE, SIDE),
            nn.Linear(SIDE, SIDE, False),
        )

    def forward(self, x):
        return self.run(self, x)


def frozen(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


PERCEPTRONS = {
    "plain": lambda m, x: m.c(F.gelu(m.b(m.a(x).relu_()))),
    "dropout": lambda m, x: m.b(F.dropout(m.a(x).tanh(), 0.3)),
    "log-probabilities": lambda m, x: m.b(m.a(x).softmax(-1)).log_softmax(1),
    "shifted logits": lambda m, x: m.a(x) / 2 + torch.arange(SIDE),
    "inputs that need a gradient": lambda m, x: m.a(x.clone().requires_grad_()),
    "frozen parts": lambda m, x: frozen(m.b, "weight")(frozen(m.c, "weight")(frozen(m.a, "bias")(x))),
}
LOOK_ALIKES = {
    "softmax over the batch": lambda m, x: m.b(m.a(x).softmax(0)),
    "transposed": lambda m, x: m.b(m.a(x).t()),
    "weight on the left": lambda m, x: m.a.weight.mm(m.b(x).t()),
    "pairs": lambda m, x: (h := m.a(x)).mm(h.t()),
    "constant on the left": lambda m, x: x.mm(m.a(x)),
    "a layer used twice": lambda m, x: m.a(m.a(x).tanh()),
    "scaled": lambda m, x: torch.addmm(m.a.bias, x, m.a.weight.t(), alpha=2),
    "a bias for each example": lambda m, x: torch.addmm(m.c.weight, x, m.a.weight.t()),
    "a parameter as the input": lambda m, x: m.a(m.c.weight),
    "one row for all": lambda m, x: m.a(x[:1]) * x,
    "two rows for each": lambda m, x: m.a(x.repeat(2, 1)).view(SIDE, -1),
    "residual": lambda m, x: (h := m.a(x)) + m.b(h),
    "hooked": lambda m, x: m.b(zoo.with_hook(m.a(x), lambda grad: grad.flip(0))),
    "checkpointed": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
}


@pytest.mark.parametrize("name", [*PERCEPTRONS, *LOOK_ALIKES])
def test_norms_gram_matrix_and_direction_equal_autograds(name):
    model, inputs = zoo.in_fp64(Net((PERCEPTRONS | LOOK_ALIKES)[name]), torch.randn(SIDE, SIDE))
    torch.manual_seed(1)
    exact = torch.stack(list(naive.group_gradients(model, inputs, TARGETS).values()))
    torch.manual_seed(1)
    parameters = naive.trainable(model)
    done = engine.forward(
        model, inputs, TARGETS, cross_entropy, groups_on_host(TARGETS.numpy(), inputs.device), parameters
    )
    assert isinstance(done.parts[0], Perceptron) == (name in PERCEPTRONS)
    assert naive.relative_error(done.gram(), exact @ exact.T) < 1e-11
    assert naive.relative_error(done.gradient(2).flat(parameters), exact[2]) < 1e-11
    assert naive.relative_error(done.weighted_sum(1 / done.norms).flat(parameters), naive.normalised_sum(exact)) < 1e-11
