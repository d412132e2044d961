"""The tables for a paper, as pdflatex sets them."""

import shutil
import subprocess

import pytest
from report.test_files import report, table
from synthetic_runs import write_domain_run, write_run

import CodeBlocks

NAME = r"[a_b] &50%#1 ${x} \input{y} ~^<|>-- é猫"
PAPER = r"""\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}
\begin{table}\input{report/%s}\caption{Results}\end{table}\end{document}"""


def typeset(folder, name):
    """The page's words. Nothing may stick out of the column."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex with booktabs, and pdftotext")
    (folder / "paper.tex").write_text(PAPER % name)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, "Overfull" in done.stdout) == (0, False), done.stdout
    text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, capture_output=True, text=True).stdout
    return " ".join(text.replace("±", " ±").split())


def test_the_summary_fits_a_column_and_sets_the_chosen_step_beside_the_last(tmp_path):
    for rule in ("SGD", "PCNSGD+O"):
        for replica, peak in enumerate((0.9, 0.94)):
            at_peak = {"valid/macro_recall": 1, "test/macro_recall": peak, "test/recall": [1, 0.5]}
            at_peak |= {"shifted/valid_macro_recall": 1, "shifted/test_macro_recall": 0.95}
            write_run(
                tmp_path, replica, algorithm=rule, imbalance=5, edit=lambda rows, new=at_peak: rows[2].update(new)
            )
    write_domain_run(tmp_path, accuracies={"sketch": 0.5, "cartoon": 0.7})
    report(tmp_path, "--figures", "none")
    text = typeset(tmp_path, "summary")
    assert "PCNSGD+O 0.1 92.0 ±2.0 50.0 ±0.0 80.0 ±0.0" in text
    assert "PCNSGD+O 0.1 95.0 ±0.0" in text.partition("after post-hoc logit adjustment")[2]
    assert "ERM 0.1 60.0 50.0 60.0" in text


def test_any_name_stays_text_beside_the_shot_groups(tmp_path):
    CodeBlocks.RULES[NAME] = CodeBlocks.RULES["SGD"]
    for rule in ("SGD", NAME):
        write_run(tmp_path, algorithm=rule, names="abc", imbalance=100, Dataset="Arrays", DataFolder="50%_#1.npz")
    report(tmp_path, "--figures", "none")
    text = typeset(tmp_path, "summary").replace(" ", "")
    for part in ("Many-shotMedium-shotFew-shot", "&50%#1", "${x}", "\\input{y}", "<|>--", "(U+732B)", "#1.npz"):
        assert part in text


def test_methods_stand_against_the_imbalance_ratios(tmp_path):
    for ratio, rule, score in ((100, "SGD", 0.6), (5, "SGD", 0.8), (100, "PCNSGD", 0.7)):
        write_run(tmp_path, algorithm=rule, imbalance=ratio, test=score)
    write_run(tmp_path, Architecture="Linear")
    report(tmp_path, "--figures", "none")
    rows = [(row["method"], row["imbalance_5"], row["imbalance_100"]) for row in table(tmp_path, "imbalance.csv")]
    assert rows == [("SGD", "0.8", "0.6"), ("PCNSGD", "", "0.7")]
    assert "Method 5 100 SGD 80.0 60.0 PCNSGD – 70.0" in typeset(tmp_path, "imbalance")
