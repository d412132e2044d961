"""The natural wrong ways to call `pcngd.backward` work, or say what is wrong. The advice is then followed."""

import subprocess
import sys

import naive
import pytest
import runs
import torch
from torch import nn
from torch.nn import functional as F

import pcngd

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the gradients of")

TARGETS = torch.tensor([2, 0, 0, 2, 1, 0, 0, 1])
SOME_IGNORED = torch.tensor([2, -100, 1, 2, 1, -100, 1, -100])


def perceptron(outputs=3, middle=None):
    model = nn.Sequential(nn.Linear(4, 5), middle or nn.Tanh(), nn.Linear(5, outputs))
    return model.double(), torch.randn(len(TARGETS), 4).double()


def advised_loss(message):
    return eval(str(message).partition("loss=")[2].partition(". If")[0], {"F": F})


def assert_steps_along(model, losses, groups):
    expected = naive.normalised_sum(
        naive.gradient(losses[groups == number].sum(), model) for number in groups.unique() if number >= 0
    )
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-6


@pytest.mark.parametrize("flat", [False, True])
def test_one_logit_is_refused_and_the_advised_loss_trains_it(flat):
    (model, inputs), targets = perceptron(outputs=1), TARGETS % 2
    model.append(nn.Flatten(0) if flat else nn.Identity())
    with pytest.raises(ValueError, match="one logit") as refusal:
        pcngd.backward(model, inputs, targets[:, None].double(), groups=targets)
    pcngd.backward(model, inputs, targets, advised_loss(refusal.value))
    assert_steps_along(model, F.softplus(model(inputs).flatten() * (1 - 2 * targets)), targets)


def test_multi_hot_targets_get_a_message_and_the_advised_loss_trains_them():
    (model, inputs), targets = perceptron(), F.one_hot(TARGETS) | torch.tensor([1, 0, 0])
    with pytest.raises(ValueError, match="multi-hot") as refusal:
        pcngd.backward(model, inputs, targets, groups=TARGETS)
    with pytest.warns(UserWarning, match="multi-hot") as warned:
        pcngd.backward(model, inputs, targets.double(), groups=TARGETS)
    for message in (refusal.value, warned[0].message):
        model.zero_grad()
        pcngd.backward(model, inputs, targets, advised_loss(message), groups=TARGETS)
        assert_steps_along(model, F.softplus(model(inputs) * (1 - 2 * targets)).sum(1), TARGETS)


def test_probabilities_are_targets_like_any_other():
    (model, inputs), targets = perceptron(), torch.randn(8, 3).double().softmax(1)
    pcngd.backward(model, inputs, targets, groups=TARGETS)
    assert_steps_along(model, -(targets * model(inputs).log_softmax(1)).sum(1), TARGETS)


def test_accumulating_gets_a_warning_at_the_users_line():
    model, inputs = perceptron()
    pcngd.backward(model, inputs[:4], TARGETS[:4])
    with pytest.warns(UserWarning, match="chunk_size=") as warned:
        pcngd.backward(model, inputs[4:], TARGETS[4:])
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    "clear",
    [
        lambda model: model.zero_grad(),
        lambda model: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
        lambda model: [parameter.grad.data.zero_() for parameter in model.parameters()],
    ],
)
def test_no_way_of_clearing_the_gradient_counts_as_accumulating(clear):
    model, inputs = perceptron()
    for _ in range(2):
        pcngd.backward(model, inputs, TARGETS)
        assert_steps_along(model, F.cross_entropy(model(inputs), TARGETS, reduction="none"), TARGETS)
        clear(model)


def test_a_penalty_that_is_already_in_grad_does_not_count_as_accumulating():
    model, inputs = perceptron()
    sum(parameter.sum() for parameter in model.parameters()).backward()
    pcngd.backward(model, inputs, TARGETS)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, TARGETS).values())
    assert naive.relative_error(naive.flat_grad(model), 1 + expected) < 1e-12


