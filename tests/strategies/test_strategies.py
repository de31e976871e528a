import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.strategies import DynamicWeights, FedAvg, ModelState, Uniform, Update


def state(*weights, **buffers):
    return ModelState(torch.tensor(weights, dtype=torch.float32), {k: torch.tensor(v) for k, v in buffers.items()})


def update(weights, samples=1, loss=1.0, total=None, **buffers):
    return Update(state(*weights, **buffers), samples, {"cross_entropy": loss, "total": total or loss})


START = state(1, 0, 0)


def test_fedavg_weighs_by_samples_and_uniform_does_not():
    updates = [update([4, 0, 8], samples=1), update([0, 4, 8], samples=3)]
    assert FedAvg().aggregate(START, START, updates).state.weights.tolist() == [1, 3, 8]
    assert Uniform().aggregate(START, START, updates).state.weights.tolist() == [2, 2, 8]


def test_dynamic_weights_follow_equations_1_to_3():
    updates = [update([2, 0, 0], loss=1.0), update([0, 2, 0], loss=3.0)]
    merged, figures = DynamicWeights().aggregate(START, START, updates)
    assert {name: values.tolist() for name, values in figures.items()} == {
        "A": [1, 0.5],
        "L": [0.75, 0.25],
        "Q": [0.875, 0.375],
        "share": [0.7, 0.3],
    }
    assert merged.weights.tolist() == pytest.approx([1.4, 0.6, 0])


def test_differences_compare_with_the_last_rounds_change():
    updates = [update([1, 2, 0]), update([1, -1, 0])]
    strategy = DynamicWeights(compare="differences")
    assert strategy.aggregate(START, START, updates).figures["A"].tolist() == [1, 1]
    assert strategy.aggregate(START, state(1, -1, 0), updates).figures["A"].tolist() == [1, 0]


def test_the_total_loss_counts_by_its_size():
    updates = [update([1, 0, 0], total=-3.0), update([1, 0, 0], total=1.0)]
    assert DynamicWeights(loss="total").aggregate(START, START, updates).figures["L"].tolist() == [0.25, 0.75]


def test_a_lone_client_and_zero_losses():
    assert DynamicWeights().aggregate(START, START, [update([-5, 0, 0])]).state.weights.tolist() == [-5, 0, 0]
    updates = [update([1, 0, 0], loss=0.0), update([3, 0, 0], loss=0.0)]
    assert DynamicWeights().aggregate(START, START, updates).state.weights.tolist() == [2, 0, 0]


@pytest.mark.parametrize("strategy", [FedAvg(), Uniform(), DynamicWeights()])
def test_running_statistics_are_averaged_counters_stay_integers_and_frozen_buffers_stay(strategy):
    start = state(1, mean=0.0, batches=10, graph=0.1)
    updates = [
        update([1], mean=mean, batches=batches, graph=0.1) for mean, batches in [(1.0, 12), (2.0, 13), (6.0, 16)]
    ]
    buffers = strategy.aggregate(start, start, updates).state.buffers
    assert buffers["mean"] == 3
    assert (buffers["batches"], buffers["batches"].dtype) == (14, torch.int64)
    assert buffers["graph"] == start.buffers["graph"]


@given(st.lists(st.tuples(st.floats(-100, 100, width=32), st.integers(1, 10**6)), min_size=1, max_size=8))
def test_fedavg_equals_numpy(pairs):
    merged = FedAvg().aggregate(state(3), state(3), [update([value], samples) for value, samples in pairs])
    values, samples = zip(*pairs, strict=True)
    assert merged.state.weights.item() == pytest.approx(np.average(values, weights=samples), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize(
    ("clients", "participation", "count"), [(13, 0.5, 6), (4, 0.5, 2), (3, 0.1, 1), (100, 0.29, 29)]
)
def test_the_draw_is_the_floor_of_the_share_and_the_same_for_every_strategy(clients, participation, count):
    draws = [s.choose(range(clients), participation, np.random.default_rng(5)) for s in (FedAvg(), DynamicWeights())]
    assert draws[0] == draws[1]
    assert len(set(draws[0])) == count


@pytest.mark.parametrize(
    "broken", [update([float("nan")]), update([1], loss=float("inf")), update([1], mean=float("inf"))]
)
def test_an_update_with_any_value_that_is_not_finite_says_so(broken):
    assert not broken.finite
    assert update([1], mean=1.0).finite
