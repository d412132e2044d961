"""The page, in a real browser."""

import shutil

import pytest
from synthetic_runs import write_client_run, write_domain_run, write_run, write_shift

from pcngd.cli import main
from pcngd.report.figures import CLASS_FIGURES

NAMES = ["猫 & $x$", "</td><script>document.title='ran'</script><img src=x>"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def with_auc(rows):
        rows[-1] |= {"test/macro_roc_auc": 0.9, "test/macro_average_precision": None}

    folder = tmp_path_factory.mktemp("sweep")
    for replica, (plain, normalised) in enumerate([(0.6, 0.8), (0.62, 0.84), (0.64, 0.88)]):
        write_run(folder, replica, names=NAMES, valid=plain, test=plain)
        write_run(folder, replica, names=NAMES, valid=normalised, test=normalised, algorithm="PCNSGD", edit=with_auc)
    write_run(folder, names=NAMES, LR=10, state="diverged")
    assert main(["report", str(folder), "--jobs", "2"]) == 0
    return folder / "report"


@pytest.fixture(scope="module")
def opened(browser, report, tmp_path_factory):
    """A lone copy of the page, offline, with all that it asked for and complained of."""
    copy = tmp_path_factory.mktemp("alone") / "index.html"
    shutil.copy(report / "index.html", copy)
    page, events = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: request.url == copy.as_uri() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(copy.as_uri())
    return page, events


@pytest.fixture
def page(opened):
    return opened[0]


def test_page_alone_shows_every_figure_and_asks_for_nothing(opened):
    page, events = opened
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (
        len(CLASS_FIGURES) - 1
    )  # no precisions
    assert events == []


def test_every_link_leads_to_a_file_or_a_place_on_the_page(page, report):
    links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    written = {path.relative_to(report).as_posix() for path in report.rglob("*.*")}
    assert set(links) == written - {"index.html"} | {"#left-out"}
    assert "it diverged at step 100" in page.inner_text("#left-out")


def test_class_names_stay_text(page):
    page.click("summary:text('Classes')")
    assert page.locator(".classes td.text").all_inner_texts() == NAMES
    assert page.locator("script").count() == 0


def rows_of(page, kind):
    heads = page.locator(f".{kind} thead tr:last-child th").all_inner_texts()
    rows = [row.locator("td").all_inner_texts() for row in page.locator(f".{kind} tbody tr").all()]
    return [dict(zip(heads, row, strict=True)) for row in rows]


def test_a_problems_title_stands_once(page):
    assert page.inner_text("body").count("Digits, imbalance 10, CNN") == 1


def test_tables_give_the_means_and_the_paired_interval(page):
    leader, _ = rows_of(page, "results")
    assert (leader["method"], leader["macro recall"]) == ("PCNSGD", "84.0 ± 2.3")
    leader, rival = rows_of(page, "training")
    assert (leader["macro ROC AUC"], "macro AP" in leader) == ("90.0 ± 0.0", False)
    assert (rival["τ"], rival["macro ROC AUC"]) == ("not reached", "–")
    # Differences of 20, 22 and 24: 22 ± 4.303 · 2 / √3.
    assert page.locator(".pairs .bold").first.inner_text() == "+22.0 [+17.0, +27.0]"


def test_page_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_clients_and_domains_get_their_tables_and_their_names_stay_text(browser, tmp_path):
    write_client_run(tmp_path, client_names=NAMES, local_steps=5, clip=1, noise=2)
    write_domain_run(tmp_path, accuracies=dict(zip(NAMES, (0.3, 0.6), strict=True)))
    write_shift(tmp_path, ["photo", "art"], NAMES[1:], 0.5, 0.1)
    assert main(["report", str(tmp_path), "--jobs", "1", "--figures", "none"]) == 0
    page = browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
    page.goto((tmp_path / "report/index.html").as_uri())
    page.click("summary:text('Clients')")
    costs = dict(zip(*(page.locator(f".costs {cell}").all_inner_texts() for cell in ("th", "td")), strict=True))
    assert [costs[name] for name in ("rounds to τ", "bytes to τ", "bytes up", "ε")] == [
        "100",
        "400.0 kB",
        "200.0 kB",
        "5",
    ]
    assert page.locator(".clients td.text").all_inner_texts() == NAMES
    assert page.locator(".domains tbody tr").last.locator("td").all_inner_texts() == ["#3", NAMES[1], "test", "60.0"]
    assert page.locator(".shifts tbody tr").last.locator("td").all_inner_texts()[1:] == [
        *("0.50 [0.48, 0.53]", "0.10 [0.08, 0.13]", "60.0")
    ]
    assert page.inner_text("pre").startswith("python -m pcngd shift PACS Data --train-domains photo,art")
    assert (page.locator("script").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 390)
