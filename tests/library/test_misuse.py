"""The natural wrong ways to call `pcngd.backward` work, or say what is wrong. The advice is then followed."""

import subprocess
import sys
from functools import partial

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


def test_multi_hot_targets_are_refused_and_the_advised_loss_trains_them():
    (model, inputs), targets = perceptron(), F.one_hot(TARGETS) | torch.tensor([1, 0, 0])
    with pytest.raises(ValueError, match="multi-hot") as refusal:
        pcngd.backward(model, inputs, targets, groups=TARGETS)
    with pytest.raises(ValueError, match="multi-hot") as float_refusal:
        pcngd.backward(model, inputs, targets.double(), groups=TARGETS)
    softmax_loss = eval(str(float_refusal.value).rpartition("loss=")[2], {"torch": torch})
    pcngd.backward(model, inputs, targets.double(), softmax_loss, groups=TARGETS)
    assert_steps_along(model, -(targets * model(inputs).log_softmax(1)).sum(1), TARGETS)
    for message in (refusal.value, float_refusal.value):
        model.zero_grad()
        pcngd.backward(model, inputs, targets, advised_loss(message), groups=TARGETS)
        assert_steps_along(model, F.softplus(model(inputs) * (1 - 2 * targets)).sum(1), TARGETS)


def test_probabilities_are_targets_like_any_other():
    (model, inputs), targets = perceptron(), torch.randn(8, 3).double().softmax(1)
    pcngd.backward(model, inputs, targets, groups=TARGETS)
    assert_steps_along(model, -(targets * model(inputs).log_softmax(1)).sum(1), TARGETS)


def test_a_second_call_is_refused_and_leaves_the_first_ones_direction():
    model, inputs = perceptron()
    pcngd.backward(model, inputs[:4], TARGETS[:4])
    for given in (model, nn.Sequential(*model, nn.Linear(3, 3).double())):
        with pytest.raises(ValueError, match=r"chunk_size=.*accumulate=True"):
            pcngd.backward(given, inputs[4:], TARGETS[4:])
    assert_steps_along(model, F.cross_entropy(model(inputs[:4]), TARGETS[:4], reduction="none"), TARGETS[:4])


@pytest.mark.parametrize("layer", [0, 2])
def test_an_optimizer_that_clears_only_its_own_parameters_does_not_count_as_accumulating(layer):
    model, inputs = perceptron()
    pcngd.backward(model, inputs, TARGETS)
    first_grad = naive.flat_grad(model[layer])
    model[layer].zero_grad()
    pcngd.backward(model, inputs, TARGETS)
    assert torch.equal(naive.flat_grad(model[layer]), first_grad)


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


@pytest.mark.parametrize("options", [{}, {"groups": TARGETS}, {"groups": TARGETS[:, None]}, {"chunk_size": 3}])
def test_a_column_of_labels_is_taken_as_their_vector(options):
    model, inputs = perceptron()
    pcngd.backward(model, inputs, TARGETS[:, None], **options)
    assert_steps_along(model, F.cross_entropy(model(inputs), TARGETS, reduction="none"), TARGETS)


def test_classes_of_pixels_are_refused_and_the_advised_call_trains_them():
    model, images, masks = nn.Conv2d(2, 3, 1).double(), torch.randn(4, 2, 3, 3).double(), torch.randint(3, (4, 3, 3))
    with pytest.raises(ValueError, match=r"groups=targets\.flatten\(\).*exact.*pass for each class"):
        pcngd.backward(model, images, masks)
    loss = lambda logits, y: F.cross_entropy(logits, y, reduction="none").flatten()  # noqa: E731
    pcngd.backward(model, images, masks, loss, groups=masks.flatten())
    assert_steps_along(model, loss(model(images), masks), masks.flatten())


@pytest.mark.parametrize("options", [{}, {"groups": TARGETS}, {"chunk_size": 3}])
@pytest.mark.parametrize(
    ("mark", "loss"),
    [
        (255, nn.CrossEntropyLoss(ignore_index=255, reduction="none")),
        (-1, nn.CrossEntropyLoss(ignore_index=-1, reduction="none")),
        (255, partial(F.cross_entropy, ignore_index=255, reduction="none")),
        (1, lambda logits, y: F.nll_loss(logits.log_softmax(1), y, ignore_index=1, reduction="none")),
        (-100, lambda logits, y: F.cross_entropy(logits, y, reduction="none")),
    ],
)
def test_a_losss_own_ignore_index_leaves_examples_out_of_the_mean(mark, loss, options):
    (model, inputs), targets = perceptron(), TARGETS.masked_fill(TARGETS == 1, mark)
    result = pcngd.backward(model, inputs, targets, loss, **options)
    torch.testing.assert_close(result.loss, F.cross_entropy(model(inputs), targets, ignore_index=mark))
    assert_steps_along(model, loss(model(inputs), targets), targets)


CLASS_WEIGHTS = torch.tensor([1.0, 50.0, 3.0]).double()


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="none"),
        lambda logits, y: F.nll_loss(logits.log_softmax(1), y, CLASS_WEIGHTS, reduction="none"),
    ],
)
def test_class_weights_get_a_warning_that_they_cancel_and_the_advice_applies_them(loss):
    model, inputs = perceptron()
    with pytest.warns(UserWarning, match="cancels them") as warned:
        pcngd.backward(model, inputs, TARGETS, loss)
    assert warned[0].filename == __file__
    assert_steps_along(model, F.cross_entropy(model(inputs), TARGETS, reduction="none"), TARGETS)
    model.zero_grad()
    weights = eval(str(warned[0].message).partition("weights=")[2], {"class_weights": CLASS_WEIGHTS})
    pcngd.backward(model, inputs, TARGETS, loss, weights=weights)
    rows = torch.stack(list(naive.group_gradients(model, inputs, TARGETS).values()))
    assert naive.relative_error(naive.flat_grad(model), CLASS_WEIGHTS @ F.normalize(rows)) < 1e-12


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.parametrize("place", ["loss", "inputs"])
def test_a_learnable_tensor_that_is_no_parameter_is_refused(place, chunk_size):
    (model, inputs), temperature = perceptron(), torch.ones((), requires_grad=True)
    call = {"inputs": inputs, "loss": lambda logits, y: F.cross_entropy(logits / temperature, y, reduction="none")}
    if place == "inputs":
        call = {"inputs": inputs / temperature}
    with pytest.raises(ValueError, match=r"make it an nn\.Parameter"):
        pcngd.backward(model, targets=TARGETS, chunk_size=chunk_size, **call)
    assert not naive.flat_grad(model).any()


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_inputs_and_tensors_made_in_the_loss_may_require_a_gradient(chunk_size):
    model, inputs = perceptron()
    loss = lambda logits, y: F.cross_entropy(logits * torch.ones((), requires_grad=True), y, reduction="none")  # noqa: E731
    pcngd.backward(model, inputs.requires_grad_(), TARGETS, loss, chunk_size=chunk_size)
    assert_steps_along(model, loss(model(inputs), TARGETS), TARGETS)
