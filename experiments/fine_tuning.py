"""Fine-tunes pretrained models on imbalanced images and text, with `PerClassTrainer` and with five rivals.

python -m experiments.fine_tuning DataFolder [--tasks images text] [--scores FILE]

Every method gets the same search on validation data, and every run trains until it stops improving. The chosen
setting is then run on fresh seeds. Each run's scores are stored as it ends, and a stored run is not repeated.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from scipy import stats
from sklearn.metrics import recall_score
from torch import Tensor
from torch.nn import functional as F

import pcngd
from benchmarks.tables import markdown
from experiments.fine_tuning_tasks import TASKS, Task
from pcngd.integrations.transformers import PerClassTrainer

RIVALS = ("plain", "class weights", "oversampling", "logit-adjusted loss", "post-hoc logit adjustment")
METHODS = (*RIVALS, "per-class", "per-class with oversampling")
METHODS_WITH_A_STRENGTH = ("class weights", "logit-adjusted loss")  # the exponent on the class frequencies
POST_HOC_STRENGTHS = np.arange(31) / 10
FIRST_RATES = {"images": 4e-4, "text": 1e-4}
BATCH_SIZE = 40
PATIENCE = 5  # evaluations without a better validation score
MOST_EVALUATIONS = 100
SEARCH_SEEDS = (1, 2)
FRESH_SEEDS = (11, 12, 13, 14, 15)


class Setting(NamedTuple):
    task: str
    method: str
    rate: float
    strength: float = 1.0


class Oversampled(transformers.Trainer):
    """The batches of `PerClassTrainer(oversample=True)`, with the plain gradient."""

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        examples: Any = self.train_dataset
        sampler = pcngd.ClassBatchSampler([example["labels"] for example in examples], BATCH_SIZE, oversample=True)
        return torch.utils.data.DataLoader(examples, batch_sampler=sampler, collate_fn=self.data_collator)


class StopAtTheBest(transformers.TrainerCallback):
    """Keeps the weights with the best validation macro recall, and stops when that has not risen for a while."""

    def __init__(self) -> None:
        self.metrics = {"eval_macro": -math.inf}
        self.step = 0
        self.weights: dict[str, Tensor] = {}

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if given["metrics"]["eval_macro"] > self.metrics["eval_macro"]:
            self.metrics = given["metrics"]
            self.step = state.global_step
            self.weights = deepcopy(given["model"].state_dict())
        if state.global_step >= self.step + PATIENCE * args.eval_steps:
            control.should_training_stop = True


def recalls(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """In percent."""
    by_class = 100 * recall_score(labels, logits.argmax(1), labels=np.unique(labels), average=None)
    return {"macro": by_class.mean(), "worst": by_class.min()}


def new_trainer(setting: Setting, prior: Tensor, **arguments: Any) -> transformers.Trainer:
    """`prior` holds the classes' frequencies in the training set."""

    def class_weighted(output: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        weights = prior**-setting.strength
        weights /= weights @ prior  # an example's weight is 1 on average
        return F.cross_entropy(output.logits, labels, weights.to(output.logits), reduction="none").mean()

    def logit_adjusted(output: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        return F.cross_entropy(output.logits + setting.strength * prior.log().to(output.logits), labels)

    if setting.method.startswith("per-class"):
        arguments["args"].max_grad_norm = 0  # its default, without the warning
        return PerClassTrainer(**arguments, oversample=setting.method != "per-class")
    if setting.method == "oversampling":
        return Oversampled(**arguments)
    losses = {"class weights": class_weighted, "logit-adjusted loss": logit_adjusted}
    return transformers.Trainer(**arguments, compute_loss_func=losses.get(setting.method))


def fine_tune(task: Task, setting: Setting, seed: int) -> dict[str, float]:
    """One run's scores, at the step with the best validation macro recall."""
    counts = np.bincount([example["labels"] for example in task.train])
    prior = counts / counts.sum()
    shifts = POST_HOC_STRENGTHS if setting.method == "post-hoc logit adjustment" else [0.0]

    def validate(prediction: Any) -> dict[str, float]:
        candidates = [
            recalls(prediction.predictions - shift * np.log(prior), prediction.label_ids) | {"shift": shift}
            for shift in shifts
        ]
        return max(candidates, key=lambda scores: scores["macro"])

    transformers.set_seed(seed)
    model = task.new_model()
    best = StopAtTheBest()
    with TemporaryDirectory() as output_folder:
        args = transformers.TrainingArguments(
            output_folder,
            learning_rate=setting.rate,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=task.evaluate_every // 2,
            max_steps=MOST_EVALUATIONS * task.evaluate_every,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            eval_strategy="steps",
            eval_steps=task.evaluate_every,
            save_strategy="no",
            bf16=torch.cuda.is_available(),  # a CPU without bf16 arithmetic is many times slower in it
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            disable_tqdm=True,
        )
        trainer = new_trainer(
            setting,
            torch.from_numpy(prior),
            model=model,
            args=args,
            train_dataset=task.train,
            eval_dataset=task.valid,
            data_collator=task.collator,
            compute_metrics=validate,
            callbacks=[best],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        model.load_state_dict(best.weights)
        test: Any = trainer.predict(task.test)  # type: ignore[arg-type]
    shift = best.metrics["eval_shift"]
    test_recalls = recalls(test.predictions - shift * np.log(prior), test.label_ids)
    return {
        "best_step": best.step,
        "last_step": trainer.state.global_step,
        "stopped_early": trainer.state.global_step < args.max_steps,
        "post_hoc_strength": shift,
        "valid": round(best.metrics["eval_macro"], 2),
        "valid_worst": round(best.metrics["eval_worst"], 2),
        "test": round(test_recalls["macro"], 2),
        "test_worst": round(test_recalls["worst"], 2),
    }


class Scores:
    """A CSV file with a row for each run. A run that it lacks is made by `run(setting, seed)`, and appended."""

    def __init__(self, path: Path, run: Callable[[Setting, int], dict[str, float]]) -> None:
        self.path = path
        self.run = run
        self.rows: dict[tuple[Any, ...], dict[str, Any]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            for row in pd.read_csv(path, converters={"rate": float}).to_dict("records"):
                self.rows[tuple(row[name] for name in (*Setting._fields, "seed"))] = row

    def of(self, setting: Setting, seeds: Sequence[int]) -> pd.DataFrame:
        for seed in seeds:
            if (*setting, seed) not in self.rows:
                row = setting._asdict() | {"seed": seed} | self.run(setting, seed)
                pd.DataFrame([row]).to_csv(self.path, mode="a", header=not self.rows, index=False)
                self.rows[(*setting, seed)] = row
                print(*(f"{name}={value}" for name, value in row.items()), flush=True)
        return pd.DataFrame([self.rows[(*setting, seed)] for seed in seeds])


def neighbours(setting: Setting) -> list[Setting]:
    settings = [setting._replace(rate=setting.rate * factor) for factor in (0.5, 2)]
    if setting.method in METHODS_WITH_A_STRENGTH:
        settings += [setting._replace(strength=setting.strength + change) for change in (-0.25, 0.25)]
    return [neighbour for neighbour in settings if neighbour.strength > 0]


def best_setting(scores: Scores, task: str, method: str) -> Setting:
    """Climbs until no neighbouring setting has a better mean validation score."""
    setting = Setting(task, method, FIRST_RATES[task])
    while True:
        candidates = [setting, *neighbours(setting)]
        best = max(candidates, key=lambda candidate: scores.of(candidate, SEARCH_SEEDS)["valid"].mean())
        if best == setting:
            return best
        setting = best


def results_table(scores: Scores, task: str) -> str:
    """The differences are paired by seed, and are from the rival with the best validation score."""
    runs = {method: scores.of(best_setting(scores, task, method), FRESH_SEEDS) for method in METHODS}
    best_rival = max(RIVALS, key=lambda method: runs[method]["valid"].mean())
    rows = []
    for method, frame in runs.items():
        differences = frame["test"] - runs[best_rival]["test"]
        margin = stats.t.ppf(0.975, len(differences) - 1) * differences.sem()
        cells = [method, f"{frame['rate'][0]:g}", f"{frame['best_step'].median():.0f}"]
        if not frame["stopped_early"].all():
            cells[-1] += " (still improving)"
        cells += [f"{frame[name].mean():.1f} ± {frame[name].std():.1f}" for name in ("valid", "test", "test_worst")]
        rows.append([*cells, f"{differences.mean():+.1f} ± {margin:.1f}"])
    header = ["method", "rate", "best step", "validation", "test", "worst class"]
    return markdown([*header, f"test − {best_rival}, with its 95% interval"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("DataFolder", type=Path, help="the folder with chemprot/, to which CIFAR-10 is downloaded")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="by default, both")
    default_scores = Path(__file__).parent / "scores/fine_tuning.csv"
    parser.add_argument("--scores", type=Path, default=default_scores, help="the CSV file that stores the runs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    def run(setting: Setting, seed: int) -> dict[str, float]:
        return fine_tune(TASKS[setting.task](arguments.DataFolder, seed), setting, seed)

    if "text" in arguments.tasks:
        TASKS["text"](arguments.DataFolder, 0)  # a missing file is refused now, and not hours later
    scores = Scores(arguments.scores, run)
    for task in arguments.tasks:
        print(f"\n{task}\n\n{results_table(scores, task)}", flush=True)


if __name__ == "__main__":
    main()
