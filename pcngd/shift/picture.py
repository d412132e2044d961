"""One figure: where the sides overlap, both shifts against their noise floor, and every pair of domains."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcngd.report.figures.canvas import GREY, INK, class_label, house_style, wrapped
from pcngd.shift.comparison import Comparison
from pcngd.shift.estimate import BINS, SHIFTS, Shift

SIDE_COLOURS = ("#0072b2", "#d55e00")
SHIFT_COLOUR = "#344054"
FLOOR_COLOUR = "#b8c0cc"
PALE = 0.35
WIDTH = 10  # in inches, like the heights
ROW_HEIGHT = 3.0
CAPTIONS_HEIGHT = 1.0
MAX_LISTED = 4  # domains in the legend
MAX_ANNOTATED = 8  # domains with numbers in their cells
MAX_UPRIGHT = 52  # the characters of labels that fit side by side below a panel
NOTE = (
    "Left: each side's held-out examples, classes balanced; the outermost bars hold all beyond them. "
    "Whiskers: 95% intervals.\nNoise floor: the same estimate with the sides shuffled. "
    "A correlation shift below the detection limit often reads 0."
)


def picture(comparison: Comparison, heading: str, file_format: str) -> bytes:
    labels = {name: class_label(comparison.names, place) for place, name in enumerate(comparison.names)}
    rows = 2 if len(comparison.pairs or {}) > 1 else 1
    content = io.BytesIO()
    with house_style():
        figure = Figure((WIDTH, CAPTIONS_HEIGHT + rows * ROW_HEIGHT), layout="constrained")
        figure.suptitle(wrapped(heading, 0.75 * WIDTH), x=0.01, ha="left", size=11)
        figure.supxlabel(NOTE, x=0.01, ha="left", size=7.5, color=GREY)
        overlap, bars, *matrices = figure.subplots(rows, 2, squeeze=False).flat
        _overlap(overlap, comparison, labels)
        _bars(bars, comparison.shift)
        for axes, kind in zip(matrices, SHIFTS, strict=False):
            _matrix(axes, comparison, kind, list(labels.values()))
        figure.savefig(content, format=file_format)
    return content.getvalue()


def _overlap(axes: Axes, comparison: Comparison, labels: dict[str, str]) -> None:
    histogram = comparison.shift.histogram
    width = BINS[1] - BINS[0]
    for number, (side, names) in enumerate([("training", comparison.train), ("test", comparison.test)]):
        listed = ", ".join(labels[name] for name in names) if len(names) <= MAX_LISTED else f"{len(names)} domains"
        label = wrapped(f"{side}: {listed}", 0.4 * WIDTH)
        shared, alone = histogram[number] * (-1 if number else 1)
        axes.bar(BINS, shared, width, color=SIDE_COLOURS[number], alpha=PALE)
        axes.bar(BINS, alone, width, bottom=shared, color=SIDE_COLOURS[number], label=label)
    highest = 1.08 * histogram.sum(1).max()
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set_ylim(-highest, highest)
    axes.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    axes.set_title("Pale: both sides have mass (T). Solid: one alone (S)")
    axes.set_xlabel("log odds of the test side, given the features")
    axes.set_ylabel("share of the side")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False, fontsize=8.5)


def _bars(axes: Axes, shift: Shift) -> None:
    for reading, offset, colour, label in (
        (shift, -0.2, SHIFT_COLOUR, "estimate"),
        (shift.noise_floor, 0.2, FLOOR_COLOUR, "noise floor"),
    ):
        for place, kind in enumerate(SHIFTS):
            value = getattr(reading, kind)
            low, high = getattr(reading, f"{kind}_interval")
            axes.bar(place + offset, value, 0.36, color=colour)
            axes.errorbar(place + offset, value, [[value - low], [high - value]], color=GREY, capsize=3, linewidth=1)
            axes.text(place + offset, high + 0.025, f"{label}\n{value:.3f}", ha="center", va="bottom", size=8)
    names = ["diversity", f"correlation\n(detection limit {shift.correlation_detection_limit:.3f})"]
    axes.set_xticks(range(len(names)), names, size=9)
    axes.set(title="Between the sides", ylim=(0, 1.2), yticks=np.linspace(0, 1, 6), xlim=(-0.55, 1.55))
    axes.grid(False, axis="x")


def _matrix(axes: Axes, comparison: Comparison, kind: str, labels: list[str]) -> None:
    names = comparison.names
    annotated = len(names) <= MAX_ANNOTATED
    values = np.full((len(names), len(names)), np.nan)
    for pair, shift in (comparison.pairs or {}).items():
        a, b = map(names.index, pair)
        value = getattr(shift, kind) if shift else np.nan
        values[a, b] = values[b, a] = value
        if annotated:
            text = f"{value:.2f}" if shift else "too few"
            for x, y in ((a, b), (b, a)):
                axes.text(x, y, text, ha="center", va="center", size=8, color="white" if value > 0.55 else INK)
    image = axes.imshow(values, cmap="Purples", vmin=-0.1, vmax=1, aspect="auto")
    if not annotated:
        axes.figure.colorbar(image, ax=axes).ax.set_ylim(0, 1)

    size = min(8, 140 / len(names))
    axes.set_xticks(range(len(names)), labels, size=size)
    axes.set_yticks(range(len(names)), labels, size=size)
    if max(map(len, labels)) * len(labels) > MAX_UPRIGHT:
        for tick in axes.get_xticklabels():
            tick.set(rotation=30, ha="right", rotation_mode="anchor")
    for ticks in (axes.get_xticklabels(), axes.get_yticklabels()):
        for tick, name in zip(ticks, names, strict=True):
            in_test = name in comparison.test
            tick.set_color(INK if in_test and name in comparison.train else SIDE_COLOURS[in_test])
    axes.set_title(f"{kind.capitalize()} shift of each pair")
    axes.grid(False)
