"""`pcngd.backward`, as a user's loop meets it."""

import gc
import pickle
import weakref
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace

import awkward_models as zoo
import naive
import pytest
import torch
from awkward_models import TARGETS, in_fp64
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pcngd


def small():
    model = nn.Sequential(nn.Linear(zoo.WIDTH, 8), nn.Tanh(), nn.Linear(8, zoo.CLASSES))
    return in_fp64(model, zoo.vectors(len(TARGETS)))


def expected_direction(model, inputs, targets=TARGETS, **options):
    return naive.normalised_sum(naive.group_gradients(model, inputs, targets, **options).values())


@pytest.mark.parametrize("chunk_size", [None, 1, 5, 7])
def test_backward_adds_to_grad_and_reports_loss_logits_and_norms(chunk_size):
    model, inputs = small()
    for _ in range(2):
        result = pcngd.backward(model, inputs, TARGETS, num_groups=6, chunk_size=chunk_size, accumulate=True)
    gradients = naive.group_gradients(model, inputs, TARGETS)
    assert naive.relative_error(naive.flat_grad(model), 2 * expected_direction(model, inputs)) < 1e-12
    torch.testing.assert_close(result.logits, model(inputs))
    torch.testing.assert_close(result.loss, F.cross_entropy(model(inputs), TARGETS))
    means = [float(gradients[k].norm() / (k == TARGETS).sum()) if k in gradients else 0 for k in range(6)]
    assert result.norms.tolist() == pytest.approx(means, rel=1e-12)
    assert not (result.loss.requires_grad or result.logits.requires_grad)


def test_the_step_is_unchanged_when_a_class_is_duplicated():
    model, inputs = small()
    again = TARGETS == 3
    pcngd.backward(model, torch.cat([inputs, inputs[again]]), torch.cat([TARGETS, TARGETS[again]]))
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs)) < 1e-12


class Keyed(nn.Linear):
    def forward(self, batch):
        return {"mean": super().forward(batch["x"] * batch["mask"])}


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_loss_and_groups_of_the_users_own_work_on_nested_inputs(chunk_size):
    model, inputs = Keyed(3, 1), {"x": torch.randn(12, 3), "mask": torch.rand(12, 1)}
    targets, options = torch.randn(12), {"groups": 7 * TARGETS, "loss": lambda out, y: (out["mean"][:, 0] - y) ** 2}
    result = pcngd.backward(model, inputs, targets, chunk_size=chunk_size, **options)
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs, targets, **options)) < 1e-5
    assert result.norms.nonzero().flatten().tolist() == [0, 7, 21]


def test_a_penalty_on_the_weights_inside_the_loss_is_part_of_each_gradient():
    model, inputs = small()
    loss = lambda logits, y: F.cross_entropy(logits, y, reduction="none") + model[0].weight.square().sum()  # noqa: E731
    pcngd.backward(model, inputs, TARGETS, loss)
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs, loss=loss)) < 1e-12


@pytest.mark.parametrize("name", ["tied weights", "embedding tied to the output", "LSTM", "transformer", "group norm"])
def test_chunks_give_the_whole_batchs_step_and_are_never_larger_than_asked(name):
    build, draw = (zoo.FAST | zoo.SLOW)[name]
    model, inputs = in_fp64(build().eval(), draw(len(TARGETS)))
    expected, seen = expected_direction(model, inputs), []
    model.register_forward_pre_hook(lambda module, arguments: seen.append(len(arguments[0])))
    pcngd.backward(model, inputs, TARGETS, chunk_size=5)
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11 and max(seen) <= 5


@pytest.mark.parametrize("name", ["batch norm in training", "batch mean in a forward"])
def test_chunks_are_refused_where_they_would_change_the_gradients(name):
    build, draw = zoo.SLOW[name]
    with pytest.raises(ValueError, match="mixes the examples"):
        pcngd.backward(build(), draw(len(TARGETS)), TARGETS, chunk_size=5)


def zero_head(model):
    nn.init.zeros_(model.head.weight)
    return model


