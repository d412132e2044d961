"""What `predict` makes of new rows and of a network's scores."""

import io
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from runs import arguments, metrics, only_run
from scipy.special import softmax
from sklearn.metrics import precision_score, recall_score
from small_tables import HEADER, ROWS, rewritten, saved, text

import MainBlock
from pcngd.cli.predict import command
from pcngd.errors import BadInput

MEANS, SHARES = np.array([[0, 0], [2, 0], [0, 2]]), np.array([0.85, 0.1, 0.05])


def train(folder, data, **settings):
    settings = {"Dataset": "Table", "DataFolder": data, "Architecture": "Linear", "steps": 1, **settings}
    assert MainBlock.main(arguments(folder / "runs", **settings)) == 0
    return only_run(folder / "runs")


@pytest.fixture
def predict(capsys):
    def predict(*words):
        capsys.readouterr()
        command(list(map(str, words)))
        printed = capsys.readouterr()
        return pd.read_csv(io.StringIO(printed.out)), printed.err

    return predict


def gaussians(folder, classes):
    """Returns the validation rows."""
    random = np.random.default_rng(0)
    for split in ("train", "test", "val"):
        labels = np.repeat(np.arange(classes), (SHARES[:classes] * 3000).astype(int))
        table = pd.DataFrame(MEANS[labels] + random.normal(size=(len(labels), 2)), columns=["a", "b"]).assign(y=labels)
        table.to_csv(folder / f"{split}.csv", index=False)
    return table


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """A run that was best before its end, its validation file, and that file's labels."""
    folder = tmp_path_factory.mktemp("two")
    labels = gaussians(folder, 2).y
    run = train(folder, folder, algorithm="PCNSGD+O", LR=1, steps=40, measurements=None, measure_every=4)
    recalls = [row["valid/macro_recall"] for row in metrics(run)]
    assert max(recalls) > recalls[-1]
    return run, folder / "val.csv", labels


@pytest.mark.parametrize(
    "settings",
    [{"algorithm": "PCNSGD+O"}, {"algorithm": "SGD"}, {"algorithm": "SGD", "loss": "balanced-softmax"}],
    ids=str,
)
def test_corrected_probabilities_are_those_of_bayes_rule(tmp_path, predict, settings):
    table = gaussians(tmp_path, 3)
    run = train(tmp_path, tmp_path, steps=400, LR=0.5, BS=256, schedule="cosine", **settings)
    likelihoods = -((table[["a", "b"]].to_numpy()[:, None] - MEANS) ** 2).sum(2) / 2
    for listed, shares in (("train", SHARES), ("1,1,2", np.array([0.25, 0.25, 0.5]))):
        corrected = predict(run, tmp_path / "val.csv", "--frequencies", listed)[0].iloc[:, 3:].to_numpy()
        assert np.abs(corrected - softmax(likelihoods + np.log(shares), 1)).mean() < 0.02
    with pytest.raises(BadInput, match="a threshold is for two classes"):
        predict(run, tmp_path / "val.csv", "--threshold", 0.3)


def test_the_best_weights_give_the_best_validation_recall(two, predict, tmp_path):
    run, path, labels = two
    recalls = [row["valid/macro_recall"] for row in metrics(run)]
    for which, expected in (("best", max(recalls)), ("last", recalls[-1])):
        predicted = predict(run, path, "--weights", which)[0]["class"]
        assert recall_score(labels, predicted, average="macro") == pytest.approx(expected)
    (shutil.copytree(run, tmp_path / "old") / "best.pt").unlink()
    with pytest.raises(BadInput, match=r"has no best\.pt from then; take its last weights"):
        predict(tmp_path / "old", path, "--weights", "best")


@pytest.mark.parametrize("more", [[], ["--weights", "best"], ["--frequencies", "train"]], ids=str)
def test_a_chosen_threshold_is_the_best_that_reaches_the_goal(two, predict, more):
    run, path, labels = two
    rows, said = predict(run, path, "--recall", 0.9, *more)
    assert recall_score(labels, rows["class"]) == pytest.approx(0.9)
    threshold = re.search(r"threshold is (\S+)\.", said)[1]
    assert predict(run, path, "--threshold", threshold, *more)[0].equals(rows)
    assert rows["class"].eq(rows["p(1)"] >= float(threshold)).all()
    rows = predict(run, path, "--precision", 0.8, *more)[0]
    found = labels[rows["p(1)"].sort_values(ascending=False).index].cumsum().to_numpy()
    assert precision_score(labels, rows["class"]) >= 0.8
    assert (labels & rows["class"]).sum() == found[found >= 0.8 * np.arange(1, len(found) + 1)].max()


