"""`per_class_loss` under Lightning's automatic optimisation, against a plain loop over the same batches."""

from copy import deepcopy

import naive
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from tiny_lightning import Classifier, by_step, fit
from tiny_models import RATE, loop
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pcngd
from pcngd.integrations.lightning import per_class_loss

pytestmark = pytest.mark.filterwarnings("ignore:The '.*_dataloader' does not have many workers", "ignore:.*LeafSpec")


def error_of(module, autocast=None, **arguments):
    twin = deepcopy(module) if autocast else deepcopy(module).double()
    start = naive.flat(twin.parameters())
    fit(module, **arguments)

    def run(inputs):
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            return twin(inputs).double()

    expected = loop(twin, run, by_step(module.seen))
    torch.testing.assert_close(list(module.buffers()), list(twin.buffers()))
    return naive.relative_error(naive.flat(module.parameters()) - start, expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("accumulation", "batches"), [(1, [1] * 8), (3, [3, 1, 3, 1])])
def test_each_step_is_normalised_once(accumulation, batches, checkpointing):
    module = Classifier(checkpointing=checkpointing)
    assert error_of(module, accumulate_grad_batches=accumulation) < 1e-12
    assert list(map(len, by_step(module.seen))) == batches


@pytest.mark.filterwarnings("ignore:the gradients of")
def test_batch_norm_sees_each_accumulated_batch_once():
    assert error_of(Classifier(nn.BatchNorm1d(6)), accumulate_grad_batches=2) < 1e-11


def test_every_batch_returns_its_own_loss_and_logits():
    module, twin = Classifier(), Classifier().double()
    fit(module, max_steps=1, accumulate_grad_batches=3)
    expected = [(F.cross_entropy(twin(inputs), targets), twin(inputs)) for _, (inputs, targets) in module.seen]
    torch.testing.assert_close(module.returned, expected)


def test_a_bf16_step_is_the_loops_under_autocast():
    module = Classifier(checkpointing=True)
    assert error_of(module, torch.bfloat16, precision="bf16-mixed", max_steps=1, accumulate_grad_batches=2) < 0.02
    assert module.returned[-1][1].dtype == torch.bfloat16


def test_lightnings_scaler_takes_the_normalised_step():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    assert error_of(Classifier(), torch.float16, precision=None, plugins=plugin, accumulate_grad_batches=2) < 0.005


def test_a_resumed_run_ends_where_the_whole_one_does(tmp_path):
    whole, first, second = (Classifier(momentum=0.9) for _ in range(3))
    fit(whole, max_epochs=3, accumulate_grad_batches=3)
    fit(first, max_epochs=1, accumulate_grad_batches=3, enable_checkpointing=True, default_root_dir=tmp_path)
    fit(second.double(), next(tmp_path.rglob("*.ckpt")), max_epochs=3, accumulate_grad_batches=3)
    assert len(second.seen) == 8 and not torch.equal(whole.seen[0][1][0], whole.seen[4][1][0])
    assert torch.equal(naive.flat(second.parameters()), naive.flat(whole.parameters()))


def test_a_penalty_added_to_the_loss_adds_its_own_gradient():
    class Penalised(Classifier):
        def training_step(self, batch):
            return super().training_step(batch) + sum(parameter.sum() for parameter in self.parameters())

    penalised, plain = Penalised(), Classifier()
    for module in (penalised, plain):
        fit(module, max_steps=1, accumulate_grad_batches=2)
    torch.testing.assert_close(naive.flat(penalised.parameters()), naive.flat(plain.parameters()) - RATE)


def test_a_step_shared_with_validation_gives_the_plain_loss_there():
    class Validated(Classifier):
        def validation_step(self, batch):
            self.log("loss", per_class_loss(self, *batch)[0])

        def val_dataloader(self):
            return DataLoader(self.data, batch_size=24)

    module = Validated()
    trainer = fit(module, max_epochs=1, accumulate_grad_batches=2)
    logged = trainer.callback_metrics["loss"]
    module.freeze()
    assert trainer.validate(module, verbose=False) == [{"loss": pytest.approx(float(logged))}]
    inputs, targets = module.data.tensors
    assert float(logged) == pytest.approx(F.cross_entropy(module(inputs.double()), targets).item())


def test_manual_optimisation_chunks_and_another_forward_work():
    class Manual(Classifier):
        def training_step(self, batch):
            self.seen.append((self.global_step, batch))
            self.zero_grad()
            forward = nn.Sequential(self.body, self.head)
            self.manual_backward(per_class_loss(self, *batch, forward=forward, chunk_size=4)[0])
            self.optimizers().step()

    module = Manual()
    module.automatic_optimization = False
    assert error_of(module) < 1e-12


class Direct(Classifier):
    def training_step(self, batch):
        self.seen.append((self.global_step, batch))
        self.zero_grad()
        pcngd.backward(nn.Sequential(self.body, self.head), *batch)
        if not self.automatic_optimization:
            self.optimizers().step()


def test_backward_is_refused_where_automatic_optimisation_would_lose_its_direction():
    with pytest.raises(ValueError, match="per_class_loss"):
        fit(Direct(), max_steps=1)


def test_backward_may_train_a_model_that_lightning_does_not_optimise():
    probe = nn.Linear(4, 3).double()

    class Probed(Classifier):
        def training_step(self, batch):
            pcngd.backward(probe, *batch)
            return super().training_step(batch)

    module = Probed()
    fit(module, max_steps=1)
    expected = naive.normalised_sum(naive.group_gradients(probe, *module.seen[0][1]).values())
    assert naive.relative_error(naive.flat_grad(probe), expected) < 1e-12


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_takes_the_same_step():
    plain, compiled = Classifier(), Classifier()
    fit(plain, max_steps=1)
    fit(torch.compile(compiled, backend="eager"), max_steps=1)
    assert torch.equal(naive.flat(compiled.parameters()), naive.flat(plain.parameters()))


def test_backward_works_under_manual_optimisation():
    module = Direct()
    module.automatic_optimization = False
    assert error_of(module) < 1e-12


def test_a_hook_on_a_parameter_acts_once():
    module, twin = Classifier().double(), Classifier().double()
    for model in (module, twin):
        model.head.weight.register_hook(lambda grad: 3 * grad)
    fit(module, max_steps=2, accumulate_grad_batches=2)
    loop(twin, twin, by_step(module.seen))
    assert naive.relative_error(naive.flat(module.parameters()), naive.flat(twin.parameters())) < 1e-12


class Twice(Classifier):
    def training_step(self, batch):
        return super().training_step(batch) + super().training_step(batch)


@pytest.mark.parametrize(("module", "message"), [(Twice(), "one call"), (Classifier(chunk_size=2), "the same job")])
def test_what_cannot_be_accumulated_is_refused(module, message):
    with pytest.raises(ValueError, match=message):
        fit(module, accumulate_grad_batches=2)


class Uncleared(Classifier):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@pytest.mark.parametrize("kind", [Twice, Uncleared])
def test_two_directions_add_up_only_on_purpose(kind):
    with pytest.raises(ValueError, match="accumulate=True"):
        fit(kind(), max_steps=1)
    start, once, twice = Classifier(), Classifier(), kind(accumulate=True)
    fit(once, max_steps=1)
    fit(twice, max_steps=1)
    start, once, twice = (naive.flat(module.parameters()) for module in (start, once, twice))
    assert naive.relative_error(twice - start, 2 * (once - start)) < 1e-12
