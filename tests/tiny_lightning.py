"""A LightningModule that notes its batches."""

import lightning
import torch
from tiny_models import LABELS, RATE
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pcngd
from pcngd.integrations.lightning import per_class_loss


class Classifier(lightning.LightningModule):
    def __init__(self, middle=None, checkpointing=False, momentum=0, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), middle or nn.Identity(), nn.Tanh()), nn.Linear(6, 3)
        self.data = TensorDataset(torch.randn(len(LABELS), 4), torch.tensor(LABELS))
        self.checkpointing, self.momentum, self.options = checkpointing, momentum, options
        self.seen, self.returned = [], []

    def forward(self, inputs):
        return self.head(
            checkpoint(self.body, inputs, use_reentrant=False) if self.checkpointing else self.body(inputs)
        )

    def training_step(self, batch):
        loss, logits = per_class_loss(self, *batch, **self.options)
        self.seen.append((self.global_step, batch))
        self.returned.append((loss.detach(), logits))
        return loss

    def train_dataloader(self):
        place = {"num_replicas": self.trainer.world_size, "rank": self.trainer.global_rank}
        return DataLoader(self.data, batch_sampler=pcngd.ClassBatchSampler(LABELS, 6, **place))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE, self.momentum)


def by_step(seen):
    return [[batch for step, batch in seen if step == number] for number in sorted({step for step, _ in seen})]


def fit(module, ckpt_path=None, **arguments):
    usual = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 2, "use_distributed_sampler": False}
    usual |= dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(**usual | arguments)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer
