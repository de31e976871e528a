"""What a run plans, how far it has come, and the hooks that are told of both."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, NamedTuple

from fedlightning.federation.evaluation import Evaluation
from fedlightning.strategies import ModelState, Update

BestBy = Literal["client_balanced_accuracy", "client_f1", "accuracy", "f1"]
_PHASES = ("prepare", "compile", "train", "evaluate")


@dataclass(frozen=True)
class Plan:
    """The run's work; both lists start at round 1. A strategy that sets workloads may take fewer steps."""

    clients: list[list[int]]
    steps: list[int]
    batch_size: int  # that the step is compiled for
    patience: int | None = None  # the run ends this many rounds after its score last rose
    bad: frozenset[int] = frozenset()  # the clients that `faults` makes bad

    @property
    def rounds(self) -> int:
        return len(self.clients)


@dataclass
class Progress:
    """All that a resumed run needs in order to go on as if it had never stopped."""

    current: ModelState
    previous: ModelState
    best: ModelState
    compiled: bool
    stack: int = 1
    round: int = 0
    best_round: int = 0
    improved_round: int = 0  # the last to raise the score itself; a later one may be best by its loss
    best_standing: list[float] = field(default_factory=list)
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PHASES, 0.0))
    history: list[dict[str, Any]] = field(default_factory=list)
    logging_seconds: float = 0.0  # in callbacks; those between two rounds are also part of `train`
    strategy: dict[str, Any] = field(default_factory=dict)  # its state
    best_strategy: dict[str, Any] = field(default_factory=dict)  # and at the best round, if clients have own models

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[phase] += perf_counter() - start


class DeviceUse(NamedTuple):
    """A rank's part in a round. It is idle while it waits for the slowest."""

    device: str
    clients: list[str]
    busy_seconds: float
    idle_seconds: float


@dataclass(frozen=True)
class RoundReport:
    """What happened in a round, by client name. Round 0 only evaluates the untrained model."""

    validation: Evaluation
    updates: dict[str, Update] = field(default_factory=dict)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # clients whose update was not finite
    devices: list[DeviceUse] = field(default_factory=list)  # by rank
    dropped: list[str] = field(default_factory=list)
    stragglers: list[str] = field(default_factory=list)
    bytes_down: int = 0  # that the server would send to the clients
    bytes_up: int = 0

    @property
    def losses(self) -> dict[str, float]:
        """The training losses, as means over the samples of the clients whose updates counted."""
        updates = list(self.updates.values())
        samples = sum(update.samples for update in updates)
        names = updates[0].losses if updates else ()
        return {name: sum(update.losses[name] * update.samples for update in updates) / samples for name in names}


class Callback:
    """Hooks that rank 0 calls, through `fabric.call`."""

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        """Before the first round of a new or resumed run."""

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        """After a round's evaluation."""

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        """After the test, with what `metrics.json` holds."""
