from dataclasses import replace

import numpy as np

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.dataset import Names, Split
from fedlightning.simulation.audit import audit
from tests.samples import make_dataset

SPLIT = np.repeat([Split.TRAIN, Split.VALIDATION, Split.TEST], [200, 100, 100]).astype(np.int8)
ATTACK = np.arange(400) % 4 == 0


def audit_of(x, **fields):
    dataset = replace(make_dataset(np.where(ATTACK, "flood", "normal").tolist(), x=x), split=SPLIT, **fields)
    return audit(Clients.deal(dataset, SplitSettings(), None, 0))


def test_it_finds_conflicts_a_telling_feature_and_a_telling_file():
    x = np.random.default_rng(0).normal(size=(400, 3))
    x[:, 1] = np.where(ATTACK, np.inf, x[:, 1])
    x[5, 2] = np.nan
    x[4] = x[2] = x[1]  # one attack and two normal rows
    assert audit_of(x, origin=Names(ATTACK.astype(np.int32), ("a", "b"))) == {
        "samples": 400,
        "conflicting": 3,
        "commonest_class": 0.75,
        "source_file": 1.0,
        "single_feature": {"name": "f1", "accuracy": 1.0},
    }


def test_the_test_samples_do_not_choose_the_feature():
    x = np.stack([ATTACK & (SPLIT != Split.VALIDATION), ATTACK & (SPLIT != Split.TEST)], 1).astype(float)
    found = audit_of(x)
    assert (found["single_feature"], found["source_file"]) == ({"name": "f1", "accuracy": 0.75}, 0.75)
