"""The options of runs on clients, and which of them go together."""

from collections.abc import Mapping
from typing import Any

from pcngd.config import checks
from pcngd.config.checks import fraction, integer, number, one_of, positive
from pcngd.config.options import DATA, Only, Options, option, spelling
from pcngd.errors import BadInput

DEFAULT_CLIENTS = 10

moderate = number(lambda value: 1e-12 <= value <= 1e12, "from 1e-12 to 1e12")
partition = checks.with_number(
    {
        "iid": None,
        "shards": (2, integer(1)),
        "dirichlet": (0.5, number(lambda value: 0 < value <= 1e12, "above 0, and at most 1e12")),
        "unequal": (1.0, number(lambda value: 0 <= value <= 100, "from 0 to 100")),
        "column": (None, checks.text),
    }
)
codec = checks.with_number({"topk": (0.01, fraction), "randk": (0.1, fraction), "quantize": (8, integer(2, 16))})
WORKS_ALONE = Only("algorithms whose clients take several steps, as LocalSGD", lambda run: run["clients_work_alone"])
NOISY = Only("a run with --noise", lambda run: run["noise"])


def step_list(value: Any, name: str) -> str:
    steps = {integer(1)(word, f"each step in {name}") for word in checks.names(value, name).split(",")}
    return ",".join(map(str, sorted(steps)))


def no_epsilon(cause: str, fix: str) -> BadInput:
    """The refusal of a run in which the clients' data would reach the model outside the noisy sum."""
    return BadInput(
        f"the ε of --noise would not hold, because {cause}; {fix}. With --no-secret-noise it runs, and reports no ε."
    )