@pytest.mark.parametrize(
    "model",
    [
        zoo.Custom(lambda m, x: m.first(x - x.mean(0))),
        zoo.Custom(lambda m, x: m.first(x).cumsum(0)),
        zoo.Custom(lambda m, x: m.first(x + torch.arange(len(x))[:, None])),
        zoo.Custom(lambda m, x: F.dropout(m.first(x / x.abs().max()))),
        zoo.Custom(lambda m, x: (h := m.first(x)) + (h.mean(0) - h.mean(0).detach())),
        zoo.Custom(lambda m, x: zoo.with_hook(m.first(x), lambda g: g / g.norm())),
        zero_head(zoo.Custom(lambda m, x: m.first(x - x.mean(0)))),
    ],
    ids=["inputs", "earlier rows", "place", "under dropout", "backward only", "hook", "behind a head of zeros"],
)
@pytest.mark.parametrize("chunk_size", [1, 2, 5, 11])
def test_chunks_are_refused_however_the_examples_mix(model, chunk_size):
    with pytest.raises(ValueError, match="mixes the examples"):
        pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS, chunk_size=chunk_size)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["dropout", "transformer", "LSTM with projections", "activation checkpointing"])
def test_chunks_take_a_model_with_dropout(name):
    build, draw = zoo.FAST[name]
    model = build()
    pcngd.backward(model, draw(len(TARGETS)), TARGETS, groups=0 * TARGETS, chunk_size=5)
    assert float(naive.flat_grad(model).norm()) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("chunk_size", [None, 1, 5])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.table(x).tanh().sum(1),
        lambda m, x: (m.table(x) * m.table(torch.arange(5))).sum(1),
        lambda m, x: m.table(x.flip(0)).flip(0).sum(1),
    ],
    ids=["by example", "also shared", "the slow way"],
)
@pytest.mark.filterwarnings("ignore:the gradients of")
def test_a_sparse_embedding_keeps_a_sparse_grad(run, chunk_size):
    model, inputs = zoo.Custom(run, table=nn.Embedding(50, zoo.WIDTH, sparse=True)).double(), zoo.tokens(len(TARGETS))
    for _ in range(2):
        pcngd.backward(model, inputs, TARGETS, chunk_size=chunk_size, accumulate=True)
    assert model.table.weight.grad.is_sparse and model.table.weight.grad.coalesce().indices().max() < zoo.TOKENS
    assert naive.relative_error(naive.flat_grad(model), 2 * expected_direction(model, inputs)) < 1e-12
    torch.optim.SparseAdam([model.table.weight]).step()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("batch norm in training", ["0.weight, 0.bias", "BatchNorm", 'batch_norm="approximate"']),
        ("batch mean in a forward", ["first.weight", "Mean", "freeze"]),
        ("packed sequences", ["rnn.", "padded"]),
    ],
)
def test_a_pass_for_each_class_gets_one_warning_with_its_cause_and_the_way_out(name, words):
    build, draw = zoo.SLOW[name]
    with pytest.warns(UserWarning) as warned:
        pcngd.backward(build(), draw(len(TARGETS)), TARGETS)
    (warning,) = warned
    assert all(word in str(warning.message) for word in words) and warning.filename == __file__


def test_a_large_shared_computation_gets_the_warning_too():
    tower, prompts = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(30000, 4)
    model = zoo.Custom(lambda m, x: x + m.tower(prompts).mean(), tower=tower)
    with pytest.warns(UserWarning, match="tower.0.weight"):
        pcngd.backward(model, zoo.vectors(40), torch.zeros(40).long(), groups=torch.arange(40))


@pytest.mark.parametrize("chunk_size", [None, 5])
@pytest.mark.parametrize("fits", [True, False])
def test_weights_see_the_present_groups_in_rising_order(chunk_size, fits, monkeypatch):
    monkeypatch.setattr("pcngd.gradients.joint.MAX_NUMBERS", 2**28 * fits)
    (model, inputs), seen = small(), []
    rows = torch.stack(list(naive.group_gradients(model, inputs, TARGETS).values()))

    def weights(groups):
        seen.append((groups.numbers.tolist(), groups.sizes.tolist()))
        torch.testing.assert_close(groups.gram, rows @ rows.T)
        return groups.norms**-0.5

    result = pcngd.backward(model, inputs, TARGETS, num_groups=6, weights=weights, chunk_size=chunk_size)
    assert seen == [([0, 1, 3], [7, 2, 3])]
    assert naive.relative_error(naive.flat_grad(model), rows.norm(dim=1) ** -0.5 @ rows) < 1e-12
    torch.testing.assert_close(result.loss, F.cross_entropy(model(inputs), TARGETS))


