"""A run's measurements, against scikit-learn and plain autograd."""

import naive
import numpy as np
import pytest
import runs
import torch
from algorithms.test_rules import Dropping, whole_classes
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch.nn import functional as F

import CodeBlocks
from pcngd.measures import class_gradients
from pcngd.measures.measurer import log_spaced
from pcngd.scores import Outcomes
from pcngd.store import dynamics


def cosines(rows):
    return metrics.pairwise.cosine_similarity(torch.stack(rows).detach())


def test_every_measure_equals_its_definition(tmp_path):
    data = runs.save_arrays(tmp_path / "data.npz", [40, 20, 9], test=15)
    arrays = dict(np.load(tmp_path / "data.npz"))
    np.savez(tmp_path / "data.npz", **arrays, x_valid=arrays["x_train"][::2], y_valid=arrays["y_train"][::2])
    settings = {**data, "algorithm": "PCNSGD+R", "precision": "fp64", "BS": 23, "measure_every": 1}
    start, before = (runs.weights(runs.run(tmp_path / "out", steps=steps, **settings)) for steps in (0, 2))
    folder = runs.run(tmp_path / "out", steps=3, **settings)
    model, (*_, earlier, row), now = CodeBlocks.load_net(folder), runs.metrics(folder), runs.weights(folder)

    for split in ("train", "test"):
        logits, y = model(torch.tensor(arrays[f"x_{split}"])).detach(), arrays[f"y_{split}"]
        losses, guesses = F.cross_entropy(logits, torch.tensor(y), reduction="none").numpy(), logits.argmax(1)
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(y, guesses)
        expected = {
            "loss": [losses[y == k].mean() for k in range(3)],
            "precision": precision,
            "recall": recall,
            "f1": f1,
        }
        expected["accuracy"] = metrics.accuracy_score(y, guesses)
        expected["macro_recall"] = metrics.balanced_accuracy_score(y, guesses)
        expected["confusion"] = metrics.confusion_matrix(y, guesses)
        for key, value in expected.items():
            np.testing.assert_allclose(row[f"{split}/{key}"], value, rtol=1e-10)
    assert row["test/macro_roc_auc"] == pytest.approx(metrics.roc_auc_score(y, logits.softmax(1), multi_class="ovr"))
    assert row["test/macro_average_precision"] == pytest.approx(metrics.average_precision_score(y, logits.softmax(1)))

    classes = whole_classes(tmp_path)
    means = [naive.summed_gradient(model, x, y) / len(y) for x, y in classes]
    np.testing.assert_allclose(row["grad/norm"], [mean.norm() for mean in means], rtol=1e-10)
    np.testing.assert_allclose(row["grad/cosine"], cosines(means), atol=1e-10)
    np.testing.assert_allclose(row["features/cosine"], cosines([model.layers[:-1](x).mean(0) for x, _ in classes]))
    np.testing.assert_allclose(earlier["grad/projection"], row["rule/projection"])
    assert (row["epoch"], row["examples"]) == (1, 69)
    assert row["weights/step_norm"] == pytest.approx(float((now - before).norm()))
    assert row["weights/distance"] == pytest.approx(float((now - start).norm()))
    overlaps = [row["weights/overlap_initial"], row["weights/overlap_previous"]]
    np.testing.assert_allclose(overlaps, cosines([now, start, before])[0, 1:], rtol=1e-10)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), max_size=30))
def test_ranking_scores_equal_scikit_learns_on_ties(examples):
    y, score = np.array([(True, 2), (False, 2), *examples]).T
    outcomes = Outcomes(3, y, y, y, np.stack([-score, score, score], 1).astype(float))
    found = {name: entry.of(outcomes) for name, entry in CodeBlocks.SCORES.items()}
    assert found["average_precision"][1] == pytest.approx(metrics.average_precision_score(y, score))
    assert found["macro_roc_auc"] == pytest.approx(metrics.roc_auc_score(y, score))
    assert np.isnan(found["roc_auc"][2])


@pytest.mark.parametrize("rule", ["SGD", "PCNGD", "PCNSGD+R"])
def test_measuring_never_changes_the_weights(tmp_path, monkeypatch, rule):
    monkeypatch.setitem(CodeBlocks.NETS, "Dropping", Dropping)
    settings = {"Architecture": "Dropping", "DP": 0.4, "algorithm": rule, "steps": 6, "augment": True, "majority": 20}
    often = runs.run(tmp_path / "often", measure_every=1, **settings)
    never = runs.run(tmp_path / "never", measurements=0, gradient_sample=0, **settings)
    assert torch.equal(runs.weights(often), runs.weights(never))


