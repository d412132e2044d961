"""The two problems of the fine-tuning trial: long-tailed CIFAR-10 with ResNet-18, and ChemProt with MiniLM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from benchmarks.pretrained import IMAGE_SIDE, pretrained_resnet
from pcngd.data.cifar import read_cifar10
from pcngd.data.source import Examples

CLASSES = 10
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
TRAINING_IMAGES = np.geomspace(1000, 10, CLASSES).round().astype(int)  # these three are for each class
VALIDATION_IMAGES = 100
TEST_IMAGES = 200
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256

Split = list[dict[str, Any]]  # examples as `Trainer` takes them, each with its "labels"


@dataclass(frozen=True)
class Task:
    train: Split
    valid: Split
    test: Split
    new_model: Callable[[], nn.Module]
    collator: Callable[[Split], Any]
    evaluate_every: int  # steps; about an epoch


def images(folder: Path, seed: int) -> Task:
    """CIFAR-10 at an imbalance of 100. The seed chooses the training and validation images from the training set."""
    source = read_cifar10(cast(Any, SimpleNamespace(DataFolder=str(folder))))
    assert source.test is not None
    rng = np.random.default_rng(seed)
    members = [rng.permutation(rows) for rows in source.train.by_class(CLASSES)]
    train = _image_split(source.train, [rows[:count] for rows, count in zip(members, TRAINING_IMAGES, strict=True)])
    valid = _image_split(source.train, [rows[-VALIDATION_IMAGES:] for rows in members])
    test = _image_split(source.test, [rows[:TEST_IMAGES] for rows in source.test.by_class(CLASSES)])
    return Task(train, valid, test, partial(pretrained_resnet, CLASSES), transformers.default_data_collator, 60)


def text(folder: Path, seed: int) -> Task:
    """ChemProt's ten largest classes, in its published splits. The other three have almost no test examples."""
    paths = [folder / "chemprot" / f"{name}.csv" for name in ("train", "val", "test")]
    for path in paths:
        if not path.is_file():
            raise SystemExit(f"{path} is missing; save that split of ChemProt there, with the columns text and label.")
    tables = [pd.read_csv(path) for path in paths]
    class_names = list(tables[0]["label"].value_counts().index[:CLASSES])
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    train, valid, test = (_text_split(table, class_names, tokenizer) for table in tables)
    new_model = partial(transformers.AutoModelForSequenceClassification.from_pretrained, TEXT_MODEL, num_labels=CLASSES)
    return Task(train, valid, test, new_model, transformers.DataCollatorWithPadding(tokenizer), 100)


TASKS: dict[str, Callable[[Path, int], Task]] = {"images": images, "text": text}


def _image_split(examples: Examples, rows_by_class: list[np.ndarray]) -> Split:
    chosen = examples.pick(np.concatenate(rows_by_class))
    pixels = F.interpolate(torch.from_numpy(chosen.inputs[chosen.rows]) / 255, IMAGE_SIDE, mode="bilinear")
    pixels = (pixels - IMAGENET_MEAN) / IMAGENET_STD
    return [{"pixel_values": image, "labels": int(label)} for image, label in zip(pixels, chosen.labels, strict=True)]


def _text_split(table: pd.DataFrame, class_names: list[str], tokenizer: Any) -> Split:
    table = table[table["label"].isin(class_names)]
    tokens = tokenizer(list(table["text"]), truncation=True, max_length=MOST_TOKENS)["input_ids"]
    labels = map(class_names.index, table["label"])
    return [{"input_ids": ids, "labels": label} for ids, label in zip(tokens, labels, strict=True)]