def test_weights_see_true_norms_under_a_scaler_and_a_zero_gradient_adds_nothing():
    model, inputs = small()
    loss = lambda logits, y: F.cross_entropy(logits, y, reduction="none") * (y != 1)  # noqa: E731
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    pcngd.backward(model, inputs, TARGETS, loss, scaler=scaler, weights=lambda groups: groups.norms**-0.5)
    gradients = naive.group_gradients(model, inputs, TARGETS)
    expected = sum(gradients[number] / gradients[number].norm().sqrt() for number in (0, 3))
    assert naive.relative_error(naive.flat_grad(model), 64 * expected) < 1e-12


def test_one_of_torchjds_weightings_gives_torchjds_direction():
    from torchjd.aggregation import MGDA, MGDAWeighting

    model, inputs = small()
    pcngd.backward(model, inputs, TARGETS, weights=lambda groups: MGDAWeighting()(groups.gram))
    rows = torch.stack(list(naive.group_gradients(model, inputs, TARGETS).values()))
    assert naive.relative_error(naive.flat_grad(model), MGDA()(rows)) < 1e-9


class Pair(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask)


@pytest.mark.parametrize("chunk_size", [None, 5])
@pytest.mark.parametrize("pack", [tuple, lambda pair: dict(zip(["x", "mask"], pair, strict=True))])
def test_unpack_passes_several_inputs(pack, chunk_size):
    model, pair = Pair(3, 4), [torch.randn(12, 3), torch.rand(12, 1)]
    pcngd.backward(model, pack(pair), TARGETS, unpack=True, chunk_size=chunk_size)
    losses = F.cross_entropy(model(*pair), TARGETS, reduction="none")
    expected = naive.normalised_sum(naive.gradient(losses[number == TARGETS].sum(), model) for number in (0, 1, 3))
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-5


class HeldStatistics(nn.BatchNorm2d):
    def forward(self, x):
        variance, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0)
        return F.batch_norm(x, mean, variance, self.weight, self.bias)


@pytest.mark.filterwarnings("error:the gradients of")
def test_the_approximation_weighs_true_gradients_by_the_norms_under_held_statistics():
    model, held = (
        zoo.convolutional(norm(4), nn.Tanh(), nn.Conv2d(4, 4, 3), norm(4), nn.ReLU()).double()
        for norm in (nn.BatchNorm2d, HeldStatistics)
    )
    nn.init.normal_(model[1].weight), held.load_state_dict(model.state_dict())
    inputs = zoo.images(len(TARGETS)).double()
    pcngd.backward(model, inputs, TARGETS, batch_norm="approximate")
    assert model[1].num_batches_tracked == 1
    true, estimated = (naive.group_gradients(one, inputs, TARGETS) for one in (model, held))
    expected = sum(true[number] / estimated[number].norm() for number in true)
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-11


def test_without_batch_norm_in_training_the_approximation_is_exact():
    model, inputs = in_fp64(zoo.fixed_batch_norm(), zoo.images(len(TARGETS)))
    pcngd.backward(model, inputs, TARGETS, batch_norm="approximate")
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs)) < 1e-12


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, y: F.cross_entropy(logits + (y.bincount(minlength=4) + 1).log(), y, reduction="none"),
        lambda logits, y: F.cross_entropy(logits, y, reduction="none") / len(y),
        lambda logits, y: (torch.cdist(logits, logits) * (y[:, None] != y)).sum(1),
    ],
    ids=["the batch's own prior", "the batch's size", "other classes' examples"],
)
def test_chunks_are_refused_for_a_loss_that_looks_at_the_batch(loss):
    with pytest.raises(ValueError, match="mixes the examples"):
        pcngd.backward(*small(), TARGETS, loss, chunk_size=5)


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor


class Listed(nn.Linear):
    def forward(self, batch):
        return Output(super().forward(batch["x"] * torch.tensor(batch["scale"])[:, None]))


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_lists_arrays_and_dataclasses_keep_their_rows(chunk_size):
    model, inputs = Listed(3, 4), {"x": torch.randn(12, 3), "scale": list(range(12))}
    result = pcngd.backward(model, inputs, TARGETS.int().numpy(), chunk_size=chunk_size)
    expected = expected_direction(model, inputs, loss=lambda out, y: F.cross_entropy(out.logits, y, reduction="none"))
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-5
    torch.testing.assert_close(result.logits.logits, model(inputs).logits)
    assert not result.logits.logits.requires_grad


@pytest.mark.parametrize("chunk_size", [None, 1, 5])
def test_a_hook_on_a_parameter_acts_on_each_groups_gradient(chunk_size):
    model, inputs = small()
    model[0].weight.register_hook(torch.triu)
    pcngd.backward(model, inputs, TARGETS, chunk_size=chunk_size)
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs)) < 1e-12


@pytest.mark.parametrize("chunk_size", [None, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("name", ["group norm", "weight also used outside its layer", "layer called twice"])
def test_under_autocast_a_scaler_takes_the_normalised_step(name, dtype, tolerance, chunk_size):
    build, draw = (zoo.FAST | zoo.SLOW)[name]
    model, inputs, scaler = build(), draw(len(TARGETS)), torch.amp.GradScaler("cpu", init_scale=512.0)
    before, expected = naive.flat(model.parameters()), expected_direction(model, inputs)
    plain = pcngd.backward(deepcopy(model), inputs, TARGETS)
    with torch.autocast("cpu", dtype):
        result = pcngd.backward(model, inputs, TARGETS, scaler=scaler, chunk_size=chunk_size)
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    assert naive.relative_error(before - naive.flat(model.parameters()), expected) < tolerance * 3
    assert naive.relative_error(result.norms, plain.norms) < tolerance
    assert float(result.loss) == pytest.approx(float(plain.loss), rel=tolerance)


def test_an_overflow_makes_the_scaler_skip_the_step_and_back_off():
    model, scaler = zoo.around(nn.Tanh()), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    before = naive.flat(model.parameters())
    with torch.autocast("cpu", torch.float16):
        pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS, scaler=scaler)
    scaler.step(torch.optim.SGD(model.parameters(), lr=1)), scaler.update()
    assert torch.equal(before, naive.flat(model.parameters())) and scaler.get_scale() == 2.0**29


def test_nothing_is_left_on_the_model_or_keeps_it_alive_even_after_an_error():
    model, inputs = small()
    before = pickle.dumps([sorted(vars(module)) for module in model.modules()]), pickle.dumps(deepcopy(model[1]))
    pcngd.backward(model, inputs, TARGETS)
    with pytest.raises(RuntimeError):
        pcngd.backward(model, inputs[:, :2], TARGETS, accumulate=True)
    assert (
        pickle.dumps([sorted(vars(module)) for module in model.modules()]),
        pickle.dumps(deepcopy(model[1])),
    ) == before
    assert not any(module._forward_hooks or module._backward_hooks for module in model.modules())
    assert not any(vars(parameter) or parameter._backward_hooks for parameter in model.parameters())
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:the gradients of")
def test_batch_norm_statistics_move_once_and_unused_parameters_get_no_grad():
    model = zoo.around(nn.BatchNorm1d(zoo.WIDTH))
    model.spare = nn.Linear(2, 2)
    pcngd.backward(model, zoo.vectors(len(TARGETS)), TARGETS)
    assert model.middle.num_batches_tracked == 1 and model.spare.weight.grad is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", ["model", "caller"])
def test_torch_compile_leaves_the_step_as_it_is(compiled):
    model, inputs = small()
    if compiled == "model":
        pcngd.backward(torch.compile(model, backend="eager"), inputs, TARGETS)
    else:
        torch.compile(lambda: pcngd.backward(model, inputs, TARGETS).loss, backend="eager")()
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs)) < 1e-12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": F.cross_entropy}, "reduction='none'"),
        ({"groups": TARGETS.float()}, "one integer for each example"),
        ({"groups": TARGETS[:5]}, "each of the 5 examples"),
        ({"groups": TARGETS - 1}, "negative"),
        ({"num_groups": 3}, "raise it to 4"),
        ({"groups": TARGETS * 10**12}, "renumber"),
        ({"inputs": zoo.dense()(zoo.vectors(len(TARGETS)))}, "outside the model"),
        ({"loss": lambda logits, y: nn.Linear(4, 1)(logits)[:, 0], "chunk_size": 1}, "outside the model"),
        ({"targets": torch.rand(len(TARGETS)), "groups": TARGETS}, "one integer class for each example"),
        ({"batch_norm": "fast"}, "'exact' or 'approximate'"),
        ({"weights": torch.ones(3)}, "a function of the groups"),
        ({"weights": lambda groups: torch.ones(4)}, "each of the 3 groups"),
        ({"unpack": True}, "a dict or a tuple"),
        ({"chunk_size": 0}, "at least 1"),
        ({"targets": TARGETS[:0]}, "empty"),
        ({"model": nn.Linear(zoo.WIDTH, 4).requires_grad_(False)}, "no trainable parameter"),
        (
            {"model": zoo.Custom(lambda m, x: checkpoint(m.second, m.first(x), use_reentrant=True))},
            "use_reentrant=False",
        ),
    ],
)
def test_what_backward_cannot_do_is_refused_with_the_fix(change, message):
    call = {"model": zoo.around(nn.Tanh()), "inputs": zoo.vectors(len(TARGETS)), "targets": TARGETS, **change}
    with pytest.raises(ValueError, match=message):
        pcngd.backward(**call)
    assert all(parameter.grad is None for parameter in call["model"].parameters())


