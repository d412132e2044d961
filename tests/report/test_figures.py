"""What the figures show, and that their text stays inside them."""

import re

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from runs import RULES
from synthetic_runs import write_run

import CodeBlocks
from pcngd.report import load
from pcngd.report.figures import CLASS_FIGURES, FIGURES, figures_of, render, save
from pcngd.report.figures.canvas import house_style
from pcngd.report.figures.curves import own_measure

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:matplotlib")  # of its old versions


def drawn(folder, name, **options):
    with house_style():
        return FIGURES[name].draw(load(folder, **options).problems[0])


def overlapping(figure):
    """The boxes of the parts that stick out of the figure, or lie on another."""
    with house_style():
        figure.draw_without_rendering()
        renderer = FigureCanvasAgg(figure).get_renderer()
        boxes = [part.get_tightbbox(renderer) for part in (*figure.axes, *figure.legends, *figure.texts)]
    inside = figure.bbox.contains
    return [box for box in boxes if not (inside(*box.min) and inside(*box.max)) or box.count_overlaps(boxes) > 1]


def setting_all(**values):
    return lambda rows: [row.update({key.replace("_", "/", 1): value for key, value in values.items()}) for row in rows]


def test_overview_draws_the_mean_its_standard_error_and_step_zero(tmp_path):
    for replica, recall in enumerate([0.2, 0.6]):
        write_run(tmp_path, replica, edit=setting_all(test_recall=[0.9, recall]))
    axes = drawn(tmp_path, "overview").axes[0]
    assert axes.lines[0].get_xydata() == pytest.approx(np.array([[step, 0.4] for step in (0, 1, 10, 100)]))
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1].round(9)) == {0.2, 0.6}
    zero, one, ten, hundred = axes.transData.transform(axes.lines[0].get_xydata())[:, 0]
    assert axes.bbox.x0 < zero < one - 10
    assert ten - one == pytest.approx(hundred - ten)


def test_a_hundred_classes_become_head_middle_and_tail(tmp_path):
    recall = np.linspace(1, 0, 100)
    write_run(tmp_path, names=list(map(str, range(100))), edit=setting_all(test_recall=recall.tolist()))
    figure = drawn(tmp_path, "recall")
    assert [text.get_text().split(":")[0] for text in figure.legends[0].texts] == ["head", "middle", "tail"]
    expected = [recall[:34].mean(), recall[34:67].mean(), recall[67:].mean()]
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == pytest.approx(expected)


def test_angles_are_in_degrees_and_confusion_rows_are_shares(tmp_path):
    write_run(tmp_path, edit=setting_all(grad_cosine=[[1, -0.5], [-0.5, 1]], test_confusion=[[30, 10], [5, 5]]))
    (line,) = drawn(tmp_path, "gradient_angle").axes[0].lines
    assert line.get_ydata() == pytest.approx([120] * 4)
    assert drawn(tmp_path, "confusion").axes[0].images[0].get_array().tolist() == [[0.75, 0.25], [0.5, 0.5]]


def test_sweep_marks_the_chosen_and_the_diverged_settings(tmp_path):
    write_run(tmp_path, LR=0.01, valid=0.6, test=0.9)
    write_run(tmp_path, LR=0.1, valid=0.7, test=0.5)
    write_run(tmp_path, LR=1, state="diverged")
    (axes,) = drawn(tmp_path, "sweep").axes
    rates = dict(zip(axes.get_xticks(), (label.get_text() for label in axes.get_xticklabels()), strict=True))
    marks = {line.get_marker(): {rates[x]: y for x, y in line.get_xydata()} for line in axes.lines}
    assert dict(zip(rates.values(), axes.lines[0].get_ydata(), strict=False)) == pytest.approx(
        {"0.01": 0.6, "0.1": 0.7}
    )
    assert (list(marks["o"]), list(marks["x"])) == (["0.1"], ["1"])


def test_null_measures_and_a_single_step_give_fewer_figures_and_no_error(tmp_path):
    nulls = dict.fromkeys(["grad_norm", "grad_cosine", "grad_projection", "test_confusion", "seconds"])
    extremes = {"test_recall": [0.5, None], "test_loss": [1, None], "train_loss": [0, 1e300]}
    write_run(tmp_path, measured=[0], edit=setting_all(**nulls, **extremes))
    (problem,) = load(tmp_path).problems
    made = {name for name in CLASS_FIGURES if render(problem, name)}
    assert made == {"overview", "macro_recall", "recall", "loss"}


