"""The strategies that Flower lacks, and what its oracle leaves open, against numbers worked out from the papers."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from fedlightning.errors import UserError
from fedlightning.strategies import (
    DynamicScaffold,
    FedAdam,
    FedAvgM,
    FedBN,
    Krum,
    Median,
    MultiKrum,
    NormClipping,
    Scaffold,
    TrimmedMean,
)
from tests.strategies.test_strategies import state, update


def test_scaffold_moves_its_variate_by_the_share_of_clients_that_trained():
    strategy, start = Scaffold(server_learning_rate=0.5), state(0, 0)
    strategy.prepare(nn.Linear(1, 1), clients=4, per_round=2)

    (step,), memories = strategy.client_steps(None), [{}, {}, {}]

    def sent(client, weights, gradient):
        trained = update(weights, samples=client + 1)._replace(gradient=torch.tensor(gradient))
        trained, memories[client] = step.after_training(trained, memories[client])
        return trained

    def corrections():
        return [step.correction(strategy.correction(client), memories[client]).tolist() for client in range(3)]

    merged = strategy.aggregate(start, start, [sent(0, [2, 0], [4.0, 0.0]), sent(1, [6, 4], [8.0, 4.0])]).state
    assert merged.weights.tolist() == [2, 1]  # half of the plain mean
    assert corrections() == [[-1, 1], [-5, -3], [3, 1]]
    strategy.aggregate(start, start, [sent(0, [0, 0], [0.0, 8.0])])
    assert corrections()[2] == [2, 3]
    assert strategy.message_bytes(start) == 16


def test_dynamic_scaffold_has_the_dynamic_weights_and_the_plain_mean_of_the_variates():
    strategy, start = DynamicScaffold(), state(1, 0)
    strategy.prepare(nn.Linear(1, 1), clients=2, per_round=2)
    updates = [update([2, 0], loss=1.0), update([0, 2], loss=3.0)]
    updates = [each._replace(gradient=4 * each.state.weights) for each in updates]
    assert strategy.aggregate(start, start, updates).state.weights.tolist() == pytest.approx([1.4, 0.6])
    assert strategy.correction(0).tolist() == [4, 4]


def test_fedbn_gives_a_client_its_own_batch_norm_under_the_shared_layers():
    strategy, model = FedBN(), nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1))
    strategy.prepare(model, clients=3, per_round=2)

    def values(shared, own):
        return [shared, own, own], {"1.running_mean": own, "1.running_var": own, "1.num_batches_tracked": int(own)}

    updates = [update(w, **b)._replace(client=c) for c, (w, b) in enumerate([values(2, 10.0), values(4, 20.0)])]
    merged = strategy.aggregate(updates[0].state, updates[0].state, updates).state
    (step,) = strategy.client_steps(model)
    own = [step.own_model(merged, memory) for memory in [*(step.after_training(u, {})[1] for u in updates), {}]]
    assert [each.weights.tolist() for each in own] == [[3, 10, 10], [3, 20, 20], [3, 15, 15]]
    assert [float(each.buffers["1.running_var"]) for each in own] == [10, 20, 15]
    assert strategy.message_bytes(merged) == 4


def test_clipping_to_the_median_norm():
    updates = [update([0, 0]), update([0, 2]), update([300, 400])]
    assert NormClipping().aggregate(state(0, 0), None, updates).state.weights.tolist() == pytest.approx([0.4, 1.2])


def test_running_statistics_take_no_server_step():
    start = state(1, variance=1.0)
    merged = FedAvgM(server_learning_rate=3).aggregate(start, start, [update([0], variance=0.25)]).state
    assert (merged.weights.item(), merged.buffers["variance"].item()) == (-2, 0.25)


def test_a_server_step_composes_with_a_way_to_combine():
    @dataclass
    class Both(FedAvgM, TrimmedMean):
        pass

    updates = [update([value]) for value in (1, 2, 900)]
    assert Both(trim=0.4, server_learning_rate=2).aggregate(state(0), None, updates).state.weights.item() == 4
    with pytest.raises(UserError, match=r"strategy\.trim"):
        Both(trim=0.5)


@pytest.mark.parametrize("strategy", [Krum(1), MultiKrum(1), Median(), TrimmedMean(), NormClipping(), FedAdam()])
def test_the_one_update_that_dropouts_leave_is_enough(strategy):
    assert 0 < strategy.aggregate(state(0), state(0), [update([1])]).state.weights.item() <= 1


@pytest.mark.parametrize(("strategy", "words"), [(Krum(2), "needs 7 clients"), (MultiKrum(1, keep=6), "give 1 to 5")])
def test_a_krum_that_cannot_work_is_refused(strategy, words):
    with pytest.raises(UserError, match=words):
        strategy.prepare(nn.Linear(1, 1), clients=12, per_round=6)
