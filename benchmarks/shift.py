"""The shift estimate where the answer is known: `python -m benchmarks.shift DataFolder`.

DataFolder holds MNIST and CIFAR-10, or gets them. The made-up cases and their exact shifts also serve the tests.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy import optimize, stats

from benchmarks.measuring import hardware, run_command
from benchmarks.tables import markdown
from pcngd import measure_shift
from pcngd.config.machine import MachineOptions
from pcngd.data.options import DataOptions
from pcngd.shift.estimate import SHIFTS, Shift, estimate
from pcngd.shift.inputs import load
from pcngd.shift.options import ShiftOptions
from pcngd.shift.sample import MOST_EXAMPLES

EXAMPLES = 5000  # of each side, in the made-up cases
Draw = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]  # from labels and a side to features
Row = list[str]


@dataclass(frozen=True)
class Case:
    draw: Draw
    diversity: float
    correlation: float
    priors: Sequence[Sequence[float]] = ((0.5, 0.5), (0.5, 0.5))
    sizes: tuple[float, float] = (1, 1)

    def sides(self, count: int, seed: int) -> list[np.ndarray]:
        """The four arguments of `measure_shift`."""
        random, arguments = np.random.default_rng(seed), []
        for side, (prior, size) in enumerate(zip(self.priors, self.sizes, strict=True)):
            labels = random.choice(len(prior), int(size * count), p=prior)
            arguments += [self.draw(random, labels, side).reshape(len(labels), -1), labels]
        return arguments


def exact(joint: np.ndarray) -> tuple[float, float]:
    """The two definitions, from the masses by side, class and value."""
    p, q = joint.sum(1)
    both = (p > 0) & (q > 0)
    apart = np.abs(joint[0][:, both] / p[both] - joint[1][:, both] / q[both]).sum(0)
    return np.abs(p - q)[~both].sum() / 2, np.sqrt(p * q)[both] @ apart / 2


def discrete(conditionals: Sequence[Sequence[Sequence[float]]]) -> Case:
    """From each value's probability, by side and class."""
    chances = np.array(conditionals)
    classes = chances.shape[1]

    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        return (random.random((len(labels), 1)) > chances[side].cumsum(1)[labels]).sum(1)

    return Case(draw, *exact(chances / classes), priors=[[1 / classes] * classes] * 2)


def gaussian(first: Sequence[float], second: Sequence[float]) -> Case:
    """From the two classes' means on each side. All variances are 1."""
    means = np.array([first, second])
    line, step = np.linspace(-15, 15, 30_001, retstep=True)
    joint = stats.norm.pdf(line, means[..., None]) * step / 2
    return Case(lambda random, labels, side: random.normal(means[side, labels]), *exact(joint))


def boxes(offset: float, dimensions: int) -> Case:
    """Unit cubes, moved along every axis. Another column is the label, flipped 10% and 70% of the time."""

    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        flipped = labels ^ (random.random(len(labels)) < (0.1, 0.7)[side])
        return np.column_stack([random.random((len(labels), dimensions)) + side * offset, flipped])

    overlap = (1 - offset) ** dimensions
    return Case(draw, 1 - overlap, 0.6 * overlap)


def flipped_column(amount: float, distance: float = 0) -> Case:
    """The label, flipped 20% of the time on one side and `amount` more on the other; and a Gaussian of the side."""

    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        flipped = labels ^ (random.random(len(labels)) < 0.2 + side * amount)
        return np.column_stack([flipped, random.normal(side * distance, 1, len(labels))])

    overlap = np.exp(-(distance**2) / 8)  # ∫ √(pq) of the Gaussians
    return Case(draw, 0, amount * overlap)


def new_column(amount: float) -> Case:
    """One Gaussian tells the class alike on both sides. In a second, the classes lie `amount` apart, either way."""
    # By side, class and column.
    means = np.array([[[-0.5, -amount / 2], [0.5, amount / 2]], [[-0.5, amount / 2], [0.5, -amount / 2]]])
    line, step = np.linspace(-8, 8, 401, retstep=True)
    masses = stats.norm.pdf(line, means[..., None]) * step
    joint = np.einsum("syi,syj->syij", masses[:, :, 0], masses[:, :, 1]).reshape(2, 2, -1) / 2
    return Case(lambda random, labels, side: random.normal(means[side, labels]), *exact(joint))


def with_noise(case: Case, columns: int) -> Case:
    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        return np.column_stack([case.draw(random, labels, side), random.normal(0, 0.5, (len(labels), columns))])

    return replace(case, draw=draw)


def rotated(case: Case) -> Case:
    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        features = case.draw(random, labels, side)
        return features @ stats.ortho_group.rvs(features.shape[1], random_state=0)

    return replace(case, draw=draw)


