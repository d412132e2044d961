"""What the report reads, refuses and writes."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import write_run

from pcngd.cli import main
from pcngd.report import load


def report(folder, *options):
    return main(["report", str(folder), "--jobs", "1", *options])


def table(folder, name):
    with (folder / "report" / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def blank_figures(monkeypatch):
    """For tests of which files are written: encoding them is most of the time."""
    monkeypatch.setattr("pcngd.report.figures._encoded", lambda figure: {"png": b"png", "pdf": b"pdf"})


def changed(name, change):
    return lambda run: (run / name).write_bytes(change((run / name).read_bytes()))


def updated(name, **values):
    return changed(name, lambda text: json.dumps(json.loads(text) | values).encode())


def last_row_with(key, value):
    def change(text):
        *lines, last = text.splitlines(keepends=True)
        return b"".join(lines) + json.dumps(json.loads(last) | {key: value}).encode() + b"\n"

    return changed("metrics.jsonl", change)


HARMS = [
    (updated("status.json", state="unfinished"), "unfinished", "resumes"),
    (updated("status.json", state="diverged", step=7), "diverged", "step 7"),
    (updated("status.json", state=[]), "damaged", "unknown state"),
    (updated("status.json", state=None), "damaged", "unknown state None"),
    (updated("status.json", step=None), "damaged", "its step is null"),
    (updated("config.json", format=2), "damaged", "it has format 2"),
    (updated("config.json", LR="fast"), "damaged", "LR: Input should be a valid number"),
    (updated("config.json", seed=None), "damaged", "config.json: seed"),
    (updated("config.json", classes=[1, 2]), "damaged", "config.json: classes"),
    (updated("config.json", class_counts=[5]), "damaged", "class_counts"),
    (changed("config.json", lambda text: text[:40]), "damaged", "config.json is damaged"),
    (changed("config.json", lambda text: b"[" * 10**5), "damaged", "recursion"),
    *((lambda run, name=name: (run / name).unlink(), "damaged", name) for name in ("config.json", "status.json")),
    (lambda run: (run / "metrics.jsonl").unlink(), "damaged", "it holds no measurement"),
    (updated("status.json", state="unfinished", finished={"step": 1}), "damaged", "'finished' lacks"),
    (changed("metrics.jsonl", lambda text: text[:-9]), "damaged", "holds steps 0 to 10, and the run ended at step 100"),
    (changed("metrics.jsonl", lambda text: b"\xff\0\n" + text), "damaged", "line 1 is not the next"),
    (changed("metrics.jsonl", lambda text: text + text), "damaged", "line 5 is not the next"),
    (changed("metrics.jsonl", lambda text: text.replace(b"test/loss", b"x")), "damaged", "test/loss is missing"),
    (last_row_with("test/recall", [0.5]), "damaged", "test/recall should be 2 numbers"),
    (last_row_with("grad/cosine", 3), "damaged", "grad/cosine"),
    (last_row_with("test/confusion", [[1, 2]]), "damaged", "test/confusion should be 2 by 2 numbers"),
    (last_row_with("test/accuracy", "high"), "damaged", "test/accuracy should be a number"),
    (last_row_with("test/accuracy", 50), "damaged", "test/accuracy should lie between 0 and 1"),
    (last_row_with("seconds", 10**400), "damaged", "seconds should be a number"),
    (last_row_with("valid/macro_recall", None), "damaged", "no valid/macro_recall"),
]


@pytest.mark.parametrize(("harm", "state", "cause"), HARMS, ids=[cause for *_, cause in HARMS])
def test_a_broken_run_is_listed_with_its_cause_and_not_averaged(tmp_path, harm, state, cause):
    write_run(tmp_path, 1, test=0.6)
    harm(write_run(tmp_path, 2, test=0.9))
    sweep = load(tmp_path)
    (listed,) = sweep.left_out
    assert (listed.folder.name, listed.state) == ("Sample2", state)
    assert cause in listed.cause
    assert sweep.problems[0].methods[0].best.by_seed("macro_recall") == {101: 0.6}


@pytest.mark.parametrize("name", ["weights.pt", "best.pt"])
def test_cut_weights_are_named_and_the_runs_scores_still_count(tmp_path, capsys, name):
    shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "runs")
    (weights,) = tmp_path.rglob("weights.pt")
    weights.with_name(name).write_bytes(weights.read_bytes()[:-30])
    report(tmp_path, "--figures", "none")
    assert f"{weights.with_name(name)} is cut short" in capsys.readouterr().err
    assert len(table(tmp_path, "runs.csv")) == 1


def test_a_folder_of_broken_runs_still_gets_a_page_that_lists_them(tmp_path, capsys):
    write_run(tmp_path, LR=1, state="diverged")
    (tmp_path / "Sample9").mkdir()
    assert report(tmp_path) == 0
    assert "left out 2 runs" in capsys.readouterr().err
    assert "it diverged at step 100" in (tmp_path / "report/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "."], "holds no runs"),
        (["report", "missing"], "is not a folder"),
        (["report", ".", "--threshold", "70"], "at most 1"),
        (["report", ".", "--width", "240"], "in inches"),
        (["report", ".", "--oracle", "--leave-one-out"], "give one"),
        (["report"], "FolderName"),
        (["reprot"], "Did you mean report?"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_report_that_cannot_be_written_gets_one_message(tmp_path, capsys):
    write_run(tmp_path)
    (tmp_path / "report").write_text("in the way")
    assert report(tmp_path) == 2
    assert capsys.readouterr().err.startswith("error: cannot write")


def test_linked_sweeps_are_read_once(tmp_path):
    write_run(tmp_path / "elsewhere")
    (tmp_path / "all").mkdir()
    for name, target in (("a", "elsewhere"), ("b", "elsewhere"), ("loop", "all")):
        (tmp_path / "all" / name).symlink_to(tmp_path / target)
    assert load(tmp_path / "all").finished == 1


def test_csv_files_hold_scipys_means_errors_and_intervals(tmp_path):
    results = {"SGD": [0.61, 0.66, 0.62], "PCNSGD": [0.7, 0.78, 0.69]}
    for algorithm, values in results.items():
        for replica, value in enumerate(values):
            write_run(tmp_path, replica, algorithm=algorithm, valid=value, test=value)
    report(tmp_path, "--figures", "none")
    found = {row["method"]: (row["macro_recall"], row["macro_recall_se"]) for row in table(tmp_path, "summary.csv")}
    for method, values in results.items():
        assert list(map(float, found[method])) == pytest.approx([np.mean(values), stats.sem(values)])
    pair = table(tmp_path, "pairs.csv")[0]
    expected = stats.ttest_rel(results[pair["first"]], results[pair["second"]]).confidence_interval()
    assert (float(pair["low"]), float(pair["high"])) == pytest.approx(tuple(expected))


def test_a_mean_over_only_some_replicas_says_so(tmp_path, capsys):
    for rate in (0.1, 0.2):
        for replica, auc in enumerate([0.6, None, 0.8]):
            last_row_with("test/macro_roc_auc", auc)(write_run(tmp_path, replica, LR=rate))
    report(tmp_path, "--figures", "none")
    rows = table(tmp_path, "summary.csv")
    assert [(row["replicas"], row["macro_roc_auc"]) for row in rows] == [("3", "0.7")] * 2
    for text in (*(row["cautions"] for row in rows), capsys.readouterr().err):
        assert "test/macro_roc_auc is over only 2 of 3 replicas" in text
    assert "70.0 ± 10.0 (2 of 3)" in (tmp_path / "report/index.html").read_text(encoding="utf-8")


def test_no_csv_cell_is_a_formula_and_class_names_survive(tmp_path):
    names = ["007", 'a,"b"\nc', "猫", "=1+1"]
    write_run(tmp_path / "=SUM(A1)", names=names)
    write_run(tmp_path / "@cmd", state="diverged")
    report(tmp_path, "--figures", "none")
    assert [row["name"] for row in table(tmp_path, "classes.csv")] == [f"class {name}" for name in names]
    for path in (tmp_path / "report").glob("*.csv"):
        assert path.read_bytes().startswith(b"\xef\xbb\xbf")
        assert not [cell for row in table(tmp_path, path.name) for cell in row.values() if cell.startswith(("=", "@"))]


def test_a_second_report_removes_its_stale_figures_and_keeps_other_files(tmp_path, blank_figures):
    write_run(tmp_path, imbalance=7)
    report(tmp_path, "--figures", "overview")
    (tmp_path / "report/figures/mine.png").write_text("keep")
    shutil.rmtree(tmp_path / "Digits_imbalance-7")
    write_run(tmp_path, imbalance=60)
    report(tmp_path, "--figures", "overview")
    left = {path.name for path in (tmp_path / "report/figures").rglob("*")}
    assert left == {"mine.png", "digits-imbalance-60-cnn", "overview.png", "overview.pdf"}


@pytest.mark.parametrize("limit", ["MOST_PROBLEMS_IN_FULL", "MOST_METHODS_IN_FULL"])
def test_beyond_a_limit_problems_get_their_overview_only(tmp_path, blank_figures, monkeypatch, capsys, limit):
    monkeypatch.setattr(f"pcngd.report.command.{limit}", 1)
    write_run(tmp_path, imbalance=7)
    write_run(tmp_path, imbalance=60)
    report(tmp_path)
    assert [path.name for path in tmp_path.rglob("*.pdf")] == ["overview.pdf"] * 2
    assert "--figures all" in capsys.readouterr().err


def test_report_of_real_runs_on_clients_and_on_domains_agrees_with_their_own_measures(tmp_path):
    import MainBlock

    inputs, places = np.random.default_rng(0).normal(size=(240, 3)), np.arange(240)
    arrays = {"x": inputs, "y": (inputs[:, 0] > 0).astype(int), "domain": np.array(list("abc"))[places % 3]}
    np.savez(tmp_path / "d.npz", **{f"{key}_{split}": arrays[key] for key in arrays for split in ("train", "test")})
    runs = {
        "--algorithm LocalSGD --clients 3 --local-steps 2": ("bytes_up", "comm/bytes_up"),
        "--algorithm IRM --train-domains a,b": ("worst_domain_accuracy", "test/domain_accuracy"),
    }
    for options, (column, key) in runs.items():
        folder, rest = tmp_path / column, f"0.1 8 0 0 --steps 4 --measurements 1 --seed 1 --wandb off {options}"
        assert MainBlock.main(["1", str(folder), "Arrays", "Linear", str(tmp_path / "d.npz"), *rest.split()]) == 0
        report(folder, "--figures", "none")
        last = json.loads(next(folder.rglob("metrics.jsonl")).read_text().splitlines()[-1])
        assert float(table(folder, "summary.csv")[0][column]) == pytest.approx(np.min(last[key]))


def test_report_of_a_real_run_agrees_with_the_runs_own_measures_and_loads_no_torch(tmp_path):
    import MainBlock

    options = "Digits Linear . 0.1 64 0 0 --algorithm SGD --imbalance 10 --steps 30 --measurements 5 --seed 1"
    assert MainBlock.main(["1", str(tmp_path), *options.split(), "--tau-threshold", "0.3", "--wandb", "off"]) == 0
    script = "import sys; from pcngd.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "report", tmp_path, "--figures", "overview"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    rows = [json.loads(line) for line in next(tmp_path.rglob("metrics.jsonl")).read_text().splitlines()]
    (summary,) = table(tmp_path, "summary.csv")
    for column, key in {
        "macro_recall": "test/macro_recall",
        "tau_median": "test/tau",
        "recall_drop": "test/minority_recall_drop",
        "loss_rise": "train/minority_loss_rise",
        "loss_rise_steps": "train/minority_loss_rise_steps",
        "examples": "examples",
    }.items():
        assert float(summary[column]) == pytest.approx(rows[-1][key])
    (run,) = load(tmp_path).problems[0].methods[0].best.runs
    assert run.metrics.details[len(rows) - 1]["test/confusion"].tolist() == rows[-1]["test/confusion"]
    assert run.metrics.curves["grad/cosine[0]"].tolist() == [row["grad/cosine"][0] for row in rows]