class ClientOptions(Options):
    clients: int | None = option(
        None, f"the number of clients; default: {DEFAULT_CLIENTS}, or those in the data", integer(1), named_in=DATA
    )
    partition: str = option(
        "iid",
        "how the training set is split over the clients: iid, shards:N, dirichlet:ALPHA, unequal:SIGMA or column:NAME",
        partition,
        named_in=DATA,
        only=Only("data that are not yet split over clients", lambda run: run["Dataset"] != "ClientFolder"),
    )

    rounds: int | None = option(None, "the number of rounds to train, in place of --epochs", integer(0), named_in=None)
    local_steps: int | None = option(
        None,
        "the number of steps that a client takes in a round; default for LocalSGD: 1",
        integer(1),
        only=WORKS_ALONE,
    )
    local_epochs: int | None = option(
        None, "the number of epochs that a client runs in a round; default for FedAvg: 1", integer(1), only=WORKS_ALONE
    )
    sync_steps: str | None = option(
        None, "the steps after which the clients' models are averaged, such as 1,5,20", step_list, only=WORKS_ALONE
    )
    local_rule: str = option("SGD", "the per-class rule by which each client steps, such as SGD or PCNSGD+O")
    local_lr: float | None = option(
        None, "a learning rate for the clients, so that LR is the server's alone", positive, tuned=True
    )
    average_iterates: bool = option(
        False, "measure and save the mean of the models of all steps t, weighted by (horizon + t)²"
    )

    participation: float = option(1.0, "the share of the clients that is selected for a round", fraction)
    selection: str = option(
        "uniform",
        "how a round's clients are selected: uniform, in proportion to their size, or by the highest loss",
        one_of(["uniform", "size", "loss"]),
    )
    candidates: int | None = option(
        None,
        "the number of clients that --selection loss asks for their loss; default: twice as many as it selects",
        integer(1),
        only=Only("--selection loss", lambda run: run["selection"] == "loss"),
    )

    compress: str | None = option(
        None, "compress what the clients send, by topk:FRACTION, randk:FRACTION or quantize:BITS", codec
    )
    compress_down: str | None = option(
        None, "compress what the server sends, by topk:FRACTION, randk:FRACTION or quantize:BITS", codec
    )

    client_speed: float = option(
        1000.0, "the examples that the median simulated client trains on in a second", moderate
    )
    bandwidth: float = option(1e6, "the bytes that the median simulated client sends or receives in a second", moderate)
    device_spread: float = option(
        0.0,
        "how much the clients' speeds and bandwidths differ, as the standard deviation of their logarithms",
        number(lambda value: 0 <= value <= 10, "from 0 to 10"),
    )
    failure_rate: float = option(
        0.0, "the chance that a selected client does not answer", number(lambda value: 0 <= value <= 1, "from 0 to 1")
    )
    deadline: float | None = option(
        None, "the simulated seconds after which a round goes on without the clients that are late", positive
    )

    clip: float | None = option(None, "scale each client's update down to at most this norm", moderate)
    noise: float = option(
        0.0,
        "for differential privacy, add Gaussian noise of this many times --clip to the sum of the updates",
        number(lambda value: value == 0 or 1e-6 <= value <= 1e3, "from 1e-6 to 1e3, or 0"),
    )
    delta: float = option(
        1e-5,
        "the δ of the (ε, δ) privacy guarantee, at which ε is reported",
        number(lambda value: 0 < value < 1, "between 0 and 1"),
        only=NOISY,
    )
    secret_noise: bool = option(
        True,
        "draw the privacy noise from the operating system, which is the default; "
        "with --no-secret-noise it follows from the seed, for debugging, and the run reports no ε",
        named_in=None,  # `private` names the folder
        only=NOISY,
    )

    named_classes: tuple[str, ...] = ()  # by --classes, in lower case and without spaces

    def is_private(self) -> bool:
        """Whether the run reports an ε."""
        return bool(self.noise and self.secret_noise)

    def values(self) -> dict[str, Any]:
        """`private` is stored with the options: only a run that has it is credited with its ε."""
        return super().values() | {"private": self.is_private()}

    def configure(self, data: Any) -> None:
        """Tells the `DataOptions` what the clients need of the data."""
        data.client_column = self.client_column()
        data.private = self.is_private()
        self.named_classes = tuple((data.classes or "").casefold().replace(" ", "").split(","))
        if data.private and data.Dataset == "ClientFolder":
            if data.valid_from == "train":
                raise no_epsilon("the best step would be chosen on the clients' own examples", "leave out --valid-from")
            data.valid_from = "none"

    def client_column(self) -> str | None:
        kind, _, name = self.partition.partition(":")
        return name if kind == "column" else None

    def check(self, others: Mapping[str, Any]) -> None:
        work = [spelling(name) for name in ("local_steps", "local_epochs", "sync_steps") if getattr(self, name)]
        if len(work) > 1:
            raise BadInput(f"{' and '.join(work)} each say how long a client works; give one of them.")
        if self.rounds is not None and others["steps"] is not None:
            raise BadInput("--rounds and --steps are both the budget; give one of them.")
        if self.client_column() and others["Dataset"] != "Table":
            raise BadInput(
                f"--partition column is for the Dataset Table, not {others['Dataset']}; choose another partition."
            )
        if self.average_iterates and others["schedule"] != "inverse":
            raise BadInput(
                "--average-iterates takes its weights from --schedule inverse; add that, with its --horizon."
            )
        if self.average_iterates and self.selection == "loss":
            raise BadInput(
                "--average-iterates shows another model than the clients train; leave it out, or --selection loss."
            )
        if self.noise:
            self._check_noise()
        if self.is_private():
            _check_private(others)

    def _check_noise(self) -> None:
        if not self.clip:
            raise BadInput("--noise is in units of --clip, which bounds an update; add --clip.")
        if self.selection != "uniform":
            raise BadInput(
                "the privacy accountant assumes that clients are drawn uniformly; leave out --selection, or --noise."
            )
        if self.compress or self.average_iterates:
            raise BadInput(
                "the privacy accountant covers neither --compress nor --average-iterates; leave them out, or --noise."
            )


def _check_private(run: Mapping[str, Any]) -> None:
    if run["init_from"]:
        raise no_epsilon("the run behind --init-from may have learnt from the clients' data", "leave that option out")
    if run["reweight_from"] is not None:
        raise no_epsilon("--reweight-from uses the class counts of all clients", "leave that option out")
    for cut in ("imbalance", "majority"):
        if run["Dataset"] == "ClientFolder" and run[cut] is not None:
            cause = f"under {spelling(cut)} the examples that a client keeps depend on the other clients"
            raise no_epsilon(cause, "leave that option out")
