"""A GPU's branches, forced on the CPU: products read half precision, and no value may be looked at.

A CPU multiplies halves after casting them to fp32, which gives the numbers that tensor cores give.
"""

from copy import deepcopy
from dataclasses import replace

import naive
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import pcngd
from pcngd.gradients import costs, engine
from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.graph import Graph
from pcngd.gradients.groups import groups_on_host
from pcngd.gradients.trace import Trace
from pcngd.gradients.watch import Watch

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(costs, "CPU", replace(costs.TENSOR_CORES, call=0, overlap=0))


def engine_pass(model, inputs, targets, loss, ids):
    groups = replace(groups_on_host(ids.numpy(), inputs.device), can_branch=False)
    return engine.forward(model, inputs, targets, loss, groups, naive.trainable(model))


def step_of(group, model, *batch):
    done = engine_pass(model, *batch)
    weights = F.one_hot(torch.tensor(group), len(done.norms)) / done.norms.clamp(min=1e-12)
    return done.weighted_sum(weights).flat(naive.trainable(model))


def scaled_outputs(outputs, targets):
    return (outputs.float() * targets.float()).flatten(1).sum(1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("copies", [1, 16])
@pytest.mark.parametrize("remainder", [1, 1e-1, 1e-2, 1e-3, 0])
def test_a_class_never_steps_too_far_however_it_cancels(remainder, copies, dtype):
    """Copies of an example round alike, so their errors add up."""
    layer = nn.Linear(200, 300, bias=False).to(dtype)
    inputs, deltas = torch.randn(3, 1, 200), torch.randn(3, 1, 300)
    inputs[1], deltas[1] = 1.37 * (inputs[0] + remainder * inputs[1]), -deltas[0] / 1.37
    inputs, deltas = (values.to(dtype).repeat(1, copies, 1) for values in (inputs, deltas))
    step = step_of(0, layer, inputs, deltas, scaled_outputs, torch.tensor([0, 0, 1]))
    assert step.double().norm() <= 1
    if remainder == 1:
        exact = (deltas[:2].double().mT @ inputs[:2].double()).sum(0).flatten()
        assert naive.relative_error(step, exact / exact.norm()) < 1.5 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-12), (torch.float16, 1e-4), (torch.float16, 1e3)])
def test_classes_of_very_unlike_norms_keep_their_steps(dtype, size):
    layer = nn.Linear(200, 300, bias=False).to(dtype)
    inputs = (100 * torch.randn(2, 200)).to(dtype)
    deltas = (torch.randn(2, 300) * torch.tensor([[1], [size]])).to(dtype)
    done = engine_pass(layer, inputs, deltas, scaled_outputs, torch.arange(2))
    found = done.weighted_sum(1 / done.norms)[layer.weight]
    expected = F.normalize(deltas.double(), eps=0).T @ F.normalize(inputs.double())
    assert naive.relative_error(found, expected) < 1.5 * torch.finfo(dtype).eps


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 4)
        self.body = nn.TransformerEncoderLayer(64, 2, 128, 0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)).mean(1))


def convolutional():
    layers = [nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.GELU(), nn.Conv2d(16, 16, 3, 2, groups=16)]
    layers += [nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64).eval(), nn.GELU(), nn.Flatten(), nn.Linear(64 * 9, 4)]
    return nn.Sequential(*layers)


MODELS = {
    "text": (Text, lambda rows: torch.randint(50, (rows, 12))),
    "images": (convolutional, lambda rows: torch.randn(rows, 3, 13, 13).bfloat16()),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_bf16_each_step_is_as_near_its_formula_as_autograds(name):
    build, draw = MODELS[name]
    targets = torch.tensor([3, 0, 1, 0, 2, 1] + [0] * 24)
    model, inputs = build().bfloat16(), draw(len(targets))
    in_fp64 = inputs.double() if inputs.is_floating_point() else inputs
    exact = naive.group_gradients(deepcopy(model).double(), in_fp64, targets)
    by_autograd = naive.group_gradients(model, inputs, targets, loss=cross_entropy)
    for group, gradient in exact.items():
        step = step_of(group, model, inputs, targets, cross_entropy, targets)
        own_rounding = naive.relative_error(F.normalize(by_autograd[group].double(), dim=0), gradient / gradient.norm())
        assert 1 - torch.finfo(torch.bfloat16).eps < step.double().norm() <= 1 + 1e-4
        assert naive.relative_error(step, gradient / gradient.norm()) < own_rounding + 2**-8


class Products(TorchDispatchMode):
    """Notes each matrix product's first operand."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.operands.append(args[0])
        return func(*args, **(kwargs or {}))


def test_on_the_meta_device_large_products_stay_in_bf16():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.Flatten()).bfloat16()
        inputs, targets = torch.empty(40, 16, 2048, dtype=torch.bfloat16), torch.empty(40, dtype=torch.long)
    with Products() as products:
        pcngd.backward(model, inputs, targets, groups=torch.arange(40) % 20)
    assert {operand.dtype for operand in products.operands if operand.numel() > 10**4} == {torch.bfloat16}


def test_one_example_in_a_class_needs_no_product_of_inner_size_one():
    """On CUDA, torch builds a Triton kernel for that shape, which takes a C compiler."""
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(1, 20))
        inputs, targets = torch.empty(20, 8), torch.empty(20, dtype=torch.long)
    with Products() as products:
        pcngd.backward(model, inputs, targets, groups=torch.arange(20))
    assert products.operands and not any(operand.shape[2:] == (1,) for operand in products.operands)


def test_picking_each_examples_last_token_reads_no_index_back():
    class LastToken(nn.Linear):
        def forward(self, inputs):
            rows = torch.arange(len(inputs), device=inputs.device)
            return super().forward(inputs)[rows, inputs[:, :, 0].argmax(1)]

    model, inputs = LastToken(8, 4, device="meta"), torch.empty(6, 5, 8, device="meta")
    targets = torch.empty(6, dtype=torch.long, device="meta")
    with Watch() as watch:
        losses = cross_entropy(model(inputs), targets)
    groups = groups_on_host((torch.arange(6) % 3).numpy(), inputs.device)
    trace = Trace(Graph(losses, naive.trainable(model)), watch, groups, hold_statistics=False)
    assert not trace.unconfirmed and not trace.blocked  # the meta device has no index to read
