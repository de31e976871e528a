"""The adaptive server steps without a rate."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.defaults import validation_accuracy
from fedlightning.strategies import FedAdagrad, FedAdam, FedYogi

ADAPTIVE = [FedAdagrad, FedAdam, FedYogi]


@pytest.mark.parametrize("strategy", ADAPTIVE)
def test_the_first_step_is_fedavgs_and_the_second_adds_a_quarter_by_the_changes_signs(strategy):
    change = torch.tensor([1.0, -1.0, 7.0, 7.0])  # of length 10; its signs have length 2
    server = strategy(tau=1e-12)
    assert server.server_step(torch.ones(4), 1 + change).tolist() == [2, 0, 8, 8]
    assert server.server_step(torch.ones(4), 1 + change).tolist() == pytest.approx([3.25, -1.25, 9.25, 9.25])


@given(st.sampled_from(ADAPTIVE), st.lists(st.lists(st.floats(-9, 9), min_size=3, max_size=3), max_size=6))
def test_no_step_is_further_from_fedavgs_than_a_quarter_of_its_length(strategy, changes):
    server, start = strategy(), torch.zeros(3, dtype=torch.float64)
    for change in torch.tensor(changes, dtype=torch.float64):
        assert (server.server_step(start, change) - change).norm() <= change.norm() / 4 + 1e-12


@pytest.mark.slow
def test_the_defaults_come_within_three_points_of_fedavg_on_the_gas_sample(real_data):
    settings = {"data.path": real_data / "tables/scada2014/10_gas_final.arff", "seed": 14}
    names = ("FedAvg", "FedAdagrad", "FedAdam", "FedYogi")
    baseline, *found = (validation_accuracy("rbtnet_scada", settings | {"strategy": name}) for name in names)
    assert min(found) > baseline - 0.03
