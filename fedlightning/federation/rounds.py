"""The round loop. Every rank runs it, and holds the same global model after each round."""

import logging
import math
import platform
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter

from lightning.fabric import Fabric

from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import Evaluation, validate
from fedlightning.federation.exchange import gather
from fedlightning.federation.local import LocalSettings
from fedlightning.federation.paths import Path, Steps, build_steps
from fedlightning.federation.placement import group, group_costs, place
from fedlightning.federation.records import BestBy, DeviceUse, Plan, Progress, RoundReport
from fedlightning.federation.shards import ResidentShards
from fedlightning.federation.step import state_dict_of
from fedlightning.federation.trainer import LocalTrainer, Task
from fedlightning.models import Classifier
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.strategies import Strategy, Update

log = logging.getLogger(__name__)

_MAX_REPLAYS = 8  # a GPU has as many queues of work, by default


@dataclass(frozen=True)
class Federation:
    """The clients, their model and the server's strategy."""

    model: Classifier
    strategy: Strategy
    local: LocalSettings
    plan: Plan
    best_by: BestBy
    seed: int

    def run(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> None:
        """Train the rounds that remain, and leave the best round's weights in the model."""
        self.model.to(fabric.device)
        with progress.timing("compile"):
            trainer = None if self._over(progress) else LocalTrainer(self.model, self._steps(fabric, progress), data)
        announce(fabric, progress, "on_fit_start", self.plan, progress)
        report = RoundReport(self._validate(fabric, data, progress))
        if progress.round == 0:
            with progress.timing("train"):
                announce(fabric, progress, "on_round_end", progress, report)

        while trainer and not self._over(progress):
            with progress.timing("train"):
                updates, devices = self._train_clients(fabric, trainer, progress, report.validation)
                finite = {name: update for name, update in updates.items() if update.finite}
                figures = self._aggregate(progress, finite)
            trained = {name: update for name, update in finite.items() if update.samples}
            left_out = [name for name in updates if name not in finite]
            report = RoundReport(self._validate(fabric, data, progress), trained, figures, left_out, devices)
            self._record(progress, report)
            with progress.timing("train"):
                announce(fabric, progress, "on_round_end", progress, report)

        require(progress.best_round > 0, "No client's update was finite in any round. Lower local.learning_rate.")
        self.model.load_state_dict(state_dict_of(self.model, progress.best))

    def _steps(self, fabric: Fabric, progress: Progress) -> Steps:
        """The path that the run has chosen, as far as it works here. A GPU also replays the step."""
        groups = math.ceil(max(map(len, self.plan.clients)) / progress.stack / fabric.world_size)
        wanted = Path(progress.stack, progress.compiled, min(groups, _MAX_REPLAYS) * (fabric.device.type == "cuda"))
        steps = build_steps(fabric, self.model, self.local, wanted, self.plan.batch_size)
        progress.stack, progress.compiled, _ = steps.path
        if fabric.is_global_zero:
            log.info("The step is %s.", steps.path)
        return steps

    def _over(self, progress: Progress) -> bool:
        return progress.round >= min(
            self.plan.rounds, progress.improved_round + (self.plan.patience or self.plan.rounds)
        )

    def _train_clients(
        self, fabric: Fabric, trainer: LocalTrainer, progress: Progress, validation: Evaluation
    ) -> tuple[dict[str, Update], list[DeviceUse]]:
        """The next round's updates, by client name, and where they were trained."""
        number, shards = progress.round + 1, trainer.data.shards
        names = {client: shards[client].name for client in self.plan.clients[progress.round]}
        scores = {client: validation.clients[name] for client, name in names.items()} if progress.round else {}
        tasks = {}
        for client, work in self.strategy.assign(list(names), scores).items():
            size, seed = shards[client].size(Split.TRAIN), torch_seed(self.seed, Purpose.LOCAL_TRAINING, number, client)
            tasks[client] = Task(size, self.local.under(work, size), seed)
        steps = {client: task.steps for client, task in tasks.items()}
        mine = place(group_costs(group(steps, progress.stack), steps), fabric.world_size)[fabric.global_rank]

        started = perf_counter()
        own = trainer.train(progress.current, mine, tasks, self.local.rate(number, self.plan.rounds))
        parts = gather(fabric, (own, f"{platform.node()} {fabric.device}", perf_counter() - started))
        longest = max(busy for *_, busy in parts)
        devices = [
            DeviceUse(device, [names[c] for c in sorted(own)], busy, longest - busy) for own, device, busy in parts
        ]
        updates = {client: update for own, *_ in parts for client, update in own.items()}
        progress.steps += sum(update.steps for update in updates.values())
        return {name: updates.get(client, Update(progress.current, 0, {})) for client, name in names.items()}, devices

    def _aggregate(self, progress: Progress, updates: dict[str, Update]) -> dict[str, dict[str, float]]:
        if not updates:
            return {}
        state, figures = self.strategy.aggregate(progress.current, progress.previous, list(updates.values()))
        progress.previous, progress.current = progress.current, state
        return {figure: dict(zip(updates, values.tolist(), strict=True)) for figure, values in figures.items()}

    def _validate(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> Evaluation:
        with progress.timing("evaluate"):
            self.model.load_state_dict(state_dict_of(self.model, progress.current))
            return validate(fabric, self.model, data)

    def _record(self, progress: Progress, report: RoundReport) -> None:
        progress.round += 1
        standing = _standing(report.validation, self.best_by)
        if report.updates and (standing > progress.best_standing or not standing):
            if standing[:1] > progress.best_standing[:1] or not standing:
                progress.improved_round = progress.round
            progress.best, progress.best_round, progress.best_standing = progress.current, progress.round, standing
        validation = {name: value for name, value in report.validation.pooled.items() if isinstance(value, float)}
        progress.history.append(
            {
                "round": progress.round,
                "clients": list(report.updates),
                "left_out": report.left_out,
                "losses": report.losses,
                "validation": validation,
            }
        )


def announce(fabric: Fabric, progress: Progress, hook: str, *arguments: object) -> None:
    """Call the callbacks, on rank 0."""
    if fabric.is_global_zero:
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
