import pytest
import torch

import fedlightning
from fedlightning.strategies import FLAD, Workload
from fedlightning.training.trainer import LocalTrainer
from tests.samples import write_window_folders
from tests.test_commands import CONFIGS, assert_same_result

CONFIG = CONFIGS / "flad_cnn.yaml"


def assign(*f1):
    return FLAD().assign(range(len(f1)), {c: {"samples": 9, "recall": 1, "f1": score} for c, score in enumerate(f1)})


@pytest.fixture
def small(tmp_path):
    data = write_window_folders(tmp_path / "data")
    return {"data.path": data, "model.filters": 8, "strategy.steps": [2, 20], "devices": 1, "accelerator": "cpu"}


def test_the_first_round_and_equal_scores_give_everyone_the_most_work():
    assert FLAD().assign([0, 2], {}) == {0: Workload(5, 1000), 2: Workload(5, 1000)}
    assert assign(0.7, 0.7, 0.7) == dict.fromkeys(range(3), Workload(5, 1000))


def test_clients_at_or_below_the_mean_train_and_the_worst_trains_longest():
    # The mean is 0.75. The most epochs are ⌈5 · 0.5⌉ = 3, and the most steps 500.
    assert assign(0.5, 0.625, 0.75, 0.875, 1) == {0: Workload(3, 500), 1: Workload(2, 255), 2: Workload(1, 10)}
    assert assign(0.9375, 0.96875, 1, 1)[0] == Workload(2, 63)  # at least one more than the fewest


def test_a_client_without_attacks_is_judged_by_its_accuracy():
    scores = {0: {"samples": 9, "recall": None, "f1": 0.0, "accuracy": 0.99}, 1: {"samples": 9, "recall": 1, "f1": 0.9}}
    assert list(FLAD().assign([0, 1], scores)) == [1]


def test_an_idle_client_counts_as_the_global_model(small, tmp_path, monkeypatch):
    def add_one(self, groups, tasks, rate):
        moved = {client: task.start._replace(weights=task.start.weights + 1) for client, task in tasks.items()}
        return {client: own._replace(state=moved[client]) for client, own in train(self, groups, tasks, rate).items()}

    train = LocalTrainer.train
    monkeypatch.setattr(LocalTrainer, "train", add_one)
    trained = fedlightning.fit(CONFIG, small | {"rounds": 2}, out=tmp_path / "run")["history"][1]["clients"]
    stored = torch.load(tmp_path / "run" / "checkpoints" / "last.ckpt", weights_only=True)["fedlightning"]["progress"][
        "server"
    ]
    assert 0 < len(trained) < 4
    change = stored["current"]["weights"] - stored["previous"]["weights"]
    torch.testing.assert_close(change, torch.full_like(change, len(trained) / 4))


def test_it_learns_stops_when_patience_ends_and_resumes_bit_equal(small, tmp_path):
    settings = small | {"rounds": 20, "patience": 2, "compile": False, "best_by": "f1", "local.learning_rate": 0.5}
    metrics = fedlightning.fit(CONFIG, settings, out=tmp_path / "whole")
    assert metrics["test"]["accuracy"] > 0.9
    scores = [entry["validation"]["f1"] for entry in metrics["history"]]
    assert metrics["rounds"] == scores.index(max(scores)) + 1 + 2 < 20
    fedlightning.fit(CONFIG, settings | {"rounds": 2, "devices": 2}, out=tmp_path / "resumed")
    fedlightning.fit(CONFIG, settings, out=tmp_path / "resumed", resume=True)
    assert_same_result(tmp_path / "whole", tmp_path / "resumed")
