"""`python -m pcngd shift`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from pcngd.clients.settings import ClientSettings
from pcngd.data import BUILT_IN, WITH_DOMAINS
from pcngd.errors import BadInput, notice, say
from pcngd.runs import checks, files
from pcngd.runs.checks import is_pretrained
from pcngd.runs.command_line import Parser
from pcngd.runs.declare import DATA, option
from pcngd.runs.settings import FIELDS, Settings, check_params
from pcngd.shift.sample import FEWEST_OF_A_SIDE, MOST_EXAMPLES

# A run's own data options, so that the shift is that of the run's data.
OF_CLIENTS = {declared.name for declared in fields(ClientSettings)}
DATA_OPTIONS = [name for name in FIELDS if FIELDS[name].metadata["named_in"] == DATA and name not in OF_CLIENTS]
PICTURE_KINDS = ("png", "pdf", "svg")


def command(arguments: Sequence[str]) -> None:
    given = _parser().parse_args(arguments)
    seed = checks.integer(0)(given.seed, "--seed")
    most = checks.integer(FEWEST_OF_A_SIDE)(given.max_examples, "--max-examples")
    settings = _settings(given)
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
        comparison = compare(load(settings, given.halves, most, seed), seed, most, not given.no_pairs)
    content = output.record(comparison, settings, seed, most)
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
        add(name, help=FIELDS[name].metadata["help"])
    add("--halves", action="store_true", help="compare two random halves of the training split, in place of domains")
    add("--features", metavar="timm:NAME", help="compare images by this frozen network's features; default: by pixels")
    add("--device", metavar="X", help="for --features: " + FIELDS["device"].metadata["help"])
    add("--seed", metavar="N", default=0, help="of the estimate (default: 0)")
    add("--max-examples", metavar="N", default=MOST_EXAMPLES, help=f"of each side (default: {MOST_EXAMPLES})")
    add("--no-pairs", action="store_true", help="skip the pairs of domains, and so the spread within each side")
    add("--json", action="store_true", help="print one JSON object")
    add("--save", metavar="FolderName", help="write the result and its picture to FolderName/shifts/, for the report")
    add("--picture", metavar="FILE", help="draw the result into this .png, .pdf or .svg file")
    add = parser.add_argument_group("data, as for a run").add_argument
    for name in DATA_OPTIONS:
        help, alone = FIELDS[name].metadata["help"], FIELDS[name].metadata["alone"]
        if alone is True:
            add(option(name), action="store_true", help=help)
        else:
            optional: dict[str, Any] = {"nargs": "?", "const": alone} if alone else {}
            add(option(name), metavar="X", help=help, **optional)
    return parser


def _settings(given: argparse.Namespace) -> Settings:
    if given.features is not None and not is_pretrained(given.features):
        raise BadInput(f"--features takes timm:NAME, such as timm:resnet18.a1_in1k, not {given.features!r}.")
    if given.halves and (given.train_domains or given.test_domains):
        raise BadInput("--halves makes its own sides; leave out either it or the lists of domains.")
    dataset = FIELDS["Dataset"].metadata["check"](given.Dataset, "Dataset")
    if not given.halves and dataset not in (*WITH_DOMAINS, "Arrays"):
        raise BadInput(
            f"{dataset} has no domains; give --halves to compare two random halves of it, or use "
            f"{', '.join(WITH_DOMAINS)}, or Arrays with domain_train and domain_test."
        )
    params = {name: getattr(given, name) for name in ("Dataset", "DataFolder", "device", *DATA_OPTIONS)}
    settings = check_params({**params, "Architecture": given.features})
    if settings.imbalance or settings.majority:
        notice("the shift is between balanced classes, so --imbalance and --majority are recorded but cut nothing.")
    return settings


def _heading(content: dict[str, Any]) -> str:
    by = f", by the features of {content['features']}" if content["features"] else ""
    own = content["Dataset"] not in (*BUILT_IN, "ColoredMNIST", "PACS")
    return f"Shift in {content['data_name' if own else 'Dataset']}{by}"


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise BadInput(f"cannot write {path} ({error.strerror}); choose another place.") from None
    print(f"Wrote {path}", file=sys.stderr)
