"""Two steps of each trainer on a tiny problem, for `benchmarks.gpu`. Each function returns how the weights moved."""

from contextlib import redirect_stdout
from io import StringIO
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import pcngd
from benchmarks import models

LABELS = [0] * 8 + [1] * 3 + [2]
RATE = 0.01


def _prepared(model: nn.Module, precision: str) -> Any:
    return models.without_dropout(model).to(torch.float64 if precision == "fp64" else torch.float32)


def _texts() -> list[tuple[Tensor, int]]:
    return [(torch.randint(3, models.VOCABULARY, (8,)), label) for label in LABELS]


def _weights(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach().cpu().double()


def with_transformers(device: str, precision: str) -> Tensor:
    import transformers

    from pcngd.integrations.transformers import PerClassTrainer

    torch.manual_seed(0)
    model = _prepared(models.from_transformers("bert", 3), precision).model
    examples = [{"input_ids": tokens, "labels": label} for tokens, label in _texts()]
    before = _weights(model)
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        steps: dict[str, Any] = {"max_steps": 2, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
        steps |= {"optim": "sgd", "learning_rate": RATE, "save_strategy": "no", "report_to": "none"}
        arguments = transformers.TrainingArguments(folder, use_cpu=device == "cpu", bf16=precision == "bf16", **steps)
        arguments._n_gpu = min(1, arguments.n_gpu)  # several cards would each get a batch of that size
        PerClassTrainer(model, arguments, train_dataset=examples).train()
    return _weights(model) - before


def with_lightning(device: str, precision: str) -> Tensor:
    import lightning

    from pcngd.integrations.lightning import per_class_loss

    class Classifier(lightning.LightningModule):
        def __init__(self, network: nn.Module) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            loss, _ = per_class_loss(self, *batch, forward=self.network)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), RATE)

    torch.manual_seed(0)
    model = _prepared(models.encoder(3), precision)
    examples: Any = _texts()
    before = _weights(model)
    kind: Any = {"fp64": "64-true", "fp32": "32-true", "bf16": "bf16-mixed"}[precision]
    place = torch.device(device)
    cards = 1 if place.index is None else [place.index]
    trainer = lightning.Trainer(accelerator=place.type, devices=cards, precision=kind, max_steps=2, barebones=True)
    trainer.fit(Classifier(model), DataLoader(examples, batch_sampler=pcngd.ClassBatchSampler(LABELS, 6)))
    return _weights(model) - before


BY_PACKAGE = {"transformers": with_transformers, "lightning": with_lightning}