@pytest.mark.parametrize("options", [{}, {"chunk_size": 3}, {"num_groups": 3}, {"groups": SOME_IGNORED.abs() % 3}])
def test_ignored_targets_are_left_out_as_torch_leaves_them(options):
    (model, inputs), kept = perceptron(), SOME_IGNORED >= 0
    result = pcngd.backward(model, inputs, SOME_IGNORED, **options)
    gradients = naive.group_gradients(model, inputs[kept], SOME_IGNORED[kept])
    assert naive.relative_error(naive.flat_grad(model), naive.normalised_sum(gradients.values())) < 1e-12
    torch.testing.assert_close(result.loss, F.cross_entropy(model(inputs), SOME_IGNORED))
    torch.testing.assert_close(result.logits, model(inputs))
    assert result.norms.tolist() == pytest.approx([0, float(gradients[1].norm()) / 3, float(gradients[2].norm()) / 2])


def test_an_ignored_example_adds_no_loss_of_the_users_own_but_still_counts_in_batch_norm():
    (model, inputs), sizes = perceptron(middle=nn.BatchNorm1d(5)), []
    weights = lambda groups: (sizes.append(groups.sizes.tolist()), 1 / groups.norms)[1]  # noqa: E731
    pcngd.backward(model, inputs, None, lambda logits, _: logits.square().sum(1), SOME_IGNORED, weights=weights)
    assert_steps_along(model, model(inputs).square().sum(1), SOME_IGNORED)
    assert sizes == [[3, 2]]


def test_a_batch_of_ignored_targets_gives_a_zero_step():
    model, inputs = perceptron()
    result = pcngd.backward(model, inputs, torch.full_like(TARGETS, -100))
    assert result.loss == 0 and not naive.flat_grad(model).any()


def test_targets_that_stay_on_their_device_are_left_out_too():
    """The CPU has values, and plays the device whose groups the host never sees."""
    model, inputs = perceptron()

    class OnDevice(torch.Tensor):
        is_cpu, numpy = False, None

    result = pcngd.backward(model, inputs, SOME_IGNORED.as_subclass(OnDevice), num_groups=3)
    assert_steps_along(model, F.cross_entropy(model(inputs), SOME_IGNORED, reduction="none"), SOME_IGNORED)
    assert float(result.loss) == pytest.approx(F.cross_entropy(model(inputs), SOME_IGNORED).item())
    assert result.norms[0] == 0


def test_no_check_reads_a_value_back_when_the_number_of_groups_is_given():
    model, inputs = (part.to("meta") for part in perceptron())
    groups, probabilities = TARGETS.to("meta"), torch.empty(8, 3, device="meta")
    pcngd.backward(model, inputs, probabilities, groups=groups, num_groups=3)
    with pytest.warns(UserWarning, match="earlier call"):
        assert pcngd.backward(model, inputs, groups, num_groups=3).loss.is_meta


def test_a_dict_given_to_bert_gets_the_advice_to_unpack_it():
    from tiny_models import bert

    model, inputs = bert(), {"input_ids": torch.randint(20, (8, 5)), "attention_mask": torch.ones(8, 5)}
    with pytest.raises(ValueError, match="pass unpack=True"):
        pcngd.backward(model, inputs, TARGETS)
    pcngd.backward(model, inputs, TARGETS, unpack=True)
    assert_steps_along(model, F.cross_entropy(model(**inputs).logits, TARGETS, reduction="none"), TARGETS)


def test_a_model_that_takes_a_dict_keeps_its_own_error():
    class Keyed(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["features"])

    with pytest.raises(KeyError, match="features"):
        pcngd.backward(Keyed(4, 3), {"x": torch.randn(8, 4)}, TARGETS)


def test_a_model_under_opacus_is_refused_until_it_is_unwrapped():
    from opacus import GradSampleModule

    model, inputs = perceptron()
    wrapper = GradSampleModule(model)
    for given in (wrapper, model):
        with pytest.raises(ValueError, match=r"Opacus.*to_standard_module"):
            pcngd.backward(given, inputs, TARGETS)
    pcngd.backward(wrapper.to_standard_module(), inputs, TARGETS)
    assert_steps_along(model, F.cross_entropy(model(inputs), TARGETS, reduction="none"), TARGETS)


def test_the_library_loads_nothing_beyond_torch_and_numpy():
    script = (
        "import sys, numpy, torch; before = set(sys.modules); import pcngd; pcngd.backward, pcngd.ClassBatchSampler;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, capture_output=True, text=True, check=True)
    assert {name for name in done.stdout.split() if not name.startswith("_")} - {"torch", "numpy"} == {"pcngd"}
