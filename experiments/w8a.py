"""For --define: all of w8a, logistic regression without intercept, and how far that is from its optimum."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, special
from sklearn.datasets import load_svmlight_file
from torch import nn

import CodeBlocks


@cache
def rows_and_signs(folder: str) -> Any:
    return load_svmlight_file(Path(folder, "libsvm", "w8a"), n_features=300)


def splits(folder: str) -> dict[str, list[Any]]:
    x, signs = rows_and_signs(folder)
    examples = list(zip(x.astype(np.float32).toarray(), signs, strict=True))
    return {"train": examples, "test": examples[::100]}  # no test split is looked at


def logistic(spec: CodeBlocks.NetSpec) -> nn.Module:
    """Two logits from zero. Their difference is logistic regression, at twice the rate."""
    layer = nn.Linear(spec.shape[0], 2, bias=False)
    nn.init.zeros_(layer.weight)
    return nn.Sequential(layer)


def objective(folder: str, weights: np.ndarray) -> float:
    """The mean logistic loss, plus ‖w‖²/2n."""
    x, signs = rows_and_signs(folder)
    return float((np.logaddexp(0, -signs * (x @ weights)).sum() + weights @ weights / 2) / len(signs))


@cache
def optimum(folder: str) -> float:
    """By Newton's method."""
    x, signs = rows_and_signs(folder)
    weights = np.zeros(x.shape[1])
    gradient = np.ones(1)
    while np.linalg.norm(gradient) > 1e-8:
        wrong = special.expit(-signs * (x @ weights))
        gradient = weights - x.T @ (signs * wrong)
        curvature = (x.T @ sparse.diags(wrong * (1 - wrong)) @ x).toarray() + np.eye(len(weights))
        weights -= np.linalg.solve(curvature, gradient)
    return objective(folder, weights)


def gap(net: nn.Module) -> float:
    folder = os.environ["DataFolder"]  # noqa: SIM112
    negative, positive = next(net.parameters()).detach().cpu().double().numpy()  # the larger class comes first
    return objective(folder, positive - negative) - optimum(folder)


CodeBlocks.DATASETS["w8a"] = splits
CodeBlocks.NETS["Logistic"] = logistic
CodeBlocks.MEASURES["objective/gap"] = gap
