"""A run's curves: a value for each tag and round."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.fabric.loggers import Logger

from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Callback, Progress, RoundReport

Group = tuple[str, Mapping[str, Any], str]  # a tag's start, values by name, and a tag's end


@dataclass(frozen=True)
class Tags:
    """With `simulated` data every tag says so, and with simulated samples `added` those of the validation do."""

    clients: Sequence[str]  # that get curves of their own
    simulated: bool
    added: bool
    weights: bool = True  # whether the strategy's figures are single clients', and not those of a sum's stand-ins

    def of(self, group: str, name: str) -> str:
        partly = "partly-simulated-" if self.added and group.endswith(("validation", "Each client")) else ""
        return f"{'simulated-' if self.simulated else partly}{group}/{name}"

    def leading(self, name: str) -> str:
        """In the group that TensorBoard shows first."""
        return self.of("Convergence, partly simulated" if self.added and not self.simulated else "Convergence", name)


class Scalars(Callback, ABC):
    def __init__(self, tags: Tags) -> None:
        self.tags = tags

    @abstractmethod
    def write(self, values: dict[str, float], round_number: int) -> None: ...

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        self._write_groups(self._groups(report), progress.round)

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        self._write_groups([("test", metrics["test"], "")], metrics["best_round"])

    def _groups(self, report: RoundReport) -> Iterator[Group]:
        yield "validation", report.validation.pooled, ""
        yield "loss", report.losses, ""
        yield "logged", report.logged, ""
        yield "updates", {name: float(len(getattr(report, name))) for name in ("left_out", "dropped", "stragglers")}, ""
        yield "bytes", {"down": float(report.bytes_down), "up": float(report.bytes_up)}, ""
        for rank, use in enumerate(report.devices):
            yield "device_seconds", {"busy": use.busy_seconds, "idle": use.idle_seconds}, f"/rank {rank}"
        for client in self.tags.clients:
            yield "client_validation", report.validation.clients.get(client, {}), f"/{client}"
            if client in report.updates:
                yield "client_loss", report.updates[client].losses, f"/{client}"
                yield "client_logged", report.updates[client].logged, f"/{client}"
                yield "client_weight", {name: values[client] for name, values in report.figures.items()}, f"/{client}"

    def _write_groups(self, groups: Iterable[Group], round_number: int) -> None:
        values = {
            self.tags.of(group, name + end): value
            for group, named, end in groups
            for name, value in named.items()
            if isinstance(value, float)
        }
        self.write(values, round_number)


class ToLogger(Scalars):
    """Gives a Lightning logger the settings, and the curves that TensorBoard gets."""

    def __init__(self, tags: Tags, logger: Logger, settings: dict[str, Any]) -> None:
        super().__init__(tags)
        self.logger, self.settings = logger, settings

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        self.logger.log_hyperparams(self.settings)

    def write(self, values: dict[str, float], round_number: int) -> None:
        self.logger.log_metrics(values, round_number)
        self.logger.save()

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        super().on_fit_end(metrics)
        self.logger.finalize("success")
