"""Which line stands for which method or classes. No two differ by colour alone, so they survive grey print."""

from collections.abc import Iterable

import numpy as np

from pcngd.report.figures.canvas import Look, class_label
from pcngd.report.labels import counted
from pcngd.report.problems import ComparedMethod, Problem

# Colour-blind readers tell these apart, and neighbours differ in lightness.
COLOURS = ["#003f7f", "#e69f00", "#aa3377", "#56b4e9", "#009e73", "#555555", "#d55e00", "#999933"]
DASHES = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (7, 1.5)), (0, (4, 1, 1, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (2, 2.5))]
MARKERS = "os^DvPX<>"
# A rule's look goes by its place among those of its kind, but the solid line is for the default rule, the sixth.
SWAPPED = {0: 5, 5: 0}
Groups = dict[str, tuple[list[int], Look]]  # by label: the members of a list that one line averages, and its look


def nth_look(place: int) -> Look:
    return {
        "color": COLOURS[place % len(COLOURS)],
        "linestyle": DASHES[place % len(DASHES)],
        "marker": MARKERS[place % len(MARKERS)],
    }


def method_looks(problem: Problem) -> dict[ComparedMethod, Look]:
    return dict(zip(problem.methods, looks_of(problem.methods), strict=True))


def looks_of(methods: Iterable[ComparedMethod]) -> list[Look]:
    """A rule keeps its look from one problem to the next, unless another method would share its colour."""
    orders: list[tuple[str, int]] = [(method.config["kind"], method.config["rule_order"]) for method in methods]
    places = [SWAPPED.get(order, order) if kind == "classes" else order for kind, order in orders]
    if len({place % len(COLOURS) for place in places}) < len(places):
        places = list(range(len(places)))
    return list(map(nth_look, places))


def class_groups(problem: Problem) -> Groups:
    """Up to three classes stand alone; more are cut into thirds by their training examples."""
    counts = problem.counts
    by_size = sorted(range(len(counts)), key=lambda number: -counts[number])
    parts = [part.tolist() for part in np.array_split(by_size, min(3, len(counts)))]
    places = {"head": 0, "middle": 4, "tail": 1} if len(parts) == 3 else {"head": 0, "tail": 1}
    groups = {}
    for members, (name, place) in zip(parts, places.items(), strict=False):
        most = counts[members[0]]
        fewest = counts[members[-1]]
        examples = counted(most, "example") if most == fewest else f"{most:,} to {fewest:,} examples"
        who = f"class {class_label(problem.classes, members[0])}" if len(members) == 1 else f"{len(members)} classes"
        label = f"{name}: {who} ({examples})"
        groups[label] = members, nth_look(place) | {"marker": ""}
    return groups
