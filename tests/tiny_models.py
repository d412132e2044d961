"""Models for the trainers, small enough to build in a test, and the plain loops that they must agree with."""

from copy import deepcopy
from functools import partial

import naive
import torch
import transformers
from torch.nn import functional as F

RATE = 0.1
LABELS = [0] * 14 + [1] * 6 + [2] * 4


def bert(dropout=0.0, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 30, "max_position_embeddings": 8, "num_labels": 3, "initializer_range": 0.3}
    chances = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes | chances | options)).double()


def texts(labels=LABELS):
    """Of several lengths. Each begins with its own row's number."""
    return [{"input_ids": [row, *range(1, 2 + row % 5)], "label": label} for row, label in enumerate(labels)]


def padded(examples):
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    labels = torch.tensor([example["label"] for example in examples])
    return {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows]), "labels": labels}


def trainer(folder, model, dataset=None, kind=None, extra=None, **arguments):
    """It notes, in `steps`, the batches that each step was given."""
    from pcngd.integrations.transformers import PerClassTrainer

    class Noting(kind or PerClassTrainer):
        def get_batch_samples(self, *given):
            batches, items = super().get_batch_samples(*given)
            self.steps += [deepcopy(batches)] if batches else []
            return batches, items

    usual = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "num_train_epochs": 2}
    usual |= {"per_device_train_batch_size": 8, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), **usual | arguments)
    made = Noting(model, args, train_dataset=dataset or texts(), **{"data_collator": padded} | (extra or {}))
    made.steps = []
    return made


def transformers_loop(model, steps, loss=None, bf16=False):
    def run(batch):
        with torch.autocast("cpu", enabled=bf16):
            return model(**{name: value for name, value in batch.items() if name != "labels"}).logits.double()

    return loop(model, run, [[(batch, batch["labels"]) for batch in step] for step in steps], loss)


def loop(model, run, steps, loss=None):
    """Returns how far the parameters moved."""
    start = naive.flat(model.parameters())
    for batches in steps:
        gradients = naive.accumulated_gradients(run, batches, model, loss)
        naive.descend(model, naive.normalised_sum(gradients.values()), RATE)
    return naive.flat(model.parameters()) - start


def smoothed(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2)