def test_class_names_are_drawn_as_typed_or_by_number_where_the_font_lacks_them(tmp_path):
    write_run(tmp_path, names=[r"$\oops{$", "猫", "_rare"])
    labels = [label.get_text() for label in drawn(tmp_path, "confusion").axes[0].get_yticklabels()]
    assert labels == [r"$\oops{$", "#1", "_rare"]
    png, pdf = save(load(tmp_path).problems[0], "confusion", tmp_path / "out" / "lr0.1")
    assert (png.name, png.read_bytes()[:4], pdf.read_bytes()[:4]) == ("lr0.1.png", b"\x89PNG", b"%PDF")


@pytest.mark.parametrize("name", ["overview", "differences", "confusion"])
def test_twenty_long_labels_stay_inside_the_figure_and_off_the_panels(tmp_path, name):
    options = [{}, {"loss": "effective-number", "momentum": 0.9}, {"schedule": "cosine", "augment": "crop+flip"}]
    for index in range(20):
        write_run(tmp_path, algorithm=list(RULES)[index % 7], names=["a long class name", "b"], **options[index // 7])
    assert not overlapping(drawn(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "width", "points"), [("overview", 6.75, 486), ("overview", 3.25, 234), ("tau", 6.75, 234)]
)
def test_a_pdf_is_as_wide_as_a_column_or_a_page(tmp_path, name, width, points):
    write_run(tmp_path)
    pdf = render(load(tmp_path).problems[0], name, width)["pdf"]
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == points


def test_the_rules_lines_differ_in_dashes_and_in_marks_on_axes_fitted_to_them_without_a_title(tmp_path):
    for rule in RULES:
        write_run(tmp_path, algorithm=rule, test=0.6)
    figure = drawn(tmp_path, "macro_recall")
    lines = figure.axes[0].lines
    assert len({line.get_marker() for line in lines}) == len({str(line._dash_pattern) for line in lines}) == len(RULES)
    assert figure.axes[0].get_ylim() == pytest.approx((0.5, 0.6), abs=0.01)
    assert figure.texts == []


def test_precision_against_recall_is_that_of_the_chosen_step(tmp_path):
    def edit(rows):
        for row, valid in zip(rows, (0.5, 0.9, 0.6, 0.7), strict=True):
            row |= {"valid/macro_recall": valid, "test/precision_at_recall": np.linspace(valid, 0.5, 101).tolist()}

    write_run(tmp_path, edit=edit)
    (line,) = drawn(tmp_path, "precision_recall").axes[0].lines
    assert line.get_xydata()[[0, 50, 100]] == pytest.approx(np.array([[0, 0.9], [0.5, 0.7], [1, 0.5]]))


def test_a_users_measures_and_a_rules_own_are_drawn_for_the_methods_that_have_them(tmp_path):
    own = {"own_measures": ["my/number", "my/list", "my/matrix"]}
    values = setting_all(my_number=3, my_list=[1, None, 2], my_matrix=[[1], [2]], rule_speed=[4, 5])
    write_run(tmp_path, own_config=own, edit=values)
    write_run(tmp_path, algorithm="PCNSGD")
    (problem,) = load(tmp_path).problems
    assert figures_of(problem)[-3:] == ["measure-my-number", "measure-my-list", "measure-rule-speed"]
    for key, expected in {"my/number": [3], "my/list": [1, 2], "rule/speed": [4, 5]}.items():
        (axes,) = own_measure(problem, key).axes
        assert [line.get_ydata()[-1] for line in axes.lines] == expected
    assert render(problem, "measure-my-list")["png"].startswith(b"\x89PNG")


def test_a_users_rule_is_named_by_its_options_and_tuned_over_those_that_it_marks(tmp_path):
    class Mine(CodeBlocks.Rule):
        batches = CodeBlocks.oversampled
        flavour = CodeBlocks.option("plain", "a word", tuned=True)
        damped = CodeBlocks.option(True, "a switch")

        def weights(self, groups):
            return groups.norms

    CodeBlocks.RULES["Mine"] = Mine
    for params in ({"valid": 0.7}, {"flavour": "odd"}, {"damped": False}):
        write_run(tmp_path, algorithm="Mine", **params)
    assert {method.name: method.best.label for method in load(tmp_path).problems[0].methods} == {
        "Mine": "LR 0.1, BS 64, flavour odd",
        "Mine, damped off": "LR 0.1, BS 64, flavour plain",
    }
    assert [label.get_text() for label in drawn(tmp_path, "sweep").axes[0].get_xticklabels()] == ["odd", "plain"]
