"""How far a run has come, and the hooks that are told of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from fedlightning.federation.backend import DeviceUse, Evaluation
from fedlightning.federation.plan import Plan
from fedlightning.federation.server import ServerState
from fedlightning.strategies import Update
from fedlightning.training.products import Products

_PHASES = ("prepare", "compile", "train", "evaluate")


@dataclass
class Progress:
    """The server's state, with how the run takes its steps, its timings and its history."""

    state: ServerState
    compiled: bool
    stack: int = 1
    products: Products | None = None  # runs of earlier releases have none, and so keep their arithmetic
    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PHASES, 0.0))
    logging_seconds: float = 0.0  # in callbacks; those between two rounds are also part of `train`
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def round(self) -> int:
        return self.state.round

    @property
    def best_round(self) -> int:
        return self.state.best_round

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[phase] += perf_counter() - start


@dataclass(frozen=True)
class RoundReport:
    """What happened in a round, by client name. Round 0 only evaluates the untrained model."""

    validation: Evaluation
    updates: dict[str, Update] = field(default_factory=dict)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # clients whose update was not finite
    devices: Sequence[DeviceUse] = ()  # by rank
    dropped: list[str] = field(default_factory=list)
    stragglers: list[str] = field(default_factory=list)
    bytes_down: int = 0  # from the server to the clients
    bytes_up: int = 0

    @property
    def losses(self) -> dict[str, float]:
        """The training losses, as means over the samples of the clients whose updates counted."""
        return self._means("losses")

    @property
    def logged(self) -> dict[str, float]:
        """The same means of what a LightningModule gave to `self.log`."""
        return self._means("logged")

    def as_history(self, round_number: int) -> dict[str, Any]:
        return {
            "round": round_number,
            "clients": list(self.updates),
            "left_out": self.left_out,
            "dropped": self.dropped,
            "stragglers": self.stragglers,
            "bytes": {"down": self.bytes_down, "up": self.bytes_up},
            "losses": self.losses,
            "validation": {name: value for name, value in self.validation.pooled.items() if isinstance(value, float)},
        }

    def _means(self, attribute: str) -> dict[str, float]:
        terms: dict[str, list[tuple[float, int]]] = {}
        for update in self.updates.values():
            for name, value in getattr(update, attribute).items():
                terms.setdefault(name, []).append((value * update.samples, update.samples))
        return {name: sum(t for t, _ in pairs) / sum(n for _, n in pairs) for name, pairs in terms.items()}


class Callback:
    """Hooks that rank 0 calls."""

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        """Before the first round of a new or resumed run."""

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        """After a round's evaluation."""

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        """After the test, with what `metrics.json` holds."""
