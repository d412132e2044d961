"""`PerClassTrainer`: Hugging Face's `Trainer`, stepping along Σ_l g_l/‖g_l‖."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from pcngd.gradients.gradient import Loss
from pcngd.gradients.precision import upcast
from pcngd.gradients.weighting import Weighting
from pcngd.library import misuse
from pcngd.library.calls import default_loss
from pcngd.library.sampler import ClassBatchSampler, one_for_each
from pcngd.library.step import Step, check_options

__all__ = ["PerClassTrainer"]

DEFAULT_CLIPPING = 1.0
LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor"),
    *("multiprocessing_context", "worker_init_fn", "in_order"),
)
OWN_LOSS = "pass PerClassTrainer a loss=, for which loss(logits, labels) returns one value for each example"


class PerClassTrainer(Trainer):
    """Takes `Trainer`'s arguments. A step is normalised once, over all accumulated batches and all processes.

    Args:
        oversample: gives each class an equal share of every step, as in `pcngd.ClassBatchSampler`.
        loss, weights, batch_norm: as in `pcngd.backward`. Evaluation keeps `Trainer`'s loss.
    """

    def __init__(
        self,
        *args: Any,
        oversample: bool = False,
        loss: Loss | None = None,
        weights: Weighting | None = None,
        batch_norm: str = "exact",
        **kwargs: Any,
    ) -> None:
        check_options(None, None, weights, batch_norm)
        super().__init__(*args, **kwargs)
        self.oversample, self._own_loss, self._weights, self._batch_norm = oversample, loss, weights, batch_norm
        self._label_name = self.label_names[0] if self.label_names else "labels"
        self._accumulated: list[dict[str, Any]] = []
        self._refuse_what_cannot_be_normalised()
        if self.args.max_grad_norm == DEFAULT_CLIPPING:
            self.args = copy(self.args)  # the user's may serve a plain Trainer next
            self.args.max_grad_norm = 0.0
            misuse.warn(
                "PerClassTrainer leaves out Trainer's default clipping to norm 1, which would shorten a sum of unit "
                "vectors. Any other max_grad_norm applies; 0 means none, without this warning."
            )

    def get_train_dataloader(self) -> DataLoader:
        plain = super().get_train_dataloader()
        own_order = self._own_order()
        if own_order and self.oversample:
            raise ValueError(f"oversample=True draws the batches itself, which {own_order} rules out; leave one out")
        if own_order:
            return plain
        options = {name: getattr(plain, name) for name in LOADER_OPTIONS}
        loader = DataLoader(plain.dataset, batch_sampler=MicroBatches(self, self._all_labels(plain)), **options)
        # Every process gets the same number of batches as it is, and their sizes may differ.
        return prepare_data_loader(loader, even_batches=False)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._accumulated = []  # a step that a callback or an error cut short leaves nothing to the next
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Keeps each batch until the step's last one, and then returns the mean loss of them all."""
        self._accumulated.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()  # type: ignore[union-attr]
        step = Step(model, scaler=self.accelerator.scaler, weights=self._weights, batch_norm=self._batch_norm)
        for batch in self._accumulated:
            labels = self._classes(batch.get(self._label_name))
            step.add(self._model_inputs(batch), labels, self._losses, unpack=True)
        with self.compute_loss_context_manager():
            step.direction()[0].add_to_grad()
        return step.mean_loss(step.batches).to(self.args.device)

    def _has_models_loss(self) -> bool:
        return self._own_loss is None and not self.args.label_smoothing_factor

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """As under `Trainer`, the model sees the labels unless another loss takes the place of its own."""
        return {name: value for name, value in batch.items() if name != self._label_name or self._has_models_loss()}

    def _losses(self, output: Any, labels: Tensor) -> Tensor:
        models_loss, logits = _loss_and_logits(output)
        if self._own_loss is not None:
            return self._own_loss(logits, labels)
        if self.args.label_smoothing_factor:
            smoothing = self.args.label_smoothing_factor
            return F.cross_entropy(upcast(logits), labels, reduction="none", label_smoothing=smoothing)
        losses = default_loss(logits, labels)
        if models_loss is not None and _differs(models_loss, logits, labels):
            misuse.warn(
                "the model's own loss is not the cross-entropy of its logits, which is what PerClassTrainer "
                f"trains on; {OWN_LOSS}"
            )
        return losses

    def _classes(self, labels: Any) -> Tensor:
        """One for each example of a batch."""
        if labels is None:
            raise ValueError(f"the batches have no {self._label_name!r}; name the classes' column in label_names")
        labels = torch.as_tensor(labels)
        if labels.is_floating_point() or labels.numel() != len(labels):
            raise ValueError(
                f"PerClassTrainer needs one integer class for each example, not {labels.dtype} labels of shape "
                f"{tuple(labels.shape[1:])} each; for regression, several labels or tokens, call pcngd.backward "
                "with loss= and groups= in a loop of your own"
            )
        return labels.flatten().long()

    def _all_labels(self, loader: DataLoader) -> np.ndarray:
        """Reads every example once, unless the labels are a column of a `datasets.Dataset`."""
        dataset: Any = loader.dataset
        self._classes(loader.collate_fn([dataset[0]]).get(self._label_name))  # a refusal before the long read
        names = ("label", self._label_name)
        column = next((name for name in names if name in getattr(dataset, "column_names", ())), None)
        if column:
            return np.asarray(dataset.with_format(None)[column][:]).reshape(len(dataset))
        labels = []
        for index in range(len(dataset)):
            example = dataset[index]
            name = next((name for name in names if isinstance(example, Mapping) and name in example), None)
            labels.append(np.asarray(example[name] if name else loader.collate_fn([example])[self._label_name]).item())
        return np.asarray(labels)

    def _own_order(self) -> str | None:
        """What the user chose that decides the batches. A class may then be absent from a step."""
        config: Any = self.args.accelerator_config
        if isinstance(self.train_dataset, IterableDataset):
            return "an iterable data set"
        if self.args.train_sampling_strategy != "random":
            return f"train_sampling_strategy={self.args.train_sampling_strategy!r}"
        if type(self)._get_train_sampler is not Trainer._get_train_sampler:
            return "your _get_train_sampler"
        return "split_batches or dispatch_batches" if config.split_batches or config.dispatch_batches else None

    def _refuse_what_cannot_be_normalised(self) -> None:
        if self._own_loss is None and (self.compute_loss_func or type(self).compute_loss is not Trainer.compute_loss):
            raise ValueError(f"compute_loss and compute_loss_func give one loss for all classes; also {OWN_LOSS}")
        if len(self.label_names) > 1:
            raise ValueError(f"one of {self.label_names} must give the classes; name it alone in label_names")
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError("a class's norm needs whole parameters; leave out fsdp and deepspeed, and use torchrun")
        if self.args.n_gpu > 1:
            raise ValueError(
                "Trainer would spread each batch over the GPUs with DataParallel, where every class costs a backward "
                "pass; launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
            )
        if any(word in self.args.optim for word in ("lomo", "layerwise")):
            raise ValueError("this optim steps inside the backward pass, before any norm is known; choose another")


