"""The round loop. Every rank runs it, and holds the same global model after each round."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lightning.fabric import Fabric

from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import Evaluation, evaluate, predict
from fedlightning.federation.local import LocalSettings, LocalTrainer
from fedlightning.federation.ranks import gather, spread
from fedlightning.federation.records import BestBy, Plan, Progress, RoundReport
from fedlightning.federation.shards import ResidentShards, Shard
from fedlightning.federation.step import state_dict_of
from fedlightning.models import Classifier
from fedlightning.models.metrics import Scorer
from fedlightning.seeds import Purpose, generator, torch_seed
from fedlightning.strategies import Strategy, Update, Workload

log = logging.getLogger(__name__)


def make_plan(
    shards: Sequence[Shard],
    strategy: Strategy,
    local: LocalSettings,
    rounds: int,
    participation: float,
    seed: int,
    patience: int | None = None,
) -> Plan:
    """Draw every round's clients, from those that have training samples."""
    able = [client for client, shard in enumerate(shards) if shard.size(Split.TRAIN)]
    draws = [generator(seed, Purpose.CLIENT_DRAW, number) for number in range(1, rounds + 1)]
    clients = [strategy.choose(able, participation, rng) for rng in draws]
    sizes = [shard.size(Split.TRAIN) for shard in shards]
    workloads = [strategy.assign(chosen, {}) for chosen in clients]
    steps = [sum(_steps(local, work, sizes[client]) for client, work in each.items()) for each in workloads]
    set_sizes = [local.under(work, sizes[client]).batch_size for client, work in workloads[0].items() if work]
    # Rounded up, the size is the same for runs with slightly other clients, which then share a compiled step.
    return Plan(clients, steps, -(-max(set_sizes) // 8) * 8 if set_sizes else local.batch_size, patience)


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
        trainer = LocalTrainer(self.model.to(fabric.device), self.local)
        if progress.compiled and not self._over(progress):
            with progress.timing("compile"):
                progress.compiled = _compile(fabric, trainer, self.plan.batch_size)
        announce = fabric.call if fabric.is_global_zero else lambda *_: None
        announce("on_fit_start", self.plan, progress)
        report = RoundReport(self._validate(fabric, data, progress))
        if progress.round == 0:
            announce("on_round_end", progress, report)

        while not self._over(progress):
            with progress.timing("train"):
                updates = self._train_clients(fabric, trainer, data, progress, report.validation)
                finite = {name: update for name, update in updates.items() if update.finite}
                figures = self._aggregate(progress, finite)
            trained = {name: update for name, update in finite.items() if update.samples}
            left_out = [name for name in updates if name not in finite]
            report = RoundReport(self._validate(fabric, data, progress), trained, figures, left_out)
            self._record(progress, report)
            with progress.timing("train"):
                announce("on_round_end", progress, report)

        require(progress.best_round > 0, "No client's update was finite in any round. Lower local.learning_rate.")
        self.model.load_state_dict(state_dict_of(self.model, progress.best))

    def _over(self, progress: Progress) -> bool:
        return progress.round >= min(
            self.plan.rounds, progress.improved_round + (self.plan.patience or self.plan.rounds)
        )

    def _train_clients(
        self, fabric: Fabric, trainer: LocalTrainer, data: ResidentShards, progress: Progress, validation: Evaluation
    ) -> dict[str, Update]:
        """The next round's updates, by client name."""
        number = progress.round + 1
        names = {client: data.shards[client].name for client in self.plan.clients[progress.round]}
        scores = {client: validation.clients[name] for client, name in names.items()} if progress.round else {}
        workloads, rate = self.strategy.assign(list(names), scores), self.local.rate(number, self.plan.rounds)

        def train(client: int) -> Update:
            seed = torch_seed(self.seed, Purpose.LOCAL_TRAINING, number, client)
            return trainer.train(progress.current, data.get(client, Split.TRAIN), rate, seed, workloads[client])

        steps = {c: _steps(self.local, work, data.shards[c].size(Split.TRAIN)) for c, work in workloads.items()}
        updates = spread(fabric, steps, train)
        progress.steps += sum(steps.values())
        return {name: updates.get(client, Update(progress.current, 0, {})) for client, name in names.items()}

    def _aggregate(self, progress: Progress, updates: dict[str, Update]) -> dict[str, dict[str, float]]:
        if not updates:
            return {}
        state, figures = self.strategy.aggregate(progress.current, progress.previous, list(updates.values()))
        progress.previous, progress.current = progress.current, state
        return {figure: dict(zip(updates, values.tolist(), strict=True)) for figure, values in figures.items()}

    def _validate(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> Evaluation:
        with progress.timing("evaluate"):
            self.model.load_state_dict(state_dict_of(self.model, progress.current))
            return evaluate(
                fabric, Scorer(self.model.classes), data, predict(fabric, self.model, data, Split.VALIDATION)
            )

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


def _steps(local: LocalSettings, workload: Workload | None, samples: int) -> int:
    return local.under(workload, samples).steps(samples)


def _compile(fabric: Fabric, trainer: LocalTrainer, batch_size: int) -> bool:
    """All ranks take the compiled step, or none does: a client's result must not depend on its rank."""
    if fabric.is_global_zero:
        log.info("Compiling the training step. Later runs of this model take it from the cache.")
    failure = next(filter(None, gather(fabric, trainer.compile(batch_size))), None)
    if failure:
        trainer.compiled = None
        if fabric.is_global_zero:
            log.warning("Training eagerly, as the step cannot be compiled: %s", failure)
    return failure is None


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
