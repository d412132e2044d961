"""Times a step of `PerClassTrainer` and of Lightning's `per_class_loss`, against the same trainer's plain step.

python -m benchmarks.trainers [--pretrained]
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import lightning
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.measuring import hardware
from benchmarks.models import TOKENS, VOCABULARY, from_transformers
from benchmarks.pretrained import IMAGE_SIDE, pretrained_resnet
from benchmarks.tables import markdown
from pcngd.integrations.lightning import per_class_loss
from pcngd.integrations.transformers import PerClassTrainer
from pcngd.machine import keep_freed_memory

CLASSES = 10
BATCH = 40
STEPS = 6
ROUNDS = 3
ACCUMULATIONS = (1, 4)

Examples = list[dict[str, Tensor]]
# From the model, the data, whether to normalise and the number of accumulated batches, to the times at which steps end.
Train = Callable[[nn.Module, Examples, bool, int], list[float]]


def with_transformers(model: nn.Module, examples: Examples, per_class: bool, accumulation: int) -> list[float]:
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *given: Any, **named: Any) -> None:
            ends.append(time.perf_counter())

    with TemporaryDirectory() as output:
        args = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=BATCH // accumulation,
            gradient_accumulation_steps=accumulation,
            max_steps=STEPS,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = (PerClassTrainer if per_class else transformers.Trainer)(
            model, args, train_dataset=examples, callbacks=[Clock()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return ends


class Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module, per_class: bool) -> None:
        super().__init__()
        self.model = model
        self.per_class = per_class
        self.ends: list[float] = []

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens).logits

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        if self.per_class:
            return per_class_loss(self, batch["input_ids"], batch["labels"])[0]
        return F.cross_entropy(self(batch["input_ids"]), batch["labels"])

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)


def with_lightning(model: nn.Module, examples: Any, per_class: bool, accumulation: int) -> list[float]:
    module = Classifier(model, per_class)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=STEPS, accumulate_grad_batches=accumulation, barebones=True
    )
    trainer.fit(module, DataLoader(examples, BATCH // accumulation, shuffle=True))
    return module.ends


def ratio(train: Train, build: Callable[[], Any], examples: Examples, accumulation: int) -> float:
    """The two take turns. A run's first step is left out."""

    def step(per_class: bool) -> float:
        return float(np.median(np.diff(train(build(), examples, per_class, accumulation))))

    return median(step(True) / step(False) for _ in range(ROUNDS))


def examples_of(name: str, inputs: Tensor) -> Examples:
    return [{name: row, "labels": torch.tensor(index % CLASSES)} for index, row in enumerate(inputs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", action="store_true", help="also a pretrained ResNet-18, which is downloaded")
    given = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    texts = examples_of("input_ids", torch.randint(3, VOCABULARY, (BATCH * STEPS, TOKENS)))
    images = examples_of("pixel_values", torch.randn(BATCH * STEPS, 3, IMAGE_SIDE, IMAGE_SIDE))
    cases: dict[str, tuple[Train, Callable[[], Any], Examples]] = {
        "`PerClassTrainer`, BERT": (with_transformers, lambda: from_transformers("bert", CLASSES).model, texts),
        "Lightning, BERT": (with_lightning, lambda: from_transformers("bert", CLASSES).model, texts),
    }
    if given.pretrained:
        cases["`PerClassTrainer`, ResNet-18"] = (with_transformers, lambda: pretrained_resnet(CLASSES), images)
    rows = [[name, *(f"{ratio(*case, parts):.2f}" for parts in ACCUMULATIONS)] for name, case in cases.items()]
    header = ["", *(f"{parts} × {BATCH // parts} examples" for parts in ACCUMULATIONS)]
    print(f"{hardware(torch.device('cpu'))}\n\n{markdown(header, rows)}")


if __name__ == "__main__":
    main()
