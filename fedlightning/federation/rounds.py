"""The round loop. Every rank runs it, and holds the same global model after each round."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from lightning.fabric import Fabric

from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import Evaluation, evaluate
from fedlightning.federation.local import LocalSettings, LocalTrainer
from fedlightning.federation.ranks import gather, spread
from fedlightning.federation.records import BestBy, Plan, Progress, RoundReport
from fedlightning.federation.shards import ResidentShards, Shard
from fedlightning.federation.step import state_dict_of
from fedlightning.models import Classifier
from fedlightning.seeds import Purpose, generator, torch_seed
from fedlightning.strategies import Strategy, Update

log = logging.getLogger(__name__)


def make_plan(
    shards: Sequence[Shard], strategy: Strategy, local: LocalSettings, rounds: int, participation: float, seed: int
) -> Plan:
    """Draw every round's clients, from those that have training samples."""
    able = [client for client, shard in enumerate(shards) if shard.size(Split.TRAIN)]
    draws = [generator(seed, Purpose.CLIENT_DRAW, number) for number in range(1, rounds + 1)]
    clients = [strategy.choose(able, participation, rng) for rng in draws]
    return Plan(clients, [sum(local.steps(shards[c].size(Split.TRAIN)) for c in chosen) for chosen in clients])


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
        if progress.compiled and progress.round < self.plan.rounds:
            with progress.timing("compile"):
                progress.compiled = _compile(fabric, trainer)
        announce = fabric.call if fabric.is_global_zero else lambda *_: None
        announce("on_fit_start", self.plan, progress)
        if progress.round == 0:
            announce("on_round_end", progress, RoundReport(self._validate(fabric, data, progress)))

        for number in range(progress.round + 1, self.plan.rounds + 1):
            with progress.timing("train"):
                costs = {client: data.shards[client].size(Split.TRAIN) for client in self.plan.clients[number - 1]}
                updates = spread(fabric, costs, partial(self._train, trainer, data, progress, number))
                named = {data.shards[client].name: update for client, update in updates.items()}
                finite = {name: update for name, update in named.items() if update.finite}
                figures = self._aggregate(progress, finite)
            left_out = [name for name in named if name not in finite]
            report = RoundReport(self._validate(fabric, data, progress), finite, figures, left_out)
            self._record(progress, report)
            with progress.timing("train"):
                announce("on_round_end", progress, report)

        require(progress.best_round > 0, "No client's update was finite in any round. Lower local.learning_rate.")
        self.model.load_state_dict(state_dict_of(self.model, progress.best))

    def _train(
        self, trainer: LocalTrainer, data: ResidentShards, progress: Progress, number: int, client: int
    ) -> Update:
        seed = torch_seed(self.seed, Purpose.LOCAL_TRAINING, number, client)
        rate = self.local.rate(number, self.plan.rounds)
        return trainer.train(progress.current, data.get(client, Split.TRAIN), rate, seed)

    def _aggregate(self, progress: Progress, updates: dict[str, Update]) -> dict[str, dict[str, float]]:
        if not updates:
            return {}
        state, figures = self.strategy.aggregate(progress.current, progress.previous, list(updates.values()))
        progress.previous, progress.current = progress.current, state
        return {figure: dict(zip(updates, values.tolist(), strict=True)) for figure, values in figures.items()}

    def _validate(self, fabric: Fabric, data: ResidentShards, progress: Progress) -> Evaluation:
        with progress.timing("evaluate"):
            self.model.load_state_dict(state_dict_of(self.model, progress.current))
            return evaluate(fabric, self.model, data, Split.VALIDATION)

    def _record(self, progress: Progress, report: RoundReport) -> None:
        progress.steps += self.plan.steps[progress.round]
        progress.round += 1
        standing = _standing(report.validation, self.best_by)
        if report.updates and (standing > progress.best_standing or not standing):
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


def _compile(fabric: Fabric, trainer: LocalTrainer) -> bool:
    """All ranks take the compiled step, or none does: a client's result must not depend on its rank."""
    if fabric.is_global_zero:
        log.info("Compiling the training step. Later runs of this model take it from the cache.")
    failure = next(filter(None, gather(fabric, trainer.compile())), None)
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
    if best_by == "client_balanced_accuracy":
        return [fmean(scores["balanced_accuracy"] for scores in clients), -fmean(scores["loss"] for scores in clients)]
    return [validation.pooled[best_by] or 0.0, -validation.pooled["loss"]]
