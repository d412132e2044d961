"""The report on runs with domains, and on their shifts."""

import shlex
import shutil

import numpy as np
import pytest
from report.test_figures import drawn, overlapping
from report.test_files import last_row_with, report, table
from report.test_numbers import only_problem
from synthetic_runs import write_domain_run, write_run, write_shift

from pcngd.report import load
from pcngd.report.comparisons import across
from pcngd.report.figures import FIGURES, render

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:matplotlib")  # of its old versions
TRAIN = ["photo", "art"]


def only_study(folder):
    (study,) = across(load(folder)).shifts
    return study


def test_a_rules_own_numbers_are_tuned_and_idle_on_other_rules(tmp_path):
    for algorithm in ("ERM", "IRM", "PCNSGD+O"):
        for params in ({"irm_weight": 1}, {"irm_weight": 50, "valid": 0.9}, {"group_by": "domain"}):
            write_domain_run(tmp_path, accuracies={"sketch": 0.5}, algorithm=algorithm, **params)
    write_domain_run(tmp_path, accuracies={"sketch": 0.5}, algorithm="IRM", irm_switch="reset", irm_warmup=0)
    assert {method.name: method.best.label for method in only_problem(tmp_path).methods} == {
        "ERM": "LR 0.1, BS 64",
        "IRM": "LR 0.1, BS 64, irm weight 50, irm warmup 500",
        "IRM, irm switch reset": "LR 0.1, BS 64, irm weight 100, irm warmup 0",
        "PCNSGD+O": "LR 0.1, BS 64",
        "PCNSGD+O, group by domain": "LR 0.1, BS 64",
    }
    panels = {axes.get_title(): axes for axes in drawn(tmp_path, "sweep").axes}
    assert [label.get_text() for label in panels["IRM"].get_xticklabels()] == ["1", "50", "100"]
    assert panels["IRM"].get_xlabel() == "irm weight" and "ERM" not in panels


def test_mean_and_worst_are_each_replicas_own_and_domains_keep_their_names(tmp_path):
    names = ["=cmd", "<i>猫"]
    for replica, values in enumerate([(0.2, 0.8), (0.9, 0.5)]):
        write_domain_run(tmp_path, replica, accuracies=dict(zip(names, values, strict=True)))
    report(tmp_path, "--figures", "none")
    (row,) = table(tmp_path, "summary.csv")
    assert [float(row[f"{name}_domain_accuracy"]) for name in ("mean", "worst")] == pytest.approx([0.6, 0.35])
    assert [(row["name"], row["side"], float(row["accuracy"])) for row in table(tmp_path, "domains.csv")] == [
        *(("domain photo", "train", 0.8), ("domain art", "train", 0.81)),
        *(("domain =cmd", "test", 0.55), ("domain <i>猫", "test", 0.65)),
    ]
    assert "<i>" not in (tmp_path / "report/index.html").read_text(encoding="utf-8")
    (axes,) = drawn(tmp_path, "domain_accuracy").axes
    assert [label.get_text() for label in axes.get_yticklabels()][2:4] == ["test: =cmd", "test: #3"]
    assert axes.lines[0].get_xdata() == pytest.approx([0.8, 0.81, 0.55, 0.65, 0.6, 0.35])
    ends = [axes.lines[0].get_ydata()[-1] for axes in drawn(tmp_path, "domain_curves").axes[1:]]
    assert ends == pytest.approx([0.6, 0.35])


def test_of_many_domains_the_hardest_are_drawn(tmp_path):
    write_domain_run(tmp_path, accuracies={f"ward {number}": 1 - number / 40 for number in range(40)})
    figure = drawn(tmp_path, "domain_accuracy")
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels[2:-2] == [f"test: ward {number}" for number in range(28, 40)]
    assert not overlapping(figure)


def test_a_run_without_a_last_test_domain_accuracy_is_listed(tmp_path):
    last_row_with("test/domain_accuracy", [None])(write_domain_run(tmp_path, accuracies={"sketch": 0.5}))
    assert "no test/mean_domain_accuracy" in load(tmp_path).left_out[0].cause


