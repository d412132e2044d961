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

USUAL_TRAIN, USUAL_TEST = "0.1,0.2", "0.9"  # ColoredMNIST's domains
SPREAD = "spread"

probability = number(lambda value: 0 <= value <= 1, "from 0 to 1")


def probabilities(listed: str, name: str) -> list[float]:
    return [probability(word.strip() or "nothing", name) for word in listed.split(",")]


def intensities(value: Any, name: str) -> str:
    listed = checks.names(value, name)
    return listed if listed == SPREAD else ",".join(f"{one:g}" for one in probabilities(listed, f"each of {name}"))


def _resizes(run: Mapping[str, Any]) -> bool:
    is_resized_by_network = is_pretrained(run["Architecture"]) or run["Architecture"].startswith("torchvision:")
    return run["reader"].has_image_files or is_resized_by_network


of_data = partial(option, named_in=DATA)
TABLES = Only("the Dataset Table", lambda run: run["reader"] in (READERS["Table"], READERS["ClientFolder"]))
of_tables = partial(of_data, only=TABLES)
of_colours = partial(of_data, only=Only("the Dataset ColoredMNIST", lambda run: run["Dataset"] == "ColoredMNIST"))


class DataOptions(Options):
    Dataset: str = option(
        "Digits", f"{', '.join(READERS)}, or a name of your own in CodeBlocks.DATASETS", named_in=None
    )
    DataFolder: str = option("Data", "where the data are, or get downloaded to", checks.place, named_in=None)

    classes: str | None = of_data(None, "keep these, by name or number, in this order; + merges", checks.names)
    imbalance: float | None = of_data(
        None,
        "cut the training set so that class 0 is this many times the last",
        number(lambda value: value >= 1, "of 1 or more"),
    )
    profile: str = of_data(
        "exp",
        "how the counts fall in between: exp or step",
        one_of(["exp", "step"]),
        only=Only("a cut by --imbalance", lambda run: run["imbalance"] is not None),
    )
    majority: int | None = of_data(None, "keep at most this many training examples of class 0", integer(1))
    data_seed: int = of_data(0, "decides which training examples a cut keeps", integer(0))
    valid_from: str = of_data(
        "test",
        "test: half of the test split, unless the data bring their own; train: a fifth of each training class; none",
        one_of(["test", "train", "none"]),
        only=Only("data without domains", lambda run: not run["reader"].has_domains),
    )
    image_size: int | None = of_data(
        None,
        "resize images to this side; default for image files: 64, or a timm network's own",
        integer(1, LONGEST_SIDE),
        only=Only("image files, or an Architecture timm:NAME or torchvision:NAME", _resizes),
    )

    label: str | None = of_tables(None, "Table: the column that holds the class; default: the last", checks.text)
    drop_columns: str | None = of_tables(None, "Table: leave these columns out", checks.names)
    text_columns: str | None = of_tables(None, "Table: read these columns as text, whatever they hold", checks.names)
    header_line: int | None = of_tables(None, "Table: the line that names the columns; 0: none does", integer(0))
    decimal: str | None = of_tables(None, "Table: the decimal mark, point or comma", one_of(["point", "comma"]))
    dates: str | None = of_tables(
        None, "Table: day-first or month-first, for dates such as 01/02/2024", one_of(["day-first", "month-first"])
    )
    sheet: str | None = of_tables(None, "Table: a workbook's sheet; default: the fullest", checks.text)

    train_domains: str | None = of_data(
        None,
        f"by name or number; default: all but the test domains. ColoredMNIST: flip probabilities ({USUAL_TRAIN})",
        checks.names,
    )
    test_domains: str | None = of_data(
        None, f"likewise; default: all but the training domains, or {USUAL_TEST}", checks.names
    )
    blue: str | None = of_colours(
        None,
        "ColoredMNIST: a blue channel, with this mean intensity in each domain; given alone, spread from 0 to 1",
        intensities,
        alone=SPREAD,
    )
    subsample: bool = of_colours(False, "ColoredMNIST: every second pixel, 14×14")
    domain_size: int | None = of_colours(
        None, "ColoredMNIST: each training domain's training examples; default: equal shares of all digits", integer(1)
    )

    # What the rest of the run tells the readers.
    definition: Any = None  # Dataset's entry in the registry
    results = "Results"  # a report's figures are no data
    client_column: str | None = None
    machine: Any = None  # of a run on clients, whose processes may each read their own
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


TABLE_OPTIONS = [name for name, one in DataOptions.declared().items() if one.only is TABLES]
