"""At large margins, `pcngd.backward` and both trainers step in the true direction, in fp32 and bf16."""

import naive
import pytest
import torch
from tiny_lightning import Classifier, fit
from tiny_models import LABELS, RATE, trainer
from torch import nn
from torch.nn import functional as F

import pcngd

pytestmark = pytest.mark.filterwarnings(
    "ignore:PerClassTrainer leaves out", "ignore:The .*_dataloader", "ignore:.*LeafSpec"
)

TARGETS = torch.tensor(LABELS)
# Small integers, so that bf16 holds the logits exactly. The true class leads by 20 to 24.
INPUTS = F.one_hot(TARGETS, 4) * 11.0 + torch.arange(4 * len(LABELS)).reshape(-1, 4) % 5 % 2
LOSSES = {
    "default": None,
    "module": nn.CrossEntropyLoss(reduction="none"),
    "function": lambda logits, y: F.cross_entropy(logits, y, reduction="none"),
    "log_softmax": lambda logits, y: -logits.log_softmax(1).gather(1, y[:, None])[:, 0],
}


class Fitted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(2 * torch.eye(3, 4))

    def forward(self, features, labels=None):
        return F.linear(features, self.weight)


def true_direction():
    """In closed form: a wrong class's entry is its probability, and the true class's is minus their sum."""
    is_true = F.one_hot(TARGETS)
    wrong = Fitted().double()(INPUTS.double()).softmax(1).detach() * (1 - is_true)
    by_logit = wrong - is_true * wrong.sum(1, keepdim=True)
    members = [label == TARGETS for label in range(3)]
    return naive.normalised_sum((by_logit[rows].T @ INPUTS[rows].double()).flatten() for rows in members)


def by_backward(model, loss, bf16, tmp_path, chunk_size=None):
    with torch.autocast("cpu", enabled=bf16):
        pcngd.backward(model, INPUTS, TARGETS, loss, chunk_size=chunk_size)
    naive.descend(model, naive.flat_grad(model), RATE)


def by_chunks(model, loss, bf16, tmp_path):
    by_backward(model, loss, bf16, tmp_path, chunk_size=10)


def by_transformers(model, loss, bf16, tmp_path):
    examples = [{"features": features, "labels": label} for features, label in zip(INPUTS, LABELS, strict=True)]
    extra = {"loss": loss, "data_collator": None}
    trainer(tmp_path, model, examples, extra=extra, bf16=bf16, gradient_accumulation_steps=3, max_steps=1).train()


def by_lightning(model, loss, bf16, tmp_path):
    module = Classifier(loss=loss)
    module.body, module.head, module.data.tensors = nn.Identity(), model, (INPUTS, TARGETS)
    fit(module, precision="bf16-mixed" if bf16 else "32-true", accumulate_grad_batches=4, max_steps=1)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("take_step", [by_backward, by_chunks, by_transformers, by_lightning])
def test_a_well_fitted_class_keeps_its_direction(take_step, loss, bf16, tmp_path):
    model = Fitted()
    take_step(model, LOSSES[loss], bf16, tmp_path)
    direction = naive.flat([Fitted().weight - model.weight]) / RATE
    assert naive.relative_error(direction, true_direction()) < (0.02 if bf16 else 1e-5)
