"""The round loop. Every rank runs it, and holds the same global model after each round."""

from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

from lightning.fabric import Fabric

from fedlightning.errors import require
from fedlightning.federation.clients import ClientWork
from fedlightning.federation.evaluation import Evaluation, OwnModels, validate
from fedlightning.federation.records import BestBy, Plan, Progress, RoundReport
from fedlightning.models import Classifier
from fedlightning.simulation import watchdog
from fedlightning.simulation.faults import Faults
from fedlightning.strategies import ModelState, Strategy, Update
from fedlightning.strategies.state import restore_state, state_of
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import Finetune, LocalSettings
from fedlightning.training.step import state_dict_of


@dataclass(frozen=True)
class Federation:
    """The clients, their model and the server's strategy."""

    model: Classifier
    strategy: Strategy
    local: LocalSettings
    faults: Faults
    finetune: Finetune
    plan: Plan
    best_by: BestBy
    seed: int

    def run(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> OwnModels:
        """Train the rounds that remain, and leave the best round's weights in the model. Gives the clients' own."""
        self.model.to(fabric.device)
        restore_state(self.strategy, progress.strategy)
        with progress.timing("compile"):
            parts = self.model, self.strategy, self.local, self.faults, self.plan
            clients = ClientWork(fabric, data, *parts, progress, self.seed)
        announce(fabric, progress, "on_fit_start", self.plan, progress)
        report = RoundReport(self._validate(fabric, data, progress))
        if progress.round == 0:
            with progress.timing("train"):
                announce(fabric, progress, "on_round_end", progress, report)

        while not self._over(progress):
            report = self._round(clients, progress, report.validation)
            self._record(progress, report, data)
            with progress.timing("train"):
                announce(fabric, progress, "on_round_end", progress, report)

        remedy = "Lower local.learning_rate" + ", or faults.dropout" * (self.faults.dropout > 0)
        require(progress.best_round > 0, f"No client's update was finite in any round. {remedy}.")
        watchdog.mark("finishing", round_number=0)
        restore_state(self.strategy, progress.best_strategy)
        own = self._own_models(data, progress.best)
        if self.finetune.epochs:
            with progress.timing("train"):
                own |= clients.finetune(self.finetune, progress.best)
        self.model.load_state_dict(state_dict_of(self.model, progress.best))
        return own

    def _round(self, clients: ClientWork, progress: Progress, validation: Evaluation) -> RoundReport:
        shards, chosen = clients.data.shards, self.plan.clients[progress.round]
        with progress.timing("train"):
            updates, devices, stragglers = clients.next_round(validation)
            finite = {shards[client].name: update for client, update in updates.items() if update.finite}
            figures = self._aggregate(progress, finite)
        size = self.strategy.message_bytes(progress.current)
        return RoundReport(
            self._validate(clients.fabric, clients.data, progress),
            {name: update for name, update in finite.items() if update.samples},
            figures,
            left_out=[shards[client].name for client in updates if shards[client].name not in finite],
            devices=devices,
            dropped=[shards[client].name for client in chosen if client not in updates],
            stragglers=[shards[client].name for client in stragglers],
            bytes_down=size * len(chosen),
            bytes_up=size * sum(update.samples > 0 for update in updates.values()),
        )

    def _own_models(self, data: ResidentShards, shared: ModelState) -> dict[int, ModelState]:
        states = ((client, self.strategy.own_state(client, shared)) for client in range(len(data.shards)))
        return {client: state for client, state in states if state is not shared}

    def _over(self, progress: Progress) -> bool:
        return progress.round >= min(
            self.plan.rounds, progress.improved_round + (self.plan.patience or self.plan.rounds)
        )

    def _aggregate(self, progress: Progress, updates: dict[str, Update]) -> dict[str, dict[str, float]]:
        if not updates:
            return {}
        watchdog.mark("aggregating", computing=True)
        state, figures = self.strategy.aggregate(progress.current, progress.previous, list(updates.values()))
        progress.previous, progress.current = progress.current, state
        return {figure: dict(zip(updates, values.tolist(), strict=True)) for figure, values in figures.items()}

    def _validate(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> Evaluation:
        with progress.timing("evaluate"):
            self.model.load_state_dict(state_dict_of(self.model, progress.current))
            return validate(fabric, self.model, data, self._own_models(data, progress.current))

    def _record(self, progress: Progress, report: RoundReport, data: ResidentShards) -> None:
        progress.round, progress.strategy = progress.round + 1, state_of(self.strategy)
        standing = _standing(report.validation, self.best_by)
        if report.updates and (standing > progress.best_standing or not standing):
            if standing[:1] > progress.best_standing[:1] or not standing:
                progress.improved_round = progress.round
            progress.best, progress.best_round, progress.best_standing = progress.current, progress.round, standing
            progress.best_strategy = progress.strategy if self._own_models(data, progress.best) else {}
        validation = {name: value for name, value in report.validation.pooled.items() if isinstance(value, float)}
        progress.history.append(
            {
                "round": progress.round,
                "clients": list(report.updates),
                "left_out": report.left_out,
                "dropped": report.dropped,
                "stragglers": report.stragglers,
                "bytes": {"down": report.bytes_down, "up": report.bytes_up},
                "losses": report.losses,
                "validation": validation,
            }
        )


def announce(fabric: Fabric, progress: Progress, hook: str, *arguments: object) -> None:
    """Call the callbacks, on rank 0."""
    if fabric.is_global_zero:
        watchdog.mark(f"calling the callbacks' {hook}")
        started = perf_counter()
        fabric.call(hook, *arguments)
        progress.logging_seconds += perf_counter() - started


def _standing(validation: Evaluation, best_by: BestBy) -> list[float]:
    """The greater the better: the score, then the lower loss. Empty without validation samples: the last round wins."""
    clients = [scores for scores in validation.clients.values() if scores["samples"]]
    if not clients:
        return []
    if best_by.startswith("client_"):
        values = [scores[best_by.removeprefix("client_")] for scores in clients]
        # F1 is undefined only where there is neither an attack nor a false alarm.
        return [fmean(1.0 if v is None else v for v in values), -fmean(scores["loss"] for scores in clients)]
    return [validation.pooled[best_by] or 0.0, -validation.pooled["loss"]]