def with_own_cluster(case: Case, share: float) -> Case:
    """That share of each side lies far off, in a direction of its own."""

    def draw(random: np.random.Generator, labels: np.ndarray, side: int) -> np.ndarray:
        away = (random.random(len(labels)) < share) * (12, -12)[side]
        return np.column_stack([case.draw(random, labels, side), random.normal(away)])

    return Case(draw, share + (1 - share) * case.diversity, (1 - share) * case.correlation)


def colored_mnist_range(a: float, b: float) -> tuple[float, float]:
    """The correlation shift of the colour and the digit together, and of the colour alone."""
    d = abs(a - b)
    return 0.75 * d * (((3 - 2 * a) * (3 - 2 * b)) ** -0.5 + ((1 + 2 * a) * (1 + 2 * b)) ** -0.5), d


TABLE = [
    [[0.3, 0.4, 0.2, 0.1, 0.0], [0.2, 0.1, 0.3, 0.4, 0.0], [0.1, 0.3, 0.5, 0.1, 0.0]],
    [[0.0, 0.1, 0.2, 0.4, 0.3], [0.0, 0.5, 0.1, 0.2, 0.2], [0.0, 0.2, 0.3, 0.1, 0.4]],
]
REVERSED = gaussian((-1, 1), (0.5, -0.5))
CASES = {
    "identical Gaussians, 10 columns": with_noise(gaussian((-1, 1), (-1, 1)), 9),
    "discrete, 3 classes, a value of its own on each side": discrete(TABLE),
    "Gaussian classes, reversed": REVERSED,
    "the same, with 50 columns of noise": with_noise(REVERSED, 50),
    "the same, sizes 1:3, classes 3:7 and 9:1": replace(REVERSED, priors=((0.3, 0.7), (0.9, 0.1)), sizes=(0.5, 1.5)),
    "Gaussian classes, moved by 2 deviations": gaussian((-1, 1), (1, 3)),
    "Gaussians, 30% of each side in a far cluster": with_own_cluster(gaussian((-1, 1), (0, 2)), 0.3),
    "cubes that overlap in part, 20 columns of noise": with_noise(boxes(0.2, 3), 20),
    "boxes with nothing in common": boxes(1, 1),
}
HARD_CASES = {
    "one Gaussian twice as wide": Case(lambda random, labels, side: random.normal(0, 1 + side, len(labels)), 0, 0),
    "boxes that overlap by half, rotated among 5 columns of noise": rotated(with_noise(boxes(0.5, 1), 5)),
}
# No finite sample tells their thin tails from regions of one side alone.
TAILS = {
    "Gaussians 3 deviations apart": gaussian((0, 0), (3, 3)),
    "Gaussians 4 deviations apart": gaussian((0, 0), (4, 4)),
}
# Each makes a case from an amount: at 0 there is no correlation shift, and it grows up to 0.5.
SMALL_SHIFTS: dict[str, Callable[[float], Case]] = {
    "a binary column agrees less with the class": flipped_column,
    "the same, on sides 2 deviations apart": lambda amount: flipped_column(amount, distance=2),
    "classes move closer, 50 columns of noise": lambda amount: with_noise(
        gaussian((-1, 1), (amount - 1, 1 - amount)), 50
    ),
    "a new column tells the class, 10 of noise": lambda amount: with_noise(new_column(amount), 10),
    "the same, rotated among 50 of noise": lambda amount: rotated(with_noise(new_column(amount), 50)),
}


def trials(case: Case, seeds: Sequence[int]) -> list[Shift]:
    return [measure_shift(*case.sides(EXAMPLES, seed), seed=seed, noise_floor=False) for seed in seeds]


def covered(case: Case, shifts: list[Shift], kind: str) -> int:
    truth = getattr(case, kind)
    intervals = [getattr(shift, f"{kind}_interval") for shift in shifts]
    return sum(low - 1e-9 <= truth <= high + 1e-9 for low, high in intervals)


def made_up(seeds: Sequence[int]) -> Iterator[Row]:
    for name, case in (CASES | HARD_CASES | TAILS).items():
        shifts = trials(case, seeds)
        row = [name]
        errors = np.zeros(len(seeds))
        for kind in SHIFTS:
            truth = getattr(case, kind)
            values = np.array([getattr(shift, kind) for shift in shifts])
            errors = np.maximum(errors, np.abs(values - truth))
            row += [f"{truth:.3f}", f"{values.mean():.3f}", f"{covered(case, shifts, kind)} of {len(seeds)}"]
        allowed = 0.02 if name.startswith("identical") else 0.03
        within = "no target" if name in TAILS else f"{np.sum(errors <= allowed)} of {len(seeds)}"
        yield [*row, f"{errors.max():.3f}", within]