def test_a_precision_out_of_reach_is_refused_with_one_in_reach(tmp_path, predict):
    path = saved(tmp_path, "x,y\n" + "1,0\n1,0\n1,1\n" * 10)
    run = train(tmp_path, path)
    with pytest.raises(BadInput, match=r"--precision 0\.333\."):
        predict(run, path, "--precision", 0.9)
    assert predict(run, path, "--precision", 0.333)[0]["class"].all()


def test_a_run_without_validation_data_is_told_how_to_get_some(tmp_path, predict):
    path = saved(tmp_path, text())
    with pytest.raises(BadInput, match="--valid-from train"):
        predict(train(tmp_path / "a", path, valid_from="none"), path, "--recall", 1)
    assert "recall 100.0%" in predict(train(tmp_path / "b", path, valid_from="train"), path, "--recall", 1)[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--recall 90", "at most 1"),
        ("--frequencies 1", "one number for each"),
        ("--recall 1 --threshold 1", "not allowed"),
    ],
)
def test_a_bad_option_is_refused(two, predict, options, cause):
    with pytest.raises(BadInput, match=cause):
        predict(*two[:2], *options.split())


def test_equal_values_match_and_unseen_ones_are_counted(tmp_path, predict):
    rows = "".join(f"{11 + n % 2},{n % 3 == 0},{n}.5,{n % 2}\n" for n in range(30))
    run = train(tmp_path, saved(tmp_path, "branch,member,x,y\n" + rows), text_columns="branch", keep_columns="branch")
    new = saved(tmp_path, "branch,member,x\n11,False,1\n11.0,0,1\n011,0,1\n13,maybe,\n")
    rows, said = predict(run, new)
    assert rows["p(1)"][0] == rows["p(1)"][1] != rows["p(1)"][2]
    assert "2 in 'branch', 1 in 'member', 1 in 'x'" in said


def test_unseen_libsvm_features_are_counted(tmp_path, predict):
    run = train(tmp_path, saved(tmp_path, "".join(f"{n % 2} 1:{n} 3:1\n" for n in range(20))))
    assert "2 of 3 rows have features" in predict(run, saved(tmp_path, "1:1\n2:1 9:1\n4:1\n"))[1]


def test_predict_takes_the_options_that_its_refusals_give(tmp_path, predict):
    run = train(tmp_path, saved(tmp_path, text()))
    expected = predict(run, saved(tmp_path, "amount,city,day,size\n1.25,Rome,2024-03-02,1\n"))[0]
    new, options = saved(tmp_path, "amount;city;day;size\n1,250;Rome;02.03.2024;1\n"), []
    for option in ("--decimal comma", "--dates day-first"):
        with pytest.raises(BadInput, match=option):
            predict(run, new, *options)
        options += option.split()
    assert predict(run, new, *options)[0].equals(expected)
    with pytest.raises(BadInput, match=r"correct or empty the cell\.$"):
        predict(run, saved(tmp_path, "amount,city,day,size\nmuch,Rome,2024-03-02,1\n"))


def test_new_amounts_may_lack_the_currency_but_not_have_another(tmp_path, predict):
    run = train(tmp_path, saved(tmp_path, rewritten("amount", "${}".format)))
    assert predict(run, tmp_path / "table.csv")[0].equals(predict(run, saved(tmp_path, text()))[0])
    with pytest.raises(BadInput, match=r"should have the unit '\$'"):
        predict(run, saved(tmp_path, rewritten("amount", "£{}".format)))


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": text(), "test.csv": text([row[:4] for row in ROWS[:7]], HEADER[:4])},
        {"train.csv": text(), "test.csv": text([[*row[:4], "?"] for row in ROWS[:7]])},
        {"train.txt": "".join(f"{n % 2} 1:{n}\n" for n in range(40)), "test.txt": "1:3\n" * 7},
    ],
    ids=["no column", "only gaps", "LIBSVM"],
)
def test_a_run_ends_with_the_command_for_a_test_file_without_labels(tmp_path, capsys, predict, files):
    run = train(tmp_path, saved(tmp_path, files))
    printed = capsys.readouterr()
    assert "has no labels" in printed.err
    assert sum(json.loads((run / "config.json").read_text())["class_counts"]) == 24
    assert len(predict(*shlex.split(printed.out.splitlines()[-1].partition(" -m pcngd predict ")[2]))[0]) == 7
