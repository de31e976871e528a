from dataclasses import replace

import numpy as np
import pytest
import torch

import fedlightning
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.sources import FladWindows
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from tests.samples import make_dataset
from tests.test_commands import FLAD, SMALL

LABELS = np.tile(["benign", "syn", "benign", "udp", "benign", "benign"], 100)
CLIENTS = np.repeat(["a", "b", "c"], 200)
DATASET = make_dataset(LABELS.tolist(), CLIENTS.tolist(), groups=np.arange(600) // 2)


def dealt(**control):
    return Clients.deal(DATASET, SplitSettings(), None, 0, Control(**control)).dataset


def test_pooling_moves_the_training_samples_to_one_client_and_nothing_else():
    usual, pooled = dealt(), dealt(pooled=True)
    assert np.array_equal(usual.split, pooled.split)
    names = np.array(pooled.client.names)[pooled.client.codes]
    assert np.array_equal(names, np.where(usual.split == Split.TRAIN, "(pooled)", CLIENTS))


def test_a_client_alone_keeps_its_own_split_and_everyones_tests():
    usual = dealt().split
    assert np.array_equal(dealt(alone="b").split, np.where((CLIENTS == "b") | (usual >= Split.TEST), usual, -1))


def test_an_unseen_client_is_the_whole_global_test_set():
    split = dealt(unseen_client="b").split
    assert np.array_equal(split == Split.GLOBAL_TEST, CLIENTS == "b")
    assert np.array_equal(split == Split.TRAIN, (dealt().split == Split.TRAIN) & (CLIENTS != "b"))


def test_an_unseen_attack_takes_its_flows_out_of_training_and_meets_the_benign_test_windows():
    split = dealt(unseen_attack="syn").split
    benign_tests = (dealt().split >= Split.TEST) & (LABELS == "benign")
    assert np.array_equal(split == Split.GLOBAL_TEST, (LABELS == "syn") | benign_tests)
    assert not np.isin(split[np.flatnonzero(LABELS == "syn") - 1], [Split.TRAIN, Split.VALIDATION]).any()


@pytest.mark.parametrize(
    ("control", "unseen"),
    [
        ({"control.unseen_client": "b"}, CLIENTS == "b"),
        ({"control.unseen_attack": "syn"}, LABELS == "syn"),
        ({"control.alone": "a"}, CLIENTS != "a"),
    ],
)
def test_what_is_left_out_touches_no_weight_scaler_graph_or_validation(control, unseen, tmp_path, monkeypatch):
    found = []
    for name, x in {"as read": DATASET.x, "changed": DATASET.x + 50 * unseen[:, None, None]}.items():
        monkeypatch.setattr(FladWindows, "load", lambda *_, x=x: replace(DATASET, x=x.astype(np.float32)))
        metrics = fedlightning.fit(FLAD, SMALL | control | {"rounds": 1}, out=tmp_path / name, quiet=True)
        stored = torch.load(tmp_path / name / "checkpoints" / "best.ckpt", weights_only=True)
        weights = {key: value.tolist() for key, value in stored["state_dict"].items()}
        found.append((metrics["test"]["loss"], weights, stored["fedlightning"]["encoder"], metrics["history"]))
    assert found[0][1:] == found[1][1:]
    assert found[0][0] != found[1][0]


@pytest.mark.parametrize("control", [{"alone": "z"}, {"unseen_client": "z"}, {"unseen_attack": "z"}])
def test_an_unknown_name_is_an_error_that_lists_the_known_ones(control):
    with pytest.raises(UserError, match=r"'z', but the data have (a, b, c|benign, syn, udp)"):
        dealt(**control)