class MicroBatches:
    """Cuts each step's batch into one part for each accumulation and process. Accelerate deals them out."""

    def __init__(self, trainer: PerClassTrainer, labels: np.ndarray) -> None:
        args = trainer.args
        self.trainer, self.parts = trainer, args.gradient_accumulation_steps * args.world_size
        size, seed = trainer._train_batch_size * self.parts, args.seed if args.data_seed is None else args.data_seed
        self.steps = ClassBatchSampler(labels, size, trainer.oversample, num_replicas=1, seed=seed)

    def __len__(self) -> int:
        return len(self.steps) * self.parts

    def __iter__(self) -> Iterator[list[int]]:
        # Accelerate's `set_epoch` does not get this far when several processes resume in the middle of an epoch.
        self.steps.set_epoch(self.trainer.state.global_step // len(self.steps))
        model: Any = self.trainer.model
        has_batch_norm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())
        for rows in self.steps:
            batch = one_for_each(np.array(rows), self.parts)
            # The batch comes sorted by class, so that consecutive parts split few classes, and those cost time and
            # memory. But BatchNorm's statistics need all classes in each part.
            if has_batch_norm:
                yield from (batch[first :: self.parts].tolist() for first in range(self.parts))
            else:
                yield from (part.tolist() for part in np.array_split(batch, self.parts))


def _loss_and_logits(output: Any) -> tuple[Tensor | None, Any]:
    """From any of the forms that `Trainer` takes."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits", output)
    if not isinstance(output, tuple | list):
        return None, output
    return (output[0], output[1]) if len(output) > 1 and output[0].ndim == 0 else (None, output[0])


@torch.no_grad()
def _differs(models_loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
    ours = F.cross_entropy(upcast(logits), labels.to(logits.device))
    tolerance = max(1e-4, 4 * torch.finfo(models_loss.dtype).eps)
    return bool((models_loss.mean() - ours).abs() > tolerance * (1 + ours))
