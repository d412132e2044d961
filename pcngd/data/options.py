"""The options that say which examples a run has."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import integer, is_pretrained, number, one_of
from pcngd.config.options import DATA, Only, Options, option, spelling
from pcngd.data import READERS, USERS_READER, WHERE_DOMAINS_ARE, Reader
from pcngd.data.limits import LONGEST_SIDE
from pcngd.errors import BadInput

USUAL_TRAIN = "0.1,0.2"  # ColoredMNIST's domains
USUAL_TEST = "0.9"
SPREAD = "spread"

probability = number(lambda value: 0 <= value <= 1, "from 0 to 1")


def probabilities(listed: str, name: str) -> list[float]:
    return [probability(word.strip() or "nothing", name) for word in listed.split(",")]


def intensities(value: Any, name: str) -> str:
    listed = checks.names(value, name)
    return listed if listed == SPREAD else ",".join(f"{value:g}" for value in probabilities(listed, f"each of {name}"))


def _resizes(run: Mapping[str, Any]) -> bool:
    is_resized_by_network = is_pretrained(run["Architecture"]) or run["Architecture"].startswith("torchvision:")
    return run["reader"].has_image_files or is_resized_by_network


def _for(*datasets: str) -> Only:
    return Only(f"the Dataset {' or '.join(datasets)}", lambda run: run["reader"] in map(READERS.get, datasets))


TABLES = _for("Table", "ClientFolder")
TABLES_AND_LISTS = _for("Table", "ClientFolder", "ImageList")
of_data = partial(option, named_in=DATA)
of_tables = partial(of_data, only=TABLES)
of_lists = partial(of_data, only=TABLES_AND_LISTS)
of_colours = partial(of_data, only=_for("ColoredMNIST"))


class DataOptions(Options):
    Dataset: str = option(
        "Digits", f"the data set: {', '.join(READERS)}, or a name of your own in CodeBlocks.DATASETS", named_in=None
    )
    DataFolder: str = option(
        "Data", "the file or folder that holds the data, or that they are downloaded to", checks.place, named_in=None
    )

    classes: str | None = of_data(
        None, "keep only these classes, by name or number and in this order; 3+5 merges classes 3 and 5", checks.names
    )
    imbalance: float | None = of_data(
        None,
        "cut the training set so that the first class has this many times the examples of the last",
        number(lambda value: value >= 1, "of 1 or more"),
    )
    profile: str = of_data(
        "exp",
        "how --imbalance shrinks the classes: exp lets their sizes fall exponentially, and step cuts the later half",
        one_of(["exp", "step"]),
        only=Only("a cut by --imbalance", lambda run: run["imbalance"] is not None),
    )
    majority: int | None = of_data(
        None, "keep at most this many training examples of the first class, and shrink the others alike", integer(1)
    )
    data_seed: int = of_data(0, "the seed that decides which training examples a cut keeps", integer(0))
    valid_from: str = of_data(
        "test",
        "where the validation examples come from: test takes the data's own validation split, or else half of the "
        "test split; train takes a fifth of each training class; none does without",
        one_of(["test", "train", "none"]),
        only=Only("data without domains", lambda run: not run["reader"].has_domains),
    )
    image_size: int | None = of_data(
        None,
        "resize images to squares with this side; image files get 64 by default, or a timm network's own size",
        integer(1, LONGEST_SIDE),
        only=Only("image files, or an Architecture timm:NAME or torchvision:NAME", _resizes),
    )
    skip_images: str | None = of_data(
        None,
        "leave out the image files that match these patterns, such as '*_mask.png'; none keeps even masks",
        checks.names,
        only=_for("ImageFolder", "DomainFolder", "ClientFolder"),
    )
    image_root: str | None = option(
        None,
        "the folder that the paths in a list of images start from; by default the list's own folder, or the one above",
        checks.place,
        named_in=None,
        only=_for("ImageList"),
    )

    label: str | None = of_lists(
        None,
        "the table's column that holds the class; by default one called label, target, class or y, or else the last",
        checks.text,
    )
    drop_columns: str | None = of_tables(None, "leave these columns of a table out", checks.names)
    keep_columns: str | None = of_tables(
        None, "use these columns of a table although they look like identifiers or copies of the label", checks.names
    )
    text_columns: str | None = of_lists(None, "read these columns of a table as text, whatever they hold", checks.names)
    header_line: int | None = of_lists(
        None, "the number of the line that names a table's columns, or 0 if no line does", integer(0)
    )
    decimal: str | None = of_tables(
        None, "the decimal mark of a table whose numbers leave it open: point or comma", one_of(["point", "comma"])
    )
    dates: str | None = of_tables(
        None,
        "how to read a table's dates such as 01/02/2024: day-first or month-first",
        one_of(["day-first", "month-first"]),
    )
    sheet: str | None = of_lists(None, "the sheet of a workbook to read; by default the fullest", checks.text)

    train_domains: str | None = of_data(
        None,
        "the domains to train on, by name or number; by default all but the test domains. "
        f"For ColoredMNIST, their flip probabilities, by default {USUAL_TRAIN}",
        checks.names,
    )
    test_domains: str | None = of_data(
        None,
        "the domains to test on, by name or number; by default all but the training domains. "
        f"For ColoredMNIST, their flip probabilities, by default {USUAL_TEST}",
        checks.names,
    )
    blue: str | None = of_colours(
        None,
        "give ColoredMNIST a blue channel with this mean intensity in each domain; given alone, from 0 to 1",
        intensities,
        alone=SPREAD,
    )
    subsample: bool = of_colours(False, "keep every second pixel of ColoredMNIST, which leaves images of 14×14")
    domain_size: int | None = of_colours(
        None,
        "the number of training examples in each training domain of ColoredMNIST; by default all get an equal share",
        integer(1),
    )

    # What the rest of the run tells the readers.
    definition: Any = None  # Dataset's entry in the registry
    results = "Results"  # a report's figures are no data
    client_column: str | None = None
    machine: Any = None  # of a run on clients, whose processes may each read their own
    private = False  # the run reports an ε, so nothing may be fitted to the clients' examples
    domains_wanted_by: str | None = None  # as the user spelled it

    @property
    def reader(self) -> Reader:
        definition = self.definition or READERS[self.Dataset]
        return definition if isinstance(definition, Reader) else USERS_READER

    def needs_domains(self) -> str | None:
        """What asks for them, as the user spelled it."""
        lists = (spelling(name) for name in ("train_domains", "test_domains") if getattr(self, name))
        return self.domains_wanted_by or next(lists, None)

    def check(self, others: Mapping[str, Any]) -> None:
        if self.needs_domains() and self.reader.has_domains is False:
            raise BadInput(f"{self.needs_domains()} needs domains, and {self.Dataset} has none; {WHERE_DOMAINS_ARE}.")
        if self.Dataset == "ColoredMNIST":
            self.blue_intensities()  # checks both lists

    def flip_probabilities(self) -> tuple[list[float], list[float]]:
        """Of ColoredMNIST's training domains, and of its test domains."""
        return (
            probabilities(self.train_domains or USUAL_TRAIN, "each flip probability in --train-domains"),
            probabilities(self.test_domains or USUAL_TEST, "each flip probability in --test-domains"),
        )

    def blue_intensities(self) -> list[float]:
        """The training domains' first. Empty without --blue."""
        count = sum(map(len, self.flip_probabilities()))
        if self.blue is None:
            return []
        if self.blue == SPREAD:
            return [place / (count - 1) for place in range(count)]
        listed = probabilities(self.blue, "--blue")
        if len(listed) != count:
            raise BadInput(f"--blue lists {len(listed)} intensities for {count} domains; give one for each, test last.")
        return listed


TABLE_OPTIONS = [name for name, found in DataOptions.declared().items() if found.only in (TABLES, TABLES_AND_LISTS)]
