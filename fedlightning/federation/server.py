"""The server. It owns the global model and the strategy, and knows its clients by their messages alone."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fedlightning.dataset import Split
from fedlightning.federation.backend import Backend, Delivery, Evaluation
from fedlightning.federation.messages import Evaluate, Train
from fedlightning.federation.plan import Plan
from fedlightning.models.autoencoder import THRESHOLD, threshold_shift
from fedlightning.models.metrics import Scores
from fedlightning.strategies import ModelState, Strategy, Update, Validation
from fedlightning.strategies.state import restore_state, stored_state
from fedlightning.training.settings import Finetune, LocalSettings

log = logging.getLogger(__name__)

BestBy = Literal["client_balanced_accuracy", "client_f1", "accuracy", "f1", "benign_error"]


@dataclass(frozen=True)
class ServerState:
    """All that the server carries from one round to the next.

    Attributes:
        current: The global model.
        previous: What it was before the last aggregation.
        best: The global model of `best_round`.
        improved_round: The last round to raise the validation score. A later one may be best by its loss.
        best_standing: The best round's validation score and negative loss.
        strategy: The strategy's state.
        best_strategy: The same at the best round, if the strategy gives clients models of their own.
    """

    current: ModelState
    previous: ModelState
    best: ModelState
    round: int = 0
    best_round: int = 0
    improved_round: int = 0
    best_standing: list[float] = field(default_factory=list)
    strategy: dict[str, Any] = field(default_factory=dict)
    best_strategy: dict[str, Any] = field(default_factory=dict)


class RoundResult(NamedTuple):
    """What the clients delivered, the finite updates among that, and the strategy's figures with a value for each."""

    delivery: Delivery
    aggregated: dict[int, Update]
    figures: dict[str, list[float]]


