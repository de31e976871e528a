"""The server's round, with two clients that answer by arithmetic."""

import numpy as np
import pytest
import torch

from fedlightning.federation.backend import Backend
from fedlightning.federation.client import ClientState
from fedlightning.federation.messages import Train
from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Progress
from fedlightning.federation.rounds import run_rounds
from fedlightning.federation.server import Server, ServerState
from fedlightning.models.metrics import Tally
from fedlightning.strategies import DynamicWeights, FedAvg, FedAvgM, Update
from fedlightning.training.settings import LocalSettings
from tests.strategies.test_strategies import state

START = ServerState(*[state(0, 0, 4)] * 3)


class TwoClients(Backend):
    """Each adds its step to the weights. Validation is the better, the nearer the first weight is to 2."""

    names, classes, samples, losses = ("a", "b"), ("benign", "attack"), (1, 3), (1.0, 3.0)

    def __init__(self, steps=([4, 0, 0], [0, 4, 0]), silent=()):
        self.steps, self.silent = steps, silent

    def ask(self, requests):
        for client, request in requests.items():
            if not isinstance(request, Train):
                wrong = round(abs(request.model.weights[0].item() - 2))
                yield client, Tally(np.array([[10, 0], [wrong, 10 - wrong]]), float(wrong))
            elif client not in self.silent:
                trained = request.model._replace(weights=request.model.weights + torch.tensor(self.steps[client]))
                yield client, Update(trained, self.samples[client], {"cross_entropy": self.losses[client]}, steps=1)


def server(strategy, backend=None, rounds=5, **settings):
    plan = Plan.draw(TwoClients.samples, strategy, LocalSettings(), rounds, participation=1, seed=0)
    return Server(backend or TwoClients(), strategy, plan, LocalSettings(), **settings)


def run(server):
    run_rounds(server, progress := Progress(START, compiled=False), [])
    return progress


def test_a_round_of_fedavg():
    after, result = server(FedAvg()).train_round(START, {})
    assert (after.round, after.current.weights.tolist(), after.previous.weights.tolist()) == (1, [1, 3, 4], [0, 0, 4])
    assert result.figures == {"share": [0.25, 0.75]}


def test_a_round_of_dynamic_weights():
    after, result = server(DynamicWeights(), TwoClients(([0, 0, 4], [4, 0, -4]))).train_round(START, {})
    assert result.figures == {"A": [1, 0.5], "L": [0.75, 0.25], "Q": [0.875, 0.375], "share": [0.7, 0.3]}
    assert after.current.weights.tolist() == pytest.approx([1.2, 0, 5.6])


def test_a_strategy_can_ask_for_validation_scores_of_the_updates():
    class KeepBest(FedAvg):
        def review(self, updates, validate):
            self.found = [validate(update.state) for update in updates]

        def combine(self, current, previous, updates):
            best = np.argmax([validation.pooled["accuracy"] for validation in self.found])
            return super().combine(current, previous, [updates[best]])

    after, _ = server(strategy := KeepBest(), TwoClients(([6, 0, 0], [1, 4, 0]))).train_round(START, {})
    assert [{c: s["accuracy"] for c, s in each.clients.items()} for each in strategy.found] == [
        {0: 0.8, 1: 0.8},
        {0: 0.95, 1: 0.95},
    ]
    assert after.current.weights.tolist() == [1, 4, 4]


def test_the_state_alone_carries_a_strategy_to_a_new_server():
    progress = run(server(FedAvgM(), rounds=1))
    run_rounds(server(FedAvgM(), rounds=2), progress, [])
    assert progress.state.current.weights.tolist() == [2.5, 7.5, 4]


def test_the_best_round_is_kept_and_patience_ends_the_run():
    progress = run(server(FedAvg(), rounds=9, patience=2))
    assert [entry["validation"]["accuracy"] for entry in progress.history] == [0.95, 1, 0.95, 0.9]
    assert (progress.best_round, progress.state.best.weights.tolist(), progress.steps) == (2, [2, 6, 4], 8)


@pytest.mark.parametrize(
    ("backend", "listed"), [(TwoClients(silent=[1]), "dropped"), (TwoClients(([4, 0, 0], [np.nan, 0, 0])), "left_out")]
)
def test_an_update_that_is_missing_or_not_finite_does_not_count(backend, listed):
    progress = run(server(FedAvg(), backend, rounds=1))
    assert (progress.state.current.weights.tolist(), progress.history[0][listed]) == ([4, 0, 4], ["b"])


def test_a_client_knows_its_memory_now_and_at_the_best_round():
    remembered = ClientState({"a": 2}, trained_round=5, best_memory={"a": 1})
    assert [remembered.memory_at(number)["a"] for number in (3, 5, 7)] == [1, 2, 2]
