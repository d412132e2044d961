"""One figure: where the sides overlap, both shifts against their noise floor, and every pair of domains."""

import io

import numpy as np
from matplotlib.axes import Axes

from pcngd.report.figures.canvas import GREY, INK, Look, canvas, class_label, house_style, text_width
from pcngd.shift.comparison import Comparison
from pcngd.shift.estimate import BINS, SHIFTS, Shift

SIDE_COLOURS = ("#0072b2", "#d55e00")
SHIFT_COLOUR, FLOOR_COLOUR, FAINT = "#344054", "#b8c0cc", 0.35
MOST_LISTED, MOST_ANNOTATED = 4, 8  # domains: in the legend; with numbers in their cells
NOTE = (
    "Left: each side's held-out examples, classes balanced; the outermost bars hold all beyond them. "
    "Whiskers: 95% intervals for the sampling of examples. Noise floor: the same estimate with the sides shuffled."
)


def picture(comparison: Comparison, heading: str, kind: str) -> bytes:
    """`kind` is a format of matplotlib's, such as png."""
    with house_style():
        labels = {name: class_label(comparison.names, place) for place, name in enumerate(comparison.names)}
        with_pairs = len(comparison.pairs or {}) > 1
        legend: list[tuple[str, Look]] = []
        sides = zip(("training", "test"), (comparison.train, comparison.test), SIDE_COLOURS, strict=True)
        for side, names, colour in sides:
            listed = ", ".join(map(labels.__getitem__, names)) if len(names) <= MOST_LISTED else f"{len(names)} domains"
            legend.append((f"{side}: {listed}", {"color": colour, "linewidth": 7, "solid_capstyle": "butt"}))
        titles = ["Pale: both sides have mass (T). Solid: one alone (S)", "Between the sides"]
        titles += [f"{kind.capitalize()} shift of each pair" for kind in SHIFTS] * with_pairs
        margin = max(0.7, 0.25 + max(map(text_width, labels.values())) * with_pairs)
        slanted = with_pairs and max(map(text_width, labels.values())) * len(labels) > 4
        below = 0.47 + slanted * max(0, margin * 0.5 - 0.3)
        figure, panels = canvas(heading, titles, ("", ""), NOTE, legend, (4.0, 2.3), margin, margin, below)
        _overlap(panels[0], comparison.shift)
        _bars(panels[1], comparison.shift)
        for axes, shift in zip(panels[2:], SHIFTS, strict=False):
            _matrix(axes, comparison, shift, list(labels.values()), slanted)
        content = io.BytesIO()
        figure.savefig(content, format=kind)
    return content.getvalue()


def _overlap(axes: Axes, shift: Shift) -> None:
    width = BINS[1] - BINS[0]
    for (shared, alone), colour, sign in zip(shift.histogram, SIDE_COLOURS, (1, -1), strict=True):
        axes.bar(BINS, sign * shared, width, color=colour, alpha=FAINT)
        axes.bar(BINS, sign * alone, width, bottom=sign * shared, color=colour)
    highest = 1.08 * shift.histogram.sum(1).max()
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set(ylim=(-highest, highest))
    axes.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    axes.set_xlabel("log odds of the test side, given the features")
    axes.set_ylabel("share of the side")
    axes.xaxis.set_label_coords(0.5, -0.1)
    axes.yaxis.set_label_coords(-0.115, 0.5)


def _bars(axes: Axes, shift: Shift) -> None:
    for reading, offset, colour, label in (
        (shift, -0.2, SHIFT_COLOUR, "estimate"),
        (shift.noise_floor, 0.2, FLOOR_COLOUR, "noise floor"),
    ):
        for place, kind in enumerate(SHIFTS):
            value, (low, high) = getattr(reading, kind), getattr(reading, f"{kind}_interval")
            axes.bar(place + offset, value, 0.36, color=colour)
            axes.errorbar(place + offset, value, [[value - low], [high - value]], color=GREY, capsize=3, linewidth=1)
            axes.text(place + offset, high + 0.025, f"{label}\n{value:.3f}", ha="center", va="bottom", size=8)
    axes.set_xticks(range(len(SHIFTS)), SHIFTS, size=9)
    axes.set(ylim=(0, 1.2), yticks=np.linspace(0, 1, 6), xlim=(-0.55, 1.55))
    axes.grid(False, axis="x")


def _matrix(axes: Axes, comparison: Comparison, kind: str, labels: list[str], slanted: bool) -> None:
    names = comparison.names
    values = np.full((len(names), len(names)), np.nan)
    for pair, shift in (comparison.pairs or {}).items():
        a, b = map(names.index, pair)
        values[a, b] = values[b, a] = value = getattr(shift, kind) if shift else np.nan
        for x, y in ((a, b), (b, a)) if len(names) <= MOST_ANNOTATED else ():
            text = f"{value:.2f}" if shift else "too few"
            axes.text(x, y, text, ha="center", va="center", size=8, color="white" if value > 0.55 else INK)
    image = axes.imshow(values, cmap="Purples", vmin=-0.1, vmax=1, aspect="auto")
    if len(names) > MOST_ANNOTATED:
        axes.figure.colorbar(image, ax=axes).ax.set_ylim(0, 1)
    size = min(8, 140 / len(names))
    slant: Look = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(range(len(names)), labels, size=size, **slant)
    axes.set_yticks(range(len(names)), labels, size=size)
    for ticks in (axes.get_xticklabels(), axes.get_yticklabels()):
        for tick, name in zip(ticks, names, strict=True):
            in_test = name in comparison.test
            tick.set_color(INK if in_test and name in comparison.train else SIDE_COLOURS[in_test])
    axes.grid(False)
