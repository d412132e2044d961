"""The docs' Python examples run, and their links lead somewhere."""

import re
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
def test_a_results_page_has_the_means_of_the_stored_scores(script, page, tmp_path):
    command = [sys.executable, "-m", f"experiments.{script}_results", "--figures", tmp_path]
    tables = subprocess.check_output(command, cwd=runs.ROOT, encoding="utf-8")
    text = (runs.ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").replace("**", "")
    means = re.findall(r"[\d.]+ ± [\d.]+", tables)
    assert means and [mean for mean in means if mean not in text] == []
    drawn = [figure.name for figure in tmp_path.iterdir()]
    assert drawn and [name for name in drawn if f"(figures/{name})" not in text] == []
