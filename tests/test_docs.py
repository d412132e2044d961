"""The docs' Python examples run, and their links lead somewhere."""

import re
import runpy
import subprocess
import sys

import pytest
import runs

import MainBlock
from docs import options

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_in_an_empty_folder(page, tmp_path, monkeypatch):
    if page.name == "report.md":  # it begins with a sweep's results
        for rule in ("SGD", "PCNSGD+O"):
            assert MainBlock.main(runs.arguments(tmp_path / "Results", algorithm=rule, steps=2)) == 0
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    done = subprocess.run([sys.executable, "-c", examples(page)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_options_page_is_what_the_code_declares():
    assert options.PAGE.read_text(encoding="utf-8") == options.page(), "run `python -m docs.options`"


@pytest.mark.parametrize(
    ("script", "page"), [("class", "results"), ("client", "results-clients"), ("domain", "results-domains")]
)
def test_a_results_page_has_the_tables_of_the_stored_scores_row_for_row(script, page, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--figures", str(tmp_path)])
    runpy.run_path(runs.ROOT / "experiments" / f"{script}_results.py", run_name="__main__")
    text = (runs.ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    tables = capsys.readouterr().out.strip().split("\n\n")
    assert len(tables) >= 3 and [table for table in tables if table not in text.split("\n\n")] == []
    drawn = [figure.name for figure in tmp_path.iterdir()]
    assert drawn and [name for name in drawn if f"(figures/{name})" not in text] == []
