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


class ClientOptions(Options):
    clients: int | None = option(None, f"their number; default: {DEFAULT_CLIENTS}", integer(1), named_in=DATA)
    partition: str = option(
        "iid",
        "iid, shards:N, dirichlet:ALPHA, unequal:SIGMA or column:NAME",
        partition,
        named_in=DATA,
        only=Only("data that are not yet split over clients", lambda run: run["Dataset"] != "ClientFolder"),
    )

    rounds: int | None = option(None, "the budget in rounds, which wins over --epochs", integer(0), named_in=None)
    local_steps: int | None = option(None, "H, a client's steps in a round; default: 1", integer(1), only=WORKS_ALONE)
    local_epochs: int | None = option(
        None, "E, its epochs instead; default for FedAvg: 1", integer(1), only=WORKS_ALONE
    )
    sync_steps: str | None = option(
        None, "or the steps after which the models are averaged", step_list, only=WORKS_ALONE
    )
    local_rule: str = option("SGD", "the per-class rule by which a client steps")
    local_lr: float | None = option(None, "the clients' learning rate, where LR is the server's", positive, tuned=True)
    average_iterates: bool = option(False, "measure and save the mean of all iterates, with weights (horizon + t)²")

    participation: float = option(1.0, "the share of the clients that is selected for a round", fraction)
    selection: str = option("uniform", "uniform, size or loss", one_of(["uniform", "size", "loss"]))
    candidates: int | None = option(
        None,
        "the clients that are asked for their loss; default: twice the selected",
        integer(1),
        only=Only("--selection loss", lambda run: run["selection"] == "loss"),
    )

    compress: str | None = option(None, "what clients send: topk:FRACTION, randk:FRACTION or quantize:BITS", codec)
    compress_down: str | None = option(None, "the same for what the server sends", codec)

    client_speed: float = option(1000.0, "the median device's examples a second", moderate)
    bandwidth: float = option(1e6, "the median device's bytes a second, each way", moderate)
    device_spread: float = option(
        0.0, "the standard deviation of the logarithms of both", number(lambda value: 0 <= value <= 10, "from 0 to 10")
    )
    failure_rate: float = option(
        0.0, "the chance that a selected client does not answer", number(lambda value: 0 <= value <= 1, "from 0 to 1")
    )
    deadline: float | None = option(None, "simulated seconds after which a round goes on without the rest", positive)

    clip: float | None = option(None, "the greatest norm of a client's update", moderate)
    noise: float = option(
        0.0,
        "the Gaussian noise on the updates' sum, in units of --clip",
        number(lambda value: value == 0 or 1e-6 <= value <= 1e3, "from 1e-6 to 1e3, or 0"),
    )
    delta: float = option(
        1e-5,
        "the δ at which ε is reported",
        number(lambda value: 0 < value < 1, "between 0 and 1"),
        only=NOISY,
    )
    secret_noise: bool = option(
        False, "draw the noise and the clients from the system's randomness, so that no run repeats", only=NOISY
    )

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
        if data.private and data.Dataset == "ClientFolder":
            if data.valid_from == "train":
                raise BadInput(
                    "a run that reports an ε may not choose a step or a setting on the clients' own examples; "
                    "leave out --valid-from train."
                )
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
            self._check_privacy()

    def _check_privacy(self) -> None:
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
