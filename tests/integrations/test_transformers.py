"""`PerClassTrainer`, against a plain loop over the batches that it drew."""

from collections import Counter
from copy import deepcopy

import naive
import pytest
import torch
import transformers
from tiny_models import LABELS, RATE, bert, padded, smoothed, texts, trainer, transformers_loop
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from pcngd.integrations.transformers import PerClassTrainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:PerClassTrainer leaves out",
    "ignore:`gradient_checkpointing` is",
    "error:the gradients of",
)


def error_of(made, **options):
    """Trains, and compares the distance covered with the loop's."""
    twin = deepcopy(made.model)
    start = naive.flat(twin.parameters())
    made.train()
    moved = naive.flat(made.model.parameters()) - start
    return naive.relative_error(moved, transformers_loop(twin, made.steps, **options))


def rows_of(step):
    return [row for batch in step for row in batch["input_ids"][:, 0].tolist()]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_each_step_is_normalised_once_and_not_clipped(tmp_path, accumulation, checkpointing):
    sizes = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    made = trainer(tmp_path, bert(), gradient_checkpointing=checkpointing, **sizes)
    assert error_of(made) < 1e-10
    assert [[len(batch["labels"]) for batch in step] for step in made.steps] == [[8 // accumulation] * accumulation] * 6
    assert all({LABELS[row] for row in rows_of(step)} == {0, 1, 2} for step in made.steps)
    first, second = ([row for step in epoch for row in rows_of(step)] for epoch in (made.steps[:3], made.steps[3:]))
    assert sorted(first) == sorted(second) == list(range(24)) and first != second


def test_a_bf16_step_is_the_loops_under_autocast(tmp_path):
    options = {"bf16": True, "max_steps": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    made, dtypes = trainer(tmp_path, bert().float(), **options), set()
    made.model.classifier.register_forward_hook(lambda layer, given, output: dtypes.add(output.dtype))
    assert error_of(made, bf16=True) < 0.02 and dtypes == {torch.bfloat16}


def test_the_logged_loss_is_the_mean_over_the_step(tmp_path):
    made = trainer(tmp_path, bert(), max_steps=1, gradient_accumulation_steps=3)
    batch = padded(texts())
    assert made.train().training_loss == pytest.approx(bert()(**batch).loss.item())


def test_only_the_default_clipping_is_left_out_and_the_users_arguments_keep_it(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    with pytest.warns(UserWarning, match="default clipping"):
        PerClassTrainer(bert(), args)
    assert args.max_grad_norm == 1
    made = trainer(tmp_path, bert(), extra={"weights": lambda groups: 9 / groups.norms}, max_steps=1, max_grad_norm=1.0)
    made.train()
    moved = naive.flat(made.model.parameters()) - naive.flat(bert().parameters())
    assert made.args.max_grad_norm == 1 and float(moved.norm()) == pytest.approx(RATE, rel=1e-4)


def test_oversampling_gives_equal_shares_and_never_draws_an_ignored_label(tmp_path):
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    made = trainer(tmp_path, bert(), texts([*LABELS, -100]), extra={"oversample": True}, max_steps=3, **sizes)
    with pytest.warns(UserWarning, match="1 of 25 labels"):
        assert error_of(made) < 1e-10
    assert all(Counter(LABELS[row] for row in rows_of(step)) == {0: 2, 1: 2, 2: 2} for step in made.steps)


@pytest.mark.parametrize("checkpoint", [3, 4])
def test_a_resumed_run_ends_where_the_whole_one_does(tmp_path, checkpoint):
    options = {"optim": "adamw_torch", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    options |= {"save_strategy": "steps", "save_steps": checkpoint, "num_train_epochs": 3}
    whole, resumed = (trainer(tmp_path, bert(dropout=0.1), **options) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{checkpoint}"))
    assert len(resumed.steps) == 9 - checkpoint
    assert torch.equal(naive.flat(resumed.model.parameters()), naive.flat(whole.model.parameters()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts([*LABELS[::-1], -100, 1]))


@pytest.mark.parametrize(
    "choice",
    [{"dataset": Stream(), "max_steps": 5}, {"train_sampling_strategy": "sequential"}],
    ids=["stream", "order"],
)
def test_batches_that_the_user_decides_are_kept(tmp_path, choice):
    made = trainer(tmp_path, bert(), per_device_train_batch_size=5, gradient_accumulation_steps=2, **choice)
    assert error_of(made) < 1e-10 and rows_of(made.steps[0]) == list(range(10))
    with pytest.raises(ValueError, match="oversample=True draws"):
        trainer(tmp_path, bert(), extra={"oversample": True}, **choice).train()


def test_labels_are_found_through_the_collator_and_in_a_tuple_of_outputs(tmp_path):
    pairs = [(example["input_ids"], example["label"]) for example in texts()]
    collator = lambda pairs: padded([{"input_ids": ids, "label": label} for ids, label in pairs])  # noqa: E731
    made = trainer(tmp_path, bert(return_dict=False), pairs, extra={"data_collator": collator}, max_steps=2)
    made.train()
    moved = naive.flat(made.model.parameters()) - naive.flat(bert().parameters())
    assert naive.relative_error(moved, transformers_loop(bert(), made.steps)) < 1e-10


def test_under_batch_norm_every_micro_batch_holds_every_class(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=3)
    images = [{"pixel_values": torch.randn(3, 8, 8).double(), "label": label} for label in LABELS]
    options = {"extra": {"data_collator": None}, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 6}
    made = trainer(tmp_path, transformers.ResNetForImageClassification(config).double(), images, max_steps=2, **options)
    with pytest.warns(UserWarning, match="BatchNorm"):
        assert error_of(made) < 1e-10
    assert all(len(batch["labels"].unique()) == 3 for step in made.steps for batch in step)


def test_label_smoothing_applies(tmp_path):
    assert error_of(trainer(tmp_path, bert(), label_smoothing_factor=0.2, max_steps=2), loss=smoothed) < 1e-10


class OwnLoss(PerClassTrainer):
    def compute_loss(self, model, inputs, **options):
        return smoothed(model(**inputs).logits, inputs["labels"]).mean()


@pytest.mark.parametrize(
    ("kind", "extra"), [(OwnLoss, {}), (None, {"compute_loss_func": lambda output, labels, **_: output.logits.sum()})]
)
def test_a_loss_of_the_whole_batch_is_refused_until_one_for_each_example_is_given(tmp_path, kind, extra):
    with pytest.raises(ValueError, match="a loss="):
        trainer(tmp_path, bert(), kind=kind, extra=extra)
    made = trainer(tmp_path, bert(), kind=kind, extra=extra | {"loss": smoothed}, max_steps=2)
    assert error_of(made, loss=smoothed) < 1e-10


def test_a_model_with_another_loss_inside_is_refused_until_a_loss_is_given(tmp_path):
    def reweigh(model, args, kwargs, output):
        if "labels" in kwargs:
            output["loss"] = F.cross_entropy(output.logits, kwargs["labels"], torch.tensor([1.0, 5, 9]).double())

    model = bert()
    model.register_forward_hook(reweigh, with_kwargs=True)
    with pytest.raises(ValueError, match="the model's own loss") as refusal:
        trainer(tmp_path, model, max_steps=1).train()
    assert torch.equal(naive.flat(model.parameters()), naive.flat(bert().parameters()))
    loss = eval(str(refusal.value).rpartition("loss=")[2], {"torch": torch})
    assert error_of(trainer(tmp_path, model, extra={"loss": loss}, max_steps=1)) < 1e-10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": texts([0.5] * 4)}, "one integer class"),
        ({"dataset": texts([[0, 1, 1]] * 4)}, "one integer class"),
        ({"label_names": ["kind"]}, "no 'kind'"),
        ({"label_names": ["start", "end"]}, "name it alone"),
        ({"optim": "lomo"}, "inside the backward pass"),
        ({"extra": {"batch_norm": "fast"}}, "'exact' or 'approximate'"),
    ],
)
def test_what_cannot_be_normalised_is_refused_before_any_step(tmp_path, change, message):
    model = bert()
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, model, **change).train()
    assert torch.equal(naive.flat(model.parameters()), naive.flat(bert().parameters()))


class Columns:
    """As much of a `datasets.Dataset` as the trainer uses: five grades, which a transform may turn into two classes."""

    column_names = ("input_ids", "label")
    grades = [0] * 20 + [1, 2, 3] * 6 + [4] * 2

    def __init__(self, transform=None):
        self.transform = transform or int
        self.format = {"type": "custom" if transform else None}

    def __len__(self):
        return len(self.grades)

    def __getitem__(self, row):
        return {"input_ids": [1, 2], "label": self.transform(self.grades[row])}

    def with_format(self, kind):
        return {"label": self.grades}


def binary_collator(examples):
    return padded([example | {"label": int(example["label"] == 4)} for example in examples])


@pytest.mark.parametrize(
    ("dataset", "collator", "shares"),
    [
        (Columns(), None, [2] * 5),
        (Columns(lambda grade: int(grade == 4)), None, [5, 5]),
        (Columns(), binary_collator, [5, 5]),
        ([{"input_ids": [1], "label": row % 2, "labels": int(row > 37)} for row in range(40)], None, [5, 5]),
    ],
    ids=["stored", "a transform", "a collator", "two columns"],
)
def test_batches_are_drawn_by_the_labels_that_training_sees(tmp_path, dataset, collator, shares):
    extra = {"oversample": True, "data_collator": collator}
    loader = trainer(tmp_path, bert(), dataset, extra=extra, per_device_train_batch_size=10).get_train_dataloader()
    assert all(batch["labels"].bincount().tolist() == shares for batch in loader)


def test_a_step_that_grows_to_hold_every_class_keeps_its_forward_passes_small(tmp_path):
    made = trainer(tmp_path, bert(num_labels=11), texts([*range(11)] * 2), per_device_train_batch_size=4, max_steps=2)
    sizes = []
    made.model.classifier.register_forward_pre_hook(lambda layer, given: sizes.append(len(given[0])))
    with pytest.warns(UserWarning, match="steps hold up to 11"):
        assert error_of(made) < 1e-10
    assert sizes == [4, 4, 3] * 2 + [11] * 2  # the last two are the plain loop's
