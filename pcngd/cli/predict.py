"""`python -m pcngd predict`: a finished run's network on new images, rows or arrays, with the run's preprocessing."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcngd.config.parser import Parser
from pcngd.errors import BadInput
from pcngd.store import files

if TYPE_CHECKING:
    import numpy as np


def command(arguments: Sequence[str]) -> None:
    parser = Parser(prog="pcngd predict", description="Writes each input's class and probabilities as CSV.")
    parser.add_argument("run", metavar="RUN_FOLDER", type=Path, help="a finished run's folder, such as …/Sample1")
    parser.add_argument("inputs", metavar="INPUT", type=Path, nargs="+", help="an image, a folder, a table or an array")
    parser.add_argument(
        "--define", action="append", default=[], metavar="FILE", help="run this file first, as for training"
    )
    given = parser.parse_args(arguments)

    from CodeBlocks import definitions, load_net
    from pcngd.data.new_inputs import new_inputs

    definitions(given.define)
    net, config = load_net(given.run), files.read_config(given.run)
    # Nothing is written until every input is read, so that a refusal leaves no half of a table.
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    names = [as_text(name) for name in config["classes"]]
    writer.writerow(["file", "row", "class", *(f"p({name})" for name in config["classes"])])
    blocks = (block for path in given.inputs for block in new_inputs(path, config))
    for (file, row), probabilities in _predictions(net, config, blocks):
        best = names[int(probabilities.argmax())]
        writer.writerow([as_text(str(file)), row, best, *(float(f"{value:.6g}") for value in probabilities.tolist())])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(table.getvalue())


def _predictions(
    net: Any, config: dict[str, Any], blocks: Iterator[tuple[list[Any], "np.ndarray"]]
) -> Iterator[tuple[Any, "np.ndarray"]]:
    import torch

    from pcngd.data.on_device import Decoder

    dtype = next(net.parameters()).dtype
    decoder = Decoder(tuple(config["input_shape"]), config["preprocessing"], torch.device("cpu"), dtype, False)
    for origins, inputs in blocks:
        with torch.no_grad():
            probabilities = net(decoder(decoder.store(inputs))).softmax(1)
        for index in probabilities.isnan().any(1).nonzero()[:1, 0].tolist():
            raise BadInput("{}, row {}: the network's output is not finite; check its values.".format(*origins[index]))
        yield from zip(origins, probabilities.numpy(), strict=True)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe stops that; -1 needs none."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d+", cell) else cell
