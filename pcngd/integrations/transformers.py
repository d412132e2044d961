"""`PerClassTrainer`: Hugging Face's `Trainer`, stepping along Σ_l g_l/‖g_l‖."""

from collections.abc import Iterator, Mapping
from copy import copy
from math import ceil
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset
from transformers import DataCollatorWithPadding, DefaultDataCollator, Trainer, TrainingArguments, default_data_collator

from pcngd.gradients.gradient import Loss
from pcngd.gradients.precision import upcast
from pcngd.gradients.weighting import Weighting
from pcngd.library import misuse
from pcngd.library.calls import uncompiled
from pcngd.library.losses import SOFTMAX_LOSS, default_loss
from pcngd.library.micro_batch import mean_loss
from pcngd.library.nested import take_rows
from pcngd.library.sampler import ClassBatchSampler, one_for_each
from pcngd.library.step import Step, check_options

__all__ = ["PerClassTrainer"]

LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor"),
    *("multiprocessing_context", "worker_init_fn", "in_order"),
)
OWN_LOSS = "pass PerClassTrainer a loss=, for which loss(logits, labels) returns one value for each example"


class PerClassTrainer(Trainer):
    """Hugging Face's `Trainer` for imbalanced classification: it steps along the classes' normalised gradients.

    Every step holds every class, and the optimizer receives

        d = Σ_l g_l / ‖g_l‖,

    where g_l is the gradient of class l's summed loss over all accumulated batches and all processes (Francazi,
    Baity-Jesi and Lucchi, ICML 2023, arXiv 2207.00391). Each example needs one integer label. `Trainer`'s default
    clipping to norm 1 is left out, since it would shorten d. A `max_grad_norm` that you set yourself applies.

    Args:
        *args: those of `Trainer`.
        oversample: False draws the classes in the data's proportions. True gives each an equal share of every step.
        loss: `loss(logits, labels)` must return one value for each example. The default is cross-entropy, with any
            `label_smoothing_factor`. Evaluation keeps `Trainer`'s loss.
        weights: a function from a `pcngd.GroupStatistics` to a weight w_l for each class. Then d = Σ_l w_l·g_l.
        batch_norm: under BatchNorm in training mode, "exact" takes a backward pass for each class. "approximate"
            estimates the norms in one pass.
        **kwargs: those of `Trainer`.

    Example:
        >>> import tempfile, transformers
        >>> from pcngd.integrations.transformers import PerClassTrainer
        >>> config = transformers.BertConfig(vocab_size=9, hidden_size=12, intermediate_size=12, num_hidden_layers=1)
        >>> model = transformers.BertForSequenceClassification(config)
        >>> texts = [{"input_ids": [1, 2, 3 + label], "label": label} for label in [0] * 8 + [1] * 2]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     args = transformers.TrainingArguments(
        ...         folder, num_train_epochs=1, max_grad_norm=0, use_cpu=True, disable_tqdm=True
        ...     )
        ...     trainer = PerClassTrainer(model, args, train_dataset=texts, oversample=True)
        ...     trainer.remove_callback(transformers.PrinterCallback)
        ...     trainer.train().global_step
        2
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
        self.oversample = oversample
        self._users_loss = loss
        self._step_options: dict[str, Any] = {"weights": weights, "batch_norm": batch_norm}
        self._label_name = self.label_names[0] if self.label_names else "labels"
        self._accumulated: list[dict[str, Any]] = []
        self._steps_have_grown = False
        self._refuse_what_cannot_be_normalised()
        # By identity: a 1.0 that the user wrote is another object than the default.
        if self.args.max_grad_norm is TrainingArguments.max_grad_norm:
            self.args = copy(self.args)  # the user's may serve a plain Trainer next
            self.args.max_grad_norm = 0.0
            misuse.warn(
                "PerClassTrainer leaves out Trainer's default clipping to norm 1, which would shorten a sum of unit "
                "vectors. A max_grad_norm that you set yourself applies; 0 means none, without this warning."
            )

    def get_train_dataloader(self) -> DataLoader:
        """Batches in which every step holds every class, unless the user has chosen another order."""
        plain = super().get_train_dataloader()
        users_order = self._users_order()
        if users_order and self.oversample:
            raise ValueError(f"oversample=True draws the batches itself, which {users_order} rules out; leave one out")
        if users_order:
            return plain
        batches = MicroBatches(self, self._all_labels(plain))
        self._steps_have_grown = batches.steps.largest_step > self._train_batch_size * batches.parts
        options = {name: getattr(plain, name) for name in LOADER_OPTIONS}
        loader = DataLoader(plain.dataset, batch_sampler=batches, **options)
        # Every process gets the same number of batches as it is, and their sizes may differ.
        return prepare_data_loader(loader, even_batches=False)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Begins a step. One that a callback or an error cut short leaves nothing to the next."""
        self._accumulated = []
        return super().get_batch_samples(*args, **kwargs)

    @uncompiled
    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Keeps each batch until the step's last one, and then returns the mean loss of them all."""
        self._accumulated += self._within_batch_size(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()  # type: ignore[union-attr]
        step = Step(model, scaler=self.accelerator.scaler, synchronise=self.args.world_size > 1, **self._step_options)
        for batch in self._accumulated:
            step.add(self._model_inputs(batch), self._classes(batch), self._losses, unpack=True)
        with self.compute_loss_context_manager():
            direction, _ = step.direction()
        direction.add_to_grad()
        return mean_loss(step.batches).to(self.args.device)

    def _within_batch_size(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        """A batch that has grown to hold every class is cut, so that it needs no more memory than the user allowed."""
        examples = len(self._classes(batch))
        has_rows = all(value.shape[:1] == (examples,) for value in batch.values() if isinstance(value, Tensor))
        if not self._steps_have_grown or not has_rows:
            return [batch]
        parts = _dealt(np.arange(examples), ceil(examples / self._train_batch_size), self.model)
        return [take_rows(batch, torch.from_numpy(rows), examples) for rows in parts]

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """As under `Trainer`, the model sees the labels unless another loss takes the place of its own."""
        inputs = dict(batch)
        if self._users_loss is not None or self.args.label_smoothing_factor:
            del inputs[self._label_name]
        return inputs

    def _losses(self, output: Any, labels: Tensor) -> Tensor:
        models_loss, logits = _loss_and_logits(output)
        if self._users_loss is not None:
            return self._users_loss(logits, labels)
        if self.args.label_smoothing_factor:
            smoothing = self.args.label_smoothing_factor
            return F.cross_entropy(upcast(logits), labels, reduction="none", label_smoothing=smoothing)
        losses = default_loss(logits, labels)
        if models_loss is not None and _differs_from_cross_entropy(models_loss, logits, labels):
            raise ValueError(
                "the model's own loss is not the cross-entropy of its logits, and one number for the whole batch "
                f"cannot be split by class; {OWN_LOSS}. To train on cross-entropy all the same, pass {SOFTMAX_LOSS}"
            )
        return losses

    def _classes(self, batch: Mapping[str, Any]) -> Tensor:
        """One for each example of a collated batch."""
        if batch.get(self._label_name) is None:
            raise ValueError(f"the batches have no {self._label_name!r}; name the classes' column in label_names")
        labels = torch.as_tensor(batch[self._label_name])
        if labels.is_floating_point() or labels.numel() != len(labels):
            raise ValueError(
                f"PerClassTrainer needs one integer class for each example, not {labels.dtype} labels of shape "
                f"{tuple(labels.shape[1:])} each; for regression, several labels or tokens, call pcngd.backward "
                "with loss= and groups= in a loop of your own"
            )
        return labels.flatten().long()

    def _all_labels(self, loader: DataLoader) -> np.ndarray:
        """The labels that training will see, which a transform or a collator may have changed."""
        dataset: Any = loader.dataset
        first_example = dataset[0]
        self._classes(loader.collate_fn([first_example]))  # a refusal before the long read
        names = {"label", "label_ids", self._label_name}
        names.intersection_update(first_example if isinstance(first_example, Mapping) else ())
        if len(names) != 1 or not _keeps_labels(self.data_collator):
            single_examples = DataLoader(dataset, collate_fn=loader.collate_fn, num_workers=loader.num_workers)
            return np.array([int(self._classes(batch)[0]) for batch in single_examples])
        name = names.pop()
        if name in getattr(dataset, "column_names", ()) and dataset.format["type"] != "custom":  # no transform
            labels = dataset.with_format(None)[name][:]
        else:
            labels = [dataset[index][name] for index in range(len(dataset))]
        return np.asarray(labels).reshape(len(dataset))

    def _users_order(self) -> str | None:
        """What the user chose that decides the batches. A class may then be absent from a step."""
        config: Any = self.args.accelerator_config
        if isinstance(self.train_dataset, IterableDataset):
            return "an iterable data set"
        if self.args.train_sampling_strategy != "random":
            return f"train_sampling_strategy={self.args.train_sampling_strategy!r}"
        if type(self)._get_train_sampler is not Trainer._get_train_sampler:
            return "your _get_train_sampler"
        if config.split_batches or config.dispatch_batches:
            return "split_batches or dispatch_batches"
        return None

    def _refuse_what_cannot_be_normalised(self) -> None:
        has_batch_loss = self.compute_loss_func or type(self).compute_loss is not Trainer.compute_loss
        if has_batch_loss and self._users_loss is None:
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
        self.trainer = trainer
        self.parts = args.gradient_accumulation_steps * args.world_size
        seed = args.seed if args.data_seed is None else args.data_seed
        step_size = trainer._train_batch_size * self.parts
        self.steps = ClassBatchSampler(labels, step_size, trainer.oversample, num_replicas=1, seed=seed)

    def __len__(self) -> int:
        return len(self.steps) * self.parts

    def __iter__(self) -> Iterator[list[int]]:
        # Accelerate's `set_epoch` does not get this far when several processes resume in the middle of an epoch.
        self.steps.set_epoch(self.trainer.state.global_step // len(self.steps))
        for rows in self.steps:
            for part in _dealt(one_for_each(np.array(rows), self.parts), self.parts, self.trainer.model):
                yield part.tolist()


def _dealt(rows: np.ndarray, parts: int, model: Any) -> list[np.ndarray]:
    """The rows are sorted by class, so consecutive parts split few classes, and a split class costs time and memory.

    BatchNorm's statistics, however, need all classes in each part.
    """
    if parts > 1 and any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return [rows[first::parts] for first in range(parts)]
    return np.array_split(rows, parts)


def _keeps_labels(collator: Any) -> bool:
    return collator is default_data_collator or type(collator) in (DefaultDataCollator, DataCollatorWithPadding)


def _loss_and_logits(output: Any) -> tuple[Tensor | None, Any]:
    """From any of the forms that `Trainer` takes."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits", output)
    if not isinstance(output, tuple | list):
        return None, output
    if len(output) > 1 and output[0].ndim == 0:
        return output[0], output[1]
    return None, output[0]


@torch.no_grad()
def _differs_from_cross_entropy(models_loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
    expected = F.cross_entropy(upcast(logits), labels.to(logits.device))
    tolerance = max(1e-4, 4 * torch.finfo(models_loss.dtype).eps)
    return bool((models_loss.mean() - expected).abs() > tolerance * (1 + expected))
