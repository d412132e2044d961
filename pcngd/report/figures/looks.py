"""Which line stands for which method or classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcngd.report.figures.canvas import Look, class_label
from pcngd.report.problems import Problem

# Okabe and Ito's colours, which colour-blind readers tell apart, with a violet in place of their yellow.
COLOURS = ["#333333", "#d55e00", "#e69f00", "#0072b2", "#56b4e9", "#009e73", "#7a4fc2", "#cc79a7"]
DASHES = ["-", "--", ":", "-."]
MARKERS = "osD^vPX<>"
HEAD, MIDDLE, TAIL = "#0072b2", "#009e73", "#d55e00"


@dataclass(frozen=True)
class ClassGroup:
    label: str
    members: list[int]
    colour: str


def method_looks(problem: Problem) -> list[Look]:
    return looks_of([method.config["rule_order"] for method in problem.methods])


def looks_of(places: Sequence[int]) -> list[Look]:
    """A rule keeps its colour from one problem to the next, unless another method would share it."""
    if len(set(places)) < len(places):
        places = list(range(len(places)))
    return list(map(nth_look, places))


def nth_look(place: int) -> Look:
    return {"color": COLOURS[place % len(COLOURS)], "linestyle": DASHES[place // len(COLOURS) % len(DASHES)]}


def class_groups(problem: Problem) -> list[ClassGroup]:
    """Up to three classes stand alone; more are cut into thirds by their training examples."""
    counts = problem.counts
    by_size = sorted(range(len(counts)), key=lambda number: -counts[number])
    parts = [part.tolist() for part in np.array_split(by_size, min(3, len(counts)))]
    styles = [("head", HEAD), ("middle", MIDDLE), ("tail", TAIL)][:: 1 if len(parts) == 3 else 2]
    groups = []
    for members, (name, colour) in zip(parts, styles, strict=False):
        most, fewest = counts[members[0]], counts[members[-1]]
        examples = f"{most:,} examples" if most == fewest else f"{most:,} to {fewest:,} examples"
        who = f"class {class_label(problem.classes, members[0])}" if len(members) == 1 else f"{len(members)} classes"
        groups.append(ClassGroup(f"{name + ': ' if len(counts) > 3 else ''}{who} ({examples})", members, colour))
    return groups
