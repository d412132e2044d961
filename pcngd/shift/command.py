"""`python -m pcngd shift`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import is_pretrained
from pcngd.config.machine import MachineOptions
from pcngd.config.options import spelling
from pcngd.config.parser import Parser, add_option
from pcngd.data import BUILT_IN, READERS, WHERE_DOMAINS_ARE
from pcngd.data.options import DataOptions
from pcngd.errors import BadInput, choose, notice, say
from pcngd.shift.options import DATA_OPTIONS, ShiftOptions
from pcngd.shift.sample import FEWEST_OF_A_SIDE, MOST_EXAMPLES
from pcngd.store import files

PICTURE_KINDS = ("png", "pdf", "svg")


def command(arguments: Sequence[str]) -> None:
    given = _parser().parse_args(arguments)
    seed = checks.integer(0)(given.seed, "--seed")
    most = checks.integer(FEWEST_OF_A_SIDE)(given.max_examples, "--max-examples")
    options = _options(given)
    folder = None if given.save is None else Path(checks.place(given.save, "--save"))
    picture = None if given.picture is None else Path(checks.place(given.picture, "--picture"))
    if picture and picture.suffix[1:].lower() not in PICTURE_KINDS:
        raise BadInput(f"--picture needs a file name that ends in .png, .pdf or .svg, not {picture.name!r}.")
    for place in filter(None, (folder, picture and picture.parent)):
        nearest = next(path for path in (place, *place.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"cannot write below {nearest}, which is a file; choose another place.")

    # After the refusals, which should not wait for torch.
    from pcngd.shift import output
    from pcngd.shift.comparison import compare
    from pcngd.shift.inputs import load

    with redirect_stdout(sys.stderr):  # the readers' progress is no part of the result
        comparison = compare(load(options, given.halves, most, seed), seed, most, not given.no_pairs)
    content = output.record(comparison, options, seed, most)
    as_json = json.dumps(content, allow_nan=False)
    say(as_json if given.json else output.as_text(comparison))
    pictures = [picture] if picture else []
    if folder:
        stem = output.stem(content)
        with _writing(folder / output.FOLDER / f"{stem}.json") as path:
            files.write_atomically(path, f"{as_json}\n".encode())
        pictures.append(folder / output.FOLDER / f"{stem}.png")
    for path in pictures:
        from pcngd.shift.picture import picture as drawn

        with _writing(path):
            files.write_atomically(path, drawn(comparison, _heading(content), path.suffix[1:].lower()))


def _parser() -> Parser:
    parser = Parser(prog="python -m pcngd shift", description="Diversity and correlation shift. See docs/shift.md.")
    add = parser.add_argument
    for name in ("Dataset", "DataFolder"):
        add_option(parser, name, DataOptions.declared()[name])
    add("--halves", action="store_true", help="compare two random halves of the training split, in place of domains")
    add("--features", metavar="timm:NAME", help="compare images by this frozen network's features; default: by pixels")
    add("--device", metavar="X", help="the device that computes --features, such as cpu or cuda; default: auto")
    add("--seed", metavar="N", default=0, help="the seed of the estimate's random numbers (default: 0)")
    add(
        "--max-examples",
        metavar="N",
        default=MOST_EXAMPLES,
        help=f"use at most this many examples of each side (default: {MOST_EXAMPLES})",
    )
    add("--no-pairs", action="store_true", help="skip the pairs of domains, and so the spread within each side")
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--save", metavar="FolderName", help="write the result and its picture to FolderName/shifts/, for the report")
    add("--picture", metavar="FILE", help="draw the result into this .png, .pdf or .svg file")
    section = parser.add_argument_group("data, as for a run")
    for name, declared in DATA_OPTIONS.items():
        add_option(section, name, declared)
    return parser


def _options(given: argparse.Namespace) -> ShiftOptions:
    if given.features is not None and not is_pretrained(given.features):
        raise BadInput(f"--features takes timm:NAME, such as timm:resnet18.a1_in1k, not {given.features!r}.")
    if given.halves and (given.train_domains or given.test_domains):
        raise BadInput("--halves makes its own sides; leave out either it or the lists of domains.")
    data = DataOptions(
        **{name: option.checked(name, vars(given).get(name)) for name, option in DataOptions.declared().items()}
    )
    data.Dataset = choose(data.Dataset, READERS, "Dataset")
    if not given.halves and data.reader.has_domains is False:
        raise BadInput(
            f"{data.Dataset} has no domains; give --halves to compare two random halves of it, or {WHERE_DOMAINS_ARE}."
        )
    facts = data.values() | {"reader": data.reader, "Architecture": given.features or ""}
    for name, declared in DATA_OPTIONS.items():
        if declared.only and not declared.only.holds(facts) and getattr(data, name) != declared.default:
            notice(f"{spelling(name)} is for {declared.only.purpose}, and changes nothing here.")
            setattr(data, name, declared.default)
    data.check(facts)
    if data.imbalance or data.majority:
        notice("the shift is between balanced classes, so --imbalance and --majority are recorded but cut nothing.")
    device = MachineOptions.declared()["device"].checked("device", given.device)
    return ShiftOptions(data, given.features, MachineOptions(device=device))


def _heading(content: dict[str, Any]) -> str:
    by = f", by the features of {content['features']}" if content["features"] else ""
    is_published = content["Dataset"] in (*BUILT_IN, "ColoredMNIST", "PACS")
    return f"Shift in {content['Dataset' if is_published else 'data_name']}{by}"


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise BadInput(f"cannot write {path} ({error.strerror}); choose another place.") from None
    print(f"Wrote {path}", file=sys.stderr)
