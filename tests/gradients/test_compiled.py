"""`--compile`, traced but with no code generated, against plain autograd."""

from functools import partial

import awkward_models as zoo
import naive
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pcngd.gradients.batch import Batch, BatchGradients, Method
from pcngd.gradients.compiled import CannotCompile, Compiled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def _without_code_generation(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def error_of(compiled, inputs, sizes=(4, 2, 1)):
    model, targets = compiled.model, torch.repeat_interleave(torch.tensor(sizes))
    batch = Batch(lambda rows: (inputs[list(rows)], targets[list(rows)]), sizes, torch.arange(len(sizes)), zoo.CLASSES)
    found = BatchGradients(model, batch, Method(compiled.parameters, compiled=compiled)).normalised_sum()
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, targets).values())
    return naive.relative_error(found.flat(compiled.parameters), expected)


def padded_from_the_end():
    return zoo.Custom(lambda m, x: F.embedding(x, m.table, -1).sum(1), table=zoo.weight(zoo.TOKENS, zoo.WIDTH))


def broken_in_two():
    return zoo.Custom(lambda m, x: m.second(h if (h := m.first(x)).isfinite().all() else x))


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (padded_from_the_end, lambda n: zoo.tokens(n).clamp(min=zoo.TOKENS - 2)),
        (broken_in_two, zoo.vectors),
        zoo.FAST["full backward hook"],
        zoo.FAST["embedding tied to the output"],
        zoo.FAST["batch norm in evaluation"],
    ],
)
def test_compiled_passes_give_autograds_direction(build, draw):
    model, inputs = zoo.in_fp64(build(), draw(7))
    compiled = Compiled(model, shapes_vary=False)
    assert error_of(compiled, inputs) < 1e-11 and error_of(compiled, inputs.flip(0)) < 1e-11


def test_a_batch_of_one_example_is_no_reason_to_refuse():
    compiled = Compiled(zoo.around(nn.LayerNorm(zoo.WIDTH)).double(), shapes_vary=False)
    assert error_of(compiled, zoo.vectors(1).double(), (1,)) < 1e-11


def test_a_first_batch_that_was_in_order_vouches_for_no_other():
    compiled, inputs = Compiled(zoo.Custom(zoo.reordered).double(), shapes_vary=False), zoo.vectors(7).double()
    assert error_of(compiled, inputs[inputs[:, 0].argsort()]) < 1e-11
    with pytest.raises(CannotCompile, match="mixes examples"):
        error_of(compiled, inputs)


def test_batch_norm_in_training_is_refused_even_on_the_inputs():
    model = nn.Sequential(nn.BatchNorm1d(zoo.WIDTH), nn.Linear(zoo.WIDTH, zoo.CLASSES))
    with pytest.raises(CannotCompile, match="mixes examples"):
        error_of(Compiled(model, shapes_vary=False), zoo.vectors(7))