def with_correlation(family: Callable[[float], Case], correlation: float) -> Case:
    return family(optimize.brentq(lambda amount: family(amount).correlation - correlation, 0, 0.5))


def detection(seeds: Sequence[int]) -> Iterator[Row]:
    """The limit that is stated where there is no shift, and how often a shift of just that size is then found."""
    for name, family in SMALL_SHIFTS.items():
        without = trials(family(0), seeds)
        limit = fmean(shift.correlation_detection_limit for shift in without)
        case = with_correlation(family, limit)
        at_limit = trials(case, seeds)
        false_alarms = sum(shift.correlation > 0 for shift in without)
        largest = max(shift.correlation for shift in without)
        found = sum(shift.correlation > 0 for shift in at_limit)
        counts = false_alarms, found, covered(case, at_limit, "correlation")
        yield [name, f"{limit:.3f}", *(f"{count} of {len(seeds)}" for count in counts), f"{largest:.3f}"]


def real(folder: str, seed: int) -> Iterator[Row]:
    def measured(dataset: str, seed: int, **options: Any) -> Shift:
        chosen = DataOptions(Dataset=dataset, DataFolder=str(folder), data_seed=data_seed, **options)
        settings = ShiftOptions(chosen, None, MachineOptions())
        domains = load(settings, not options, MOST_EXAMPLES, seed)
        sides = domains.by_name[domains.train[0]], domains.by_name[domains.test[0]]
        return estimate(sides, domains.classes, seed, MOST_EXAMPLES, noise_floor=False)

    def colored(a: float, b: float, seed: int = seed, **options: Any) -> Shift:
        return measured("ColoredMNIST", seed, train_domains=str(a), test_domains=str(b), **options)

    def row(name: str, shift: Shift, target: str, met: bool) -> Row:
        values = shift.diversity, shift.correlation, shift.correlation_detection_limit
        return [name, *(f"{value:.3f}" for value in values), target, _verdict(met)]

    data_seed = seed
    for name, shift in (("CIFAR-10, random halves", measured("CIFAR10", seed)), ("0.1 against 0.1", colored(0.1, 0.1))):
        yield row(name, shift, "both ≤ 0.02", max(shift.diversity, shift.correlation) <= 0.02)
    for flip in (0.13, *(tenths / 10 for tenths in range(2, 10))):
        before, shift = shift, colored(0.1, flip)
        low, high = colored_mnist_range(0.1, flip)
        met = shift.diversity <= 0.02 and max(low - 0.05, before.correlation) < shift.correlation <= high + 0.05
        yield row(f"0.1 against {flip}", shift, f"≤ 0.02; rising, {low:.3f} to {high:.3f} ± 0.05", met)
    for name, swapped in (("the same seed", colored(0.9, 0.1)), ("another seed", colored(0.9, 0.1, seed + 1))):
        gap = max(abs(swapped.diversity - shift.diversity), abs(swapped.correlation - shift.correlation))
        yield row(f"0.9 against 0.1, {name}", swapped, "within 0.02 of 0.1 against 0.9", gap <= 0.02)
    shift = colored(0.1, 0.9, blue="0,1")
    yield row("0.1 against 0.9, `--blue 0,1`", shift, "diversity ≥ 0.95", shift.diversity >= 0.95)


def timing(folder: str) -> Iterator[Row]:
    seconds, mebibytes = run_command([sys.executable, "-m", "pcngd", "shift", "ColoredMNIST", folder, "--no-pairs"])
    yield [hardware(torch.device("cpu")), f"{seconds:.1f}", f"{mebibytes:,.0f}", _verdict(seconds < 60)]


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("DataFolder")
    parser.add_argument("--only", choices=["made-up", "detection", "real", "time"])
    parser.add_argument("--seed", type=int, default=3000, help="the first seed")
    parser.add_argument("--repeats", type=int, default=40, help="seeds for each made-up case")
    given = parser.parse_args()
    seeds = range(given.seed, given.seed + given.repeats)
    shifts = [column for kind in SHIFTS for column in (f"exact {kind}", "mean estimate", "covered")]
    tables = {
        "made-up": (["case", *shifts, "largest error", "within the target"], made_up(seeds)),
        "detection": (
            ["shift", "limit", "false alarms", "found at the limit", "covered there", "largest false alarm"],
            detection(seeds),
        ),
        "real": (["case", *SHIFTS, "limit", "target", "result"], real(given.DataFolder, given.seed)),
        "time": (["hardware", "seconds", "peak MiB", "under 60 s"], timing(given.DataFolder)),
    }
    for name, (header, rows) in tables.items():
        if given.only in (None, name):
            print(markdown(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
