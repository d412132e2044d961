"""The fine-tuning trial's search and scoring, without its data and models."""

from math import log2

import pytest
import torch
from tiny_models import padded
from transformers.modeling_outputs import SequenceClassifierOutput

from experiments import fine_tuning
from experiments.fine_tuning_tasks import Task


def test_the_search_follows_validation_scores_alone_and_resumes(tmp_path):
    made = []

    def run(setting, seed):
        made.append((setting, seed))
        valid = 50 - abs(log2(setting.rate / 8e-4)) - abs(setting.strength - 1.5)
        return {"valid": valid, "test": -valid}

    for _ in range(2):
        best = fine_tuning.best_setting(fine_tuning.Scores(tmp_path / "runs.csv", run), "text", "logit-adjusted loss")
        assert (best.rate, best.strength) == (8e-4, 1.5) and len(made) == len(set(made))
    assert {(16e-4, 1.5), (8e-4, 1.75)} <= {(setting.rate, setting.strength) for setting, _ in made}


class Biased(torch.nn.Module):
    """Its logits separate the two classes, but always favour the first."""

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([2.0, 0.0]))

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.bias + input_ids * torch.tensor([0.0, 1.0])
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss, logits)


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize(("method", "score", "strength"), [("plain", 50, 0), ("post-hoc logit adjustment", 100, 0.5)])
def test_a_run_stops_when_it_no_longer_improves_and_is_tested_as_it_was_validated(method, score, strength):
    examples = [{"input_ids": [label], "labels": label} for label in [0] * 9 + [1]]
    collator = lambda rows: padded([row | {"label": row["labels"]} for row in rows])  # noqa: E731
    task = Task(examples, examples, examples, Biased, collator, evaluate_every=1)
    scores = fine_tuning.fine_tune(task, fine_tuning.Setting("text", method, rate=0), seed=0)
    assert (scores["valid"], scores["test"], scores["post_hoc_strength"]) == (score, score, strength)
    assert (scores["best_step"], scores["last_step"]) == (1, 1 + fine_tuning.PATIENCE)
