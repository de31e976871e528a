"""Our aggregates against Flower's, over several rounds of the same updates."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from fedlightning.strategies import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedProx,
    FedYogi,
    Krum,
    Median,
    ModelState,
    MultiKrum,
    NormClipping,
    TrimmedMean,
    Update,
)

PYTHON = Path(__file__).parents[2] / ".venv-flower" / "bin" / "python"
MOMENTS = {"beta_1": 0.8, "beta_2": 0.95, "tau": 1e-3}
# Ours, Flower's with its settings, and whether running statistics are compared: ours take no server step.
CASES = [
    (FedAvg(), "FedAvg", {}, True),
    (FedProx(0.1), "FedProx", {"proximal_mu": 0.1}, True),
    (FedAvgM(0.7, 0.9), "FedAvgM", {"server_learning_rate": 0.7, "server_momentum": 0.9}, False),
    (FedAdam(0.1, **MOMENTS), "FedAdam", {"eta": 0.1, **MOMENTS}, False),
    (FedAdam(0.1, tau=1e-9), "FedAdam", {}, False),
    (FedYogi(0.05, **MOMENTS), "FedYogi", {"eta": 0.05, **MOMENTS}, False),
    (FedAdagrad(0.1, 1e-3), "FedAdagrad", {"eta": 0.1, "tau": 1e-3}, False),
    (Median(), "FedMedian", {}, True),
    (TrimmedMean(0.3), "FedTrimmedAvg", {"beta": 0.3}, True),
    (Krum(2), "Krum", {"num_malicious_clients": 2}, True),
    (MultiKrum(2, 3), "Krum", {"num_malicious_clients": 2, "num_clients_to_keep": 3}, True),
    (NormClipping(0.5), "FedAvg", {"max_norm": 0.5}, True),
]
pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test` installs Flower"),
    pytest.mark.xdist_group("flower"),
]


def draws():
    rng = np.random.default_rng(0)

    def values(scale):
        return [rng.normal(0, scale, size).tolist() for size in (20, 3)]

    rounds = [[(int(rng.integers(1, 900)), values(rng.uniform(0.01, 0.3))) for _ in range(n)] for n in (7, 8, 10, 7, 9)]
    return values(1), rounds


@pytest.fixture(scope="module")
def flowers():
    cases = json.dumps([[name, settings, *draws()] for _, name, settings, _ in CASES])
    done = subprocess.run([PYTHON, Path(__file__).with_name("flower.py")], input=cases, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", range(len(CASES)), ids=[type(ours).__name__ for ours, *_ in CASES])
def test_aggregates_equal_flowers(flowers, case):
    (ours, _, _, buffers_too), (start, rounds) = CASES[case], draws()

    def moved(state, changes):
        weights, mean = (torch.tensor(part, dtype=torch.float64) for part in changes)
        return ModelState(state.weights + weights, {"mean": state.buffers["mean"] + mean})

    current = moved(ModelState(0, {"mean": 0}), start)
    for clients, (weights, mean) in zip(rounds, flowers[case], strict=True):
        updates = [Update(moved(current, changes), samples, {}) for samples, changes in clients]
        current = ours.aggregate(current, current, updates).state
        assert current.weights.tolist() == pytest.approx(weights, abs=1e-9)
        assert not buffers_too or current.buffers["mean"].tolist() == pytest.approx(mean, abs=1e-9)