@dataclass(frozen=True)
class Server:
    """`patience` ends the run so many rounds after the score of `best_by` last rose.

    With an autoencoder's `false_positive_rate`, each aggregated model gets its threshold.
    """

    backend: Backend
    strategy: Strategy
    plan: Plan
    local: LocalSettings
    best_by: BestBy = "client_balanced_accuracy"
    patience: int | None = None
    false_positive_rate: float | None = None

    def train_round(self, state: ServerState, scores: Mapping[str, Scores]) -> tuple[ServerState, RoundResult]:
        """The chosen clients train the global model, and the strategy aggregates their updates.

        `scores` are the clients' validation scores of that model, by name.
        """
        requests = self.train_requests(state, scores)
        delivery = self.backend.train(requests)
        idle = (client for client in self.plan.clients[state.round] if client not in requests)
        updates = delivery.updates | {client: Update(state.current, 0, {}, client=client) for client in idle}
        finite = {client: updates[client] for client in sorted(updates) if updates[client].finite}
        figures: dict[str, Tensor] = {}
        if finite:
            self.strategy.review(list(finite.values()), self._validate_model)
            model, figures = self.strategy.aggregate(state.current, state.previous, list(finite.values()))
            state = replace(state, current=self._with_threshold(model, state), previous=state.current)
        state = replace(state, round=state.round + 1, strategy=stored_state(self.strategy))
        return state, RoundResult(delivery, finite, {name: values.tolist() for name, values in figures.items()})

    def validate(self, state: ServerState) -> Evaluation:
        if self.backend.sends_ahead and not self.strategy.replaces("assign") and state.round < self.plan.rounds:
            self.backend.send_ahead(self.train_requests(state, {}))
        request = Evaluate(Split.VALIDATION, state.current, state.round)
        return self.backend.evaluate(request, self.models_by_client(state.current))

    def keep_if_best(self, state: ServerState, validation: Evaluation) -> ServerState:
        """Without validation samples, the last round is the best."""
        standing = self._standing(state, validation)
        if standing and standing <= state.best_standing:
            return state
        improved = not standing or standing[:1] > state.best_standing[:1]
        return replace(
            state,
            best=state.current,
            best_round=state.round,
            best_standing=standing,
            improved_round=state.round if improved else state.improved_round,
            best_strategy=state.strategy if self.strategy.replaces("own_state") else {},
        )

    def is_over(self, state: ServerState) -> bool:
        return state.round >= min(self.plan.rounds, state.improved_round + (self.patience or self.plan.rounds))

    def train_requests(self, state: ServerState, scores: Mapping[str, Scores]) -> dict[int, Train]:
        number, chosen, names = state.round + 1, self.plan.clients[state.round], self.backend.names
        known = {client: scores[names[client]] for client in chosen if state.round and names[client] in scores}
        return {
            client: self.train_request(client, state, number)._replace(
                local=self.local.under(workload, self.plan.samples[client])
            )
            for client, workload in self.strategy.assign(chosen, known).items()
        }

    def train_request(self, client: int, state: ServerState, number: int) -> Train:
        model, rate = self.strategy.own_state(client, state.current), self.local.rate(number, self.plan.rounds)
        proximal, correction = self.strategy.proximal(), self.strategy.correction(client)
        return Train(number, state.best_round, model, self.local, rate, proximal, correction)

    def return_to_best(self, state: ServerState) -> ServerState:
        """For the test and for fine-tuning, after the last round."""
        restore_state(self.strategy, state.best_strategy)
        return replace(state, current=state.best)

    def finetune_requests(self, state: ServerState, settings: Finetune) -> dict[int, Train]:
        local = replace(self.local, epochs=settings.epochs or self.local.epochs)
        rate = settings.learning_rate or local.learning_rate
        clients = self.plan.able_clients if settings.epochs else []
        return {c: self.train_request(c, state, 0)._replace(local=local, learning_rate=rate) for c in clients}

    def models_by_client(self, model: ModelState) -> dict[int, ModelState]:
        """For the clients to which the strategy's `own_state` gives another model than the global one."""
        clients = range(len(self.backend.names)) if self.strategy.replaces("own_state") else ()
        models = ((client, self.strategy.own_state(client, model)) for client in clients)
        return {client: given for client, given in models if given is not model}

    def _validate_model(self, model: ModelState) -> Validation:
        found = self.backend.evaluate(Evaluate(Split.VALIDATION, model), {})
        answered = {client: name for client, name in enumerate(self.backend.names) if name in found.clients}
        return Validation(found.pooled, {client: found.clients[name] for client, name in answered.items()})

    def _with_threshold(self, model: ModelState, before: ServerState) -> ModelState:
        """The clients count from the last round's threshold, as the bins are finest there."""
        if self.false_positive_rate is None:
            return model
        last = before.current.buffers[THRESHOLD]
        request = Evaluate(Split.VALIDATION, model._replace(buffers=model.buffers | {THRESHOLD: last}))
        tally = self.backend.tally(request, before.round + 1)
        shift, benign = threshold_shift(tally, self.false_positive_rate), int(tally.confusion[0].sum())
        if not before.best_round and (benign + 1) * self.false_positive_rate < 1:
            log.warning(
                f"{benign:,} benign validation samples are too few for model.false_positive_rate "
                f"{self.false_positive_rate:g}. Expect about {1 / (benign + 1):.2g}, or raise split.validation."
            )
        return model._replace(buffers=model.buffers | {THRESHOLD: last + shift})

    def _standing(self, state: ServerState, validation: Evaluation) -> list[float]:
        """The greater the better: the score, then the lower loss. Or the lower threshold, then the later round."""
        if self.best_by == "benign_error":
            return [-float(state.current.buffers[THRESHOLD]), state.round]
        if not validation.pooled["samples"]:
            return []
        scores = validation.client_means if self.best_by.startswith("client_") else validation.pooled
        return [scores[self.best_by.removeprefix("client_")] or 0.0, -scores["loss"]]