def test_only_the_oracle_selects_on_the_test_domains_and_it_is_labelled_everywhere(tmp_path, capsys, monkeypatch):
    for algorithm, gain in (("ERM", 0), ("IRM", 0.05)):
        for rate, valid, test in ((0.1, 0.9, 0.3), (0.2, 0.6, 0.7)):
            accuracies = {"sketch": test + gain, "cartoon": 0.5}
            write_domain_run(tmp_path, algorithm=algorithm, LR=rate, valid=valid - gain, accuracies=accuracies)
    write_shift(tmp_path, TRAIN, ["sketch", "cartoon"], 0.5, 0.1)
    for oracle, leader in ((False, ("ERM", 0.1)), (True, ("IRM", 0.2))):
        sweep = load(tmp_path, oracle=oracle)
        assert (sweep.problems[0].ranking[0].name, sweep.problems[0].ranking[0].best.tuned["LR"]) == leader
        report(tmp_path, "--figures", "none", *["--oracle"] * oracle)
        texts = [*capsys.readouterr(), (tmp_path / "report/index.html").read_text(encoding="utf-8")]
        for name in ("summary", "pairs", "classes", "domains", "shifts"):
            texts += [row["problem"] for row in table(tmp_path, f"{name}.csv")]
        assert {"oracle" in text.replace(tmp_path.name, "").lower() for text in texts} == {oracle}
    assert "ORACLE" in (tmp_path / "report/summary.tex").read_text()
    monkeypatch.setattr("pcngd.report.figures._encoded", lambda figure: {"label": figure.get_supxlabel()})
    for subject, name in ((sweep.problems[0], "domain_accuracy"), (across(sweep).shifts[0], "shift")):
        assert "ORACLE" in render(subject, name)["label"]
    assert not overlapping(drawn(tmp_path, "sweep", oracle=True))


def test_the_oracle_is_refused_without_domains_and_leaves_other_problems_alone(tmp_path, capsys):
    write_run(tmp_path, LR=0.1, valid=0.7, test=0.9)
    write_run(tmp_path, LR=0.2, valid=0.8, test=0.6)
    assert report(tmp_path, "--oracle") == 2
    assert "leave it out" in capsys.readouterr().err
    write_domain_run(tmp_path, accuracies={"sketch": 0.5})
    pooled = load(tmp_path, oracle=True).problems[0]
    assert (pooled.name, pooled.methods[0].best.tuned["LR"]) == ("Digits, imbalance 10, CNN", 0.2)


def test_a_shift_gives_each_method_one_point_from_its_own_test_domains(tmp_path):
    for algorithm, gain in (("ERM", 0), ("IRM", 0.1)):
        accuracies = {"a": 0.2 + gain, "b": 0.4 + gain, "c": 0.8 + gain}
        write_domain_run(tmp_path, algorithm=algorithm, accuracies=accuracies)
    write_domain_run(tmp_path, accuracies={"a": 0.25})
    write_shift(tmp_path, TRAIN[::-1], ["c", "b"], 0.52, 0.1)
    write_shift(tmp_path, TRAIN, ["b"], 0.48, 0.2)
    write_shift(tmp_path, TRAIN, ["a"], 0.9, 0.3)

    def lines(name, panel):
        return [sorted(line.get_xydata().round(9).tolist()) for line in FIGURES[name].draw(study).axes[panel].lines]

    study = only_study(tmp_path)
    erm, binned, irm, *_ = lines("shift", 0)
    assert (erm, binned) == ([[0.48, 0.4], [0.52, 0.6], [0.9, 0.25]], [[0.5, 0.5], [0.9, 0.25]])
    assert irm == [[0.48, 0.5], [0.52, 0.7], [0.9, 0.3]]
    assert lines("shift_worst", 1)[0] == [[0.1, 0.4], [0.2, 0.4], [0.3, 0.25]]
    report(tmp_path, "--figures", "none")
    row = next(row for row in table(tmp_path, "shifts.csv") if row["test_domains"] == "domains c + b")
    columns = ("diversity", "diversity_high", "correlation_low", "mean_domain_accuracy", "worst_domain_accuracy")
    assert [float(row[column]) for column in columns] == pytest.approx([0.52, 0.55, 0.08, 0.6, 0.4])