def test_past_the_memory_budget_cosines_are_null_with_a_notice_and_norms_remain(tmp_path, monkeypatch, capsys):
    (full,) = runs.metrics(runs.run(tmp_path / "full", steps=0))
    monkeypatch.setattr(class_gradients, "MOST_NUMBERS", 1000)
    (lean,) = runs.metrics(runs.run(tmp_path / "lean", steps=0))
    assert lean["grad/cosine"] is None and "grad/cosine" in capsys.readouterr().err
    assert lean["grad/norm"] == pytest.approx(full["grad/norm"], rel=1e-4)


def test_a_gradient_sample_keeps_small_classes_whole_and_is_stated(tmp_path, capsys):
    folder = runs.run(tmp_path, steps=0, classes="0,1,2", imbalance=10, gradient_sample=61)
    assert runs.config(folder)["gradient_examples"] == [25, 25, 11] and "use 61 of" in capsys.readouterr().err


@given(st.integers(0, 60), st.integers(0, 10**6))
def test_there_are_as_many_log_spaced_steps_as_were_asked_for_or_fit(count, budget):
    steps = log_spaced(count, budget)
    assert len(steps) == min(count, max(0, budget - 1)) and all(0 < step < budget for step in steps)


def test_log_spacing_is_even_in_the_logarithm():
    assert log_spaced(4, 10_000) == {1, 10, 100, 1000}


def test_the_drop_and_tau_of_a_known_curve():
    steps, recall = [0, 1, 2, 5, 10, 20], [0.5, 0.5, 0.25, 0.0, 0.5, 0.9]
    assert dynamics.setback(steps, recall, higher_is_better=True) == dynamics.Setback(0.5, 9, True)
    assert dynamics.setback(steps, recall, higher_is_better=False) == dynamics.Setback(0.4, 10, False)
    assert dynamics.setback(steps, sorted(recall), higher_is_better=True) == dynamics.Setback(0, 0, True)
    assert [dynamics.tau(steps, recall, threshold) for threshold in (0.5, 0.6, 0.95)] == [0, 20, None]
    assert dynamics.rarest([9, 2, 2, 5]) == 2


def test_the_authors_further_measures_and_the_shifted_scores_equal_plain_computations(tmp_path):
    from sklearn.metrics import precision_recall_curve, recall_score

    options = {"algorithm": "SGD", "classes": "3,8", "imbalance": 10, "precision": "fp64", "measure_every": 2}
    early = runs.weights(runs.run(tmp_path, steps=2, **options))
    folder = runs.run(tmp_path, steps=6, **options)
    row, net, now = runs.metrics(folder)[-1], CodeBlocks.load_net(folder), runs.weights(folder)
    splits = runs.trainer_on("cpu", seed=0, **runs.POSITIONAL | options).splits
    (x, y), valid, test = (splits[name].take(range(len(splits[name]))) for name in splits)

    gradient = naive.summed_gradient(net, x, y) / len(y)
    by_layer = [float(part.norm()) for part in gradient.split([65 * 32, 33 * 32, 33 * 2])]
    assert row["grad/layer_norms"] == pytest.approx(by_layer) and row["grad/total_norm"] == pytest.approx(
        gradient.norm()
    )
    assert row["features/norm"] == pytest.approx([net.layers[:-1](x[y == n]).mean(0).norm().item() for n in (0, 1)])
    assert row["weights/norm"] == pytest.approx(now.norm()) and row["weights/overlap_steps"] == [0, 2, 4]
    assert row["weights/overlaps"][1] == pytest.approx(torch.cosine_similarity(now, early, 0))
    limit = row["weights/histogram_limit"]
    assert row["weights/histogram"] == np.histogram(now, 32, (-limit, limit))[0].tolist()

    def shifted(split, tau):
        predicted = (net(split[0]) - tau * (y.bincount() / len(y)).log()).argmax(1)
        return recall_score(split[1], predicted, average="macro")

    assert row["shifted/valid_macro_recall"] == pytest.approx(max(shifted(valid, n / 8) for n in range(-8, 33)))
    assert (
        row["shifted/test_macro_recall"] == pytest.approx(shifted(test, row["shifted/tau"])) != row["test/macro_recall"]
    )
    precision, recall, _ = precision_recall_curve(test[1], net(test[0]).diff().detach())
    expected = [precision[recall >= level / 100 - 1e-9][-1] for level in range(1, 101)]
    assert row["test/precision_at_recall"][1:] == pytest.approx(expected)
