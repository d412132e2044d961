"""Fine-tunes a pretrained ResNet-18 on long-tailed CIFAR-10, with `Trainer` and with `PerClassTrainer`.

python -m experiments.fine_tuning DataFolder [--scores FILE]

A run that the scores already hold is not repeated.
"""

import argparse
import csv
import warnings
from copy import deepcopy
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
import transformers
from timm.layers.norm_act import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

import pcngd
from benchmarks.tables import markdown
from pcngd.data.cifar import read_cifar10
from pcngd.data.source import Examples
from pcngd.integrations.transformers import PerClassTrainer

MODEL, SIDE, CLASSES = "timm/resnet18.a1_in1k", 64, 10
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)  # ImageNet's
COUNTS = np.geomspace(1000, 10, CLASSES).round().astype(int)
VALID, TEST = 50, 200  # of each class
BATCH, STEPS, EVALUATIONS = 40, 120, 4
SEEDS = (1, 2, 3)  # the first one chooses the rate
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FIRST_RATES = (1e-4, 3e-4, 1e-3)
METHODS = ("plain", "class-weighted", "oversampled", "per-class", "per-class, oversampled")

Run = tuple[str, float, int]  # a method, a rate and a seed


class Oversampled(transformers.Trainer):
    """The batches of `PerClassTrainer(oversample=True)`, with the plain gradient."""

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = pcngd.ClassBatchSampler(train_dataset.datasets["labels"], BATCH, oversample=True)
        return [row for batch in sampler for row in batch]


class KeepBest(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.recall, self.step, self.weights = -1.0, 0, dict[str, Tensor]()

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if given["metrics"]["eval_macro"] > self.recall:
            self.recall, self.step = given["metrics"]["eval_macro"], state.global_step
            self.weights = deepcopy(given["model"].state_dict())


def dataset(examples: Examples, places: list[np.ndarray]) -> StackDataset:
    chosen = examples.pick(np.concatenate(places))
    images = F.interpolate(torch.from_numpy(chosen.inputs[chosen.rows]) / 255, SIDE, mode="bilinear")
    columns: dict[str, Any] = {"pixel_values": (images - MEAN) / STD, "labels": torch.from_numpy(chosen.labels)}
    return StackDataset(**columns)


def splits(folder: str, seed: int) -> tuple[StackDataset, StackDataset, StackDataset]:
    """The validation images come from the published training set."""
    source, rng = read_cifar10(cast(Any, SimpleNamespace(DataFolder=folder))), np.random.default_rng(seed)
    assert source.test is not None
    members = [rng.permutation(places) for places in source.train.by_class(CLASSES)]
    return (
        dataset(source.train, [places[:count] for places, count in zip(members, COUNTS, strict=True)]),
        dataset(source.train, [places[-VALID:] for places in members]),
        dataset(source.test, [places[:TEST] for places in source.test.by_class(CLASSES)]),
    )


def pretrained() -> nn.Module:
    """With BatchNorm frozen, as is usual for small batches."""
    classifier = transformers.AutoModelForImageClassification
    model: nn.Module = classifier.from_pretrained(MODEL, num_labels=CLASSES, ignore_mismatched_sizes=True)
    return freeze_batch_norm_2d(model)


def recalls(prediction: Any) -> dict[str, float]:
    is_correct = prediction.predictions.argmax(1) == prediction.label_ids
    by_class = [100 * is_correct[prediction.label_ids == number].mean() for number in range(CLASSES)]
    return {"macro": round(mean(by_class), 2), "worst": round(min(by_class), 2)}


def class_weighted(output: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
    weights = torch.from_numpy(COUNTS.mean() / COUNTS).to(output.logits)
    return F.cross_entropy(output.logits, labels, weights, reduction="none").mean()


def trainer_for(method: str, **given: Any) -> transformers.Trainer:
    if method.startswith("per-class"):
        return PerClassTrainer(**given, oversample=method.endswith("oversampled"))
    if method == "oversampled":
        return Oversampled(**given)
    return transformers.Trainer(**given, compute_loss_func=class_weighted if method == "class-weighted" else None)


def fine_tune(folder: str, method: str, rate: float, seed: int) -> dict[str, float]:
    (train, valid, test), best = splits(folder, seed), KeepBest()
    transformers.set_seed(seed)
    with TemporaryDirectory() as output:
        args = transformers.TrainingArguments(
            output,
            learning_rate=rate,
            warmup_steps=STEPS // 10,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=100,
            eval_strategy="steps",
            eval_steps=STEPS // EVALUATIONS,
            save_strategy="no",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            disable_tqdm=True,
        )
        data = {"train_dataset": train, "eval_dataset": valid, "compute_metrics": recalls}
        trainer = trainer_for(method, model=(model := pretrained()), args=args, callbacks=[best], **data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        model.load_state_dict(best.weights)
        scores: Any = trainer.predict(test).metrics
    return {"step": best.step, "valid": best.recall, "test": scores["test_macro"], "worst": scores["test_worst"]}


class Scores:
    """A row for each run: the step with the best validation macro recall, and its recalls in percent."""

    COLUMNS = ("step", "valid", "test", "worst")

    def __init__(self, path: Path, folder: str) -> None:
        self.path, self.folder = path, folder
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append("method", "rate", "seed", *self.COLUMNS)
        self.known: dict[Run, dict[str, float]] = {
            (row["method"], float(row["rate"]), int(row["seed"])): {name: float(row[name]) for name in self.COLUMNS}
            for row in csv.DictReader(path.read_text().splitlines())
        }

    def __getitem__(self, run: Run) -> dict[str, float]:
        if run not in self.known:
            self.known[run] = fine_tune(self.folder, *run)
            self._append(*run, *(self.known[run][name] for name in self.COLUMNS))
        return self.known[run]

    def _append(self, *cells: object) -> None:
        with self.path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(cells)


def best_rate(scores: Scores, method: str) -> float:
    """The grid grows until the best rate has a worse one on either side."""
    tried = set(FIRST_RATES)
    while True:
        best = max(sorted(tried), key=lambda rate: scores[method, rate, SEEDS[0]]["valid"])
        if best in (RATES[0], RATES[-1]):
            raise RuntimeError(f"the best rate for {method} is at the end of RATES; add one beyond it")
        neighbours = {RATES[RATES.index(best) - 1], RATES[RATES.index(best) + 1]}
        if neighbours <= tried:
            return best
        tried |= neighbours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder", help="where the data are, or get downloaded to")
    parser.add_argument("--scores", type=Path, default=Path(__file__).parent / "scores/fine_tuning.csv")
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "PerClassTrainer leaves out")
    scores, rows = Scores(given.scores, given.DataFolder), []
    for method in METHODS:
        rate = best_rate(scores, method)
        columns = [[scores[method, rate, seed][name] for seed in SEEDS] for name in ("valid", "test", "worst")]
        rows.append([method, f"{rate:g}", *(f"{mean(values):.1f} ± {stdev(values):.1f}" for values in columns)])
    print(markdown(["method", "rate", "validation", "test", "worst class"], rows))


if __name__ == "__main__":
    main()