@pytest.mark.parametrize(
    ("changes", "state", "cause"),
    [
        *(
            (changes, "unused", "no run has")
            for changes in (
                *({"Dataset": "DomainFolder"}, {"data_name": "other"}, {"data_options": {"image_size": 32}}),
                *({"train_domains": ["photo"]}, {"test_domains": ["sketch", "cartoon"]}),
            )
        ),
        ({"format": 2}, "damaged", "format 2"),
        ({"correlation_interval": [0.5]}, "damaged", "correlation_interval"),
        ({"diversity_interval": [0, np.nan]}, "damaged", "diversity_interval"),
        ({"test_domains": []}, "damaged", "test_domains"),
        (None, "damaged", "it is damaged"),
    ],
)
def test_a_shift_file_that_gives_no_point_is_listed(tmp_path, capsys, changes, state, cause):
    write_domain_run(tmp_path, accuracies={"sketch": 0.5})
    path = write_shift(tmp_path, TRAIN, ["sketch"], 0.5, 0.1, **changes or {})
    if changes is None:
        path.write_text("{")
    report(tmp_path, "--figures", "none")
    (listed,), (row,) = table(tmp_path, "left_out.csv"), table(tmp_path, "shifts.csv")
    assert (listed["folder"], listed["state"], row["diversity"]) == ("shifts/0.json", state, "")
    assert cause in listed["cause"]
    assert "left out 1 shift file" in capsys.readouterr().err


def test_a_missing_shift_gets_its_command_and_other_features_are_another_study(tmp_path):
    sweep = tmp_path / "my sweep"
    for name in ("line art", "sketch"):
        write_domain_run(sweep, accuracies={name: 0.5}, Architecture="timm:net", image_size=32)
    assert shlex.split(only_study(tmp_path).splits[0].command) == [
        *("python", "-m", "pcngd", "shift", "PACS", "Data", "--train-domains", "photo,art"),
        *("--test-domains", "line art", "--image-size", "32", "--features", "timm:net", "--save", str(sweep)),
    ]
    for features, diversity in ((None, 0.9), ("timm:net", 0.6)):
        write_shift(sweep, TRAIN, ["sketch"], diversity, 0, features=features, data_options={"image_size": 32})
    found = [(one.splits[1].shift.diversity, one.splits[0].command) for one in across(load(tmp_path)).shifts]
    assert [(value, "--features" in command) for value, command in found] == [(0.9, False), (0.6, True)]


def test_with_a_blue_channel_a_shift_needs_the_very_same_lists(tmp_path):
    blue = {"Dataset": "ColoredMNIST", "data_options": {"blue": "spread"}}
    write_domain_run(
        tmp_path, train=["0.1"], accuracies={"0.5": 0.5, "0.9": 0.2}, Dataset="ColoredMNIST", blue="spread"
    )
    for test in (["0.5", "0.9"], ["0.9", "0.5"], ["0.5"]):
        write_shift(tmp_path, ["0.1"], test, 0.5, 0.1, **blue)
    assert [one.folder.name for one in across(load(tmp_path)).left_out] == ["1.json", "2.json"]


def test_many_splits_get_one_figure_each_and_a_report_without_them_leaves_nothing_stale(tmp_path, monkeypatch):
    monkeypatch.setattr("pcngd.report.command.MOST_PROBLEMS_IN_FULL", 1)
    monkeypatch.setattr("pcngd.report.figures._encoded", lambda figure: {"png": b"png", "pdf": b"pdf"})
    for name in "ab":
        write_domain_run(tmp_path, accuracies={name: 0.5})
        write_shift(tmp_path, TRAIN, [name], 0.5, 0.1)
    report(tmp_path)
    assert sorted(path.stem for path in tmp_path.rglob("*.pdf")) == ["domain_accuracy", "domain_accuracy", "shift"]
    for folder in tmp_path.glob("PACS*"):
        shutil.rmtree(folder)
    write_run(tmp_path)
    report(tmp_path, "--figures", "none")
    left = {path.stem for path in (tmp_path / "report").rglob("*.*")}
    assert left == {"index", "summary", "runs", "pairs", "classes", "left_out"}
    assert not {"rounds", "mean_domain_accuracy", "local_lr"} & set(table(tmp_path, "summary.csv")[0])
