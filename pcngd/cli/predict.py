"""`python -m pcngd predict`: a finished run's network on new images, rows or arrays, with the run's preprocessing."""

import argparse
import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcngd.config import checks
from pcngd.config.parser import Parser, add_option
from pcngd.data.options import DataOptions
from pcngd.data.wording import some_of
from pcngd.errors import BadInput, notice
from pcngd.store import files
from pcngd.store.dynamics import rarest
from pcngd.store.finished import read_finished
from pcngd.store.measures import best_row

READING = {name: DataOptions.declared()[name] for name in ("decimal", "dates", "sheet")}
RARE = "for two classes: choose the rarer one"


def command(arguments: Sequence[str]) -> None:
    given = _parsed(arguments)
    reading = DataOptions(**{name: found.checked(name, getattr(given, name)) for name, found in READING.items()})

    from scipy.special import softmax

    from CodeBlocks import definitions, load_net
    from pcngd.cli.decisions import log_odds
    from pcngd.data.new_inputs import new_inputs

    definitions(given.define)
    given.weights = given.weights or _scored_weights(given.run)
    net = load_net(given.run, given.weights)
    config = files.read_config(given.run)
    rare = rarest(config["class_counts"])
    shift, cut = _decision(given, config, rare)
    # Nothing is written until every input is read, so that a refusal leaves no half of a table.
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    names = [as_text(name) for name in config["classes"]]
    writer.writerow(["file", "row", "class", *(f"p({name})" for name in config["classes"])])
    blocks = (block for path in given.inputs for block in new_inputs(path, config, reading))
    for origins, logits in _logits(net, config, blocks):
        scores = logits + shift
        chosen = scores.argmax(1) if cut is None else np.where(log_odds(scores, rare) >= cut, rare, 1 - rare)
        for (file, row), number, probabilities in zip(origins, chosen, softmax(scores, 1).tolist(), strict=True):
            writer.writerow([as_text(str(file)), row, names[number], *(float(f"{p:.6g}") for p in probabilities)])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(table.getvalue())


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="pcngd predict", description="Writes each input's class and probabilities as CSV.")
    parser.add_argument("run", metavar="RUN_FOLDER", type=Path, help="a finished run's folder, such as …/Sample1")
    parser.add_argument("inputs", metavar="INPUT", type=Path, nargs="+", help="an image, a folder, a table or an array")
    parser.add_argument(
        "--weights",
        choices=["last", "best"],
        help="the weights of the last step, or those that were best on validation data; "
        "by default the best, which the report scores, or the last if the run had no validation data",
    )
    parser.add_argument(
        "--frequencies",
        metavar="LIST",
        help="correct the probabilities to these class frequencies, in the columns' order, or with train to the run's",
    )
    deciding = parser.add_mutually_exclusive_group()
    deciding.add_argument("--threshold", metavar="P", help=f"{RARE} from this probability on")
    deciding.add_argument("--recall", metavar="R", help=f"{RARE} so that it has this recall on validation data")
    deciding.add_argument("--precision", metavar="P", help=f"{RARE} so that it has this precision on validation data")
    for name, option in READING.items():
        add_option(parser, name, option)
    parser.add_argument(
        "--define", action="append", default=[], metavar="FILE", help="run this file first, as for training"
    )
    given = parser.parse_args(arguments)
    for name in ("threshold", "recall", "precision"):
        if getattr(given, name) is not None:
            setattr(given, name, checks.fraction(getattr(given, name), f"--{name}"))
    return given


def _scored_weights(run: Path) -> str:
    """Those whose scores the report gives. `load_net` refuses a folder that holds no finished run."""
    finished = read_finished(run) if (run / files.CONFIG).is_file() else None
    best = best_row(finished.rows) if finished else None
    if finished is None or best is None:
        return "last"
    if best is not finished.rows[-1] and not (run / files.BEST).exists():
        notice(f"the run was best at step {best['step']:,} but kept no weights from then, so its last ones are used.")
        return "last"
    notice(f"using the weights of step {best['step']:,}, the best on validation data; --weights last takes the last.")
    return "best"


def _decision(given: argparse.Namespace, config: dict[str, Any], rare: int) -> tuple[np.ndarray, float | None]:
    """What to add to the logits, and the log-odds from which the rare class is chosen. None: the likeliest is."""
    from scipy.special import logit

    from pcngd.cli.decisions import Validation

    shift = np.zeros(len(config["classes"]))
    is_chosen = given.recall or given.precision
    if (is_chosen or given.threshold) and len(shift) > 2:
        raise BadInput(f"a threshold is for two classes, and this run has {len(shift)}; leave the option out.")
    if is_chosen or given.frequencies is not None:
        validation = Validation.of(given.run, config, given.weights)
        if given.frequencies is not None:
            validation = validation.at(_frequencies(given.frequencies, config))
            shift = validation.shift()
        if is_chosen:
            return shift, validation.threshold(rare, shift, given.recall, given.precision)
    return shift, given.threshold and float(logit(given.threshold))


def _frequencies(listed: str, config: dict[str, Any]) -> np.ndarray:
    counts = config["class_counts"]
    names = config["classes"]
    if listed != "train":
        counts = [checks.positive(word, "each of --frequencies, unless it is train,") for word in listed.split(",")]
    elif config["imbalance"] is not None:
        notice("--frequencies train takes the counts that --imbalance left; list the real ones if they differ.")
    if len(counts) != len(names):
        raise BadInput(f"--frequencies needs one number for each class, in this order: {some_of(names, 30)}.")
    return np.array(counts) / float(sum(counts))


def _logits(
    net: Any, config: dict[str, Any], blocks: Iterator[tuple[list[Any], np.ndarray]]
) -> Iterator[tuple[list[Any], np.ndarray]]:
    import torch

    from pcngd.data.on_device import Decoder

    dtype = next(net.parameters()).dtype
    decoder = Decoder(tuple(config["input_shape"]), config["preprocessing"], torch.device("cpu"), dtype, False)
    for origins, inputs in blocks:
        with torch.no_grad():
            logits = net(decoder(decoder.store(inputs)))
        is_broken = logits.softmax(1).isnan().any(1).numpy()
        if is_broken.any():
            file, row = origins[is_broken.argmax()]
            raise BadInput(f"{file}, row {row}: the network's output is not finite; check its values.")
        yield origins, logits.double().numpy()


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe stops that; -1 needs none."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d+", cell) else cell