def test_chunks_are_freed_without_the_garbage_collector():
    model, inputs = torch.nn.Linear(3, 2), torch.randn(8, 3)
    seen = weakref.ref(inputs)
    gc.disable()
    try:
        pcngd.backward(model, inputs, torch.arange(8) % 2, chunk_size=3)
        del inputs
        assert seen() is None
    finally:
        gc.enable()


class ManyOutputs(nn.Module):
    """In chunks of two, the recurrent state has the shape (2, 2, 2). Only other sizes show where the examples lie."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 2, num_layers=2, batch_first=True)
        self.head = nn.Linear(2, zoo.CLASSES)

    def forward(self, sequences):
        features, state = self.rnn(sequences)
        logits = self.head(features[:, -1])
        return {
            "logits": logits,
            "state": state,
            "norm": self.head.weight.norm(),
            "rows": list(logits),
            "sum": logits.sum(),
            "cache": SimpleNamespace(features=features),
        }


@pytest.mark.parametrize("targets", [TARGETS, torch.arange(4) % 2])
def test_chunks_join_each_output_along_the_examples(targets):
    model, inputs = in_fp64(ManyOutputs(), torch.randn(len(targets), 4, 3))
    loss = lambda output, y: F.cross_entropy(output["logits"], y, reduction="none")  # noqa: E731
    result = pcngd.backward(model, inputs, targets, loss, chunk_size=2)
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs, targets, loss=loss)) < 1e-12
    torch.testing.assert_close(result.logits, model(inputs) | {"sum": None, "cache": None})


@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.parametrize(
    "join", [lambda x: x[0] * x[1] + x[2], lambda x: torch.stack(x).mean(1)], ids=["three inputs", "three examples"]
)
def test_chunks_cut_a_square_list_as_the_model_reads_it(join, chunk_size):
    class Joining(nn.Linear):
        def forward(self, parts):
            return super().forward(join(parts))

    model, inputs, targets = Joining(3, 2), list(torch.randn(3, 3, 3)), torch.tensor([1, 0, 1])
    pcngd.backward(model, inputs, targets, chunk_size=chunk_size)
    assert naive.relative_error(naive.flat_grad(model), expected_direction(model, inputs, targets)) < 1e-5


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_a_hugging_face_output_comes_back_whole_by_attribute_and_by_key(chunk_size):
    from tiny_models import bert

    model, inputs = (
        bert(num_labels=4),
        {"input_ids": torch.randint(20, (len(TARGETS), 5)), "output_hidden_states": True},
    )
    output = pcngd.backward(model, inputs, TARGETS, unpack=True, chunk_size=chunk_size).logits
    torch.testing.assert_close(dict(output), dict(model(**inputs)))
    assert output.logits is output["logits"] and not output.hidden_states[0].requires_grad
