"""What could flatter or cap a score, whatever the model."""

from typing import Any

import numpy as np
import pandas as pd

from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import Dataset, Split
from fedlightning.moments import signed_log

_SAMPLES_USED = 10_000  # of each split, in the search for the best single feature
_LARGEST_LOG = 1000.0  # stands for infinity


def audit(clients: Clients) -> dict[str, Any]:
    """Conflicting labels, and the test accuracy of three shortcuts that are learnt from the training samples."""
    dataset, y = clients.dataset, clients.targets
    train, validation, test = (
        np.flatnonzero(dataset.split == split) for split in (Split.TRAIN, Split.VALIDATION, clients.test_split)
    )
    used = dataset.split != Split.UNDECIDED
    classes_seen = pd.Series(y[used]).groupby(clients.hashes[used]).transform("nunique")
    found: dict[str, Any] = {"samples": int(used.sum()), "conflicting": int((classes_seen > 1).sum())}
    if not len(test):
        return found
    commonest = np.bincount(y[train]).argmax()
    by_file = pd.crosstab(dataset.origin.codes[train], y[train]).idxmax(axis="columns")
    guesses = by_file.reindex(dataset.origin.codes[test], fill_value=commonest).to_numpy()
    found |= {
        "commonest_class": float(np.mean(y[test] == commonest)),
        "source_file": float(np.mean(y[test] == guesses)),
    }
    if dataset.input_shape is None:  # a data module's inputs have no names, and may be many thousands
        found["single_feature"] = _best_feature(dataset, y, [train, validation if len(validation) else train, test])
    return found


def _best_feature(dataset: Dataset, y: np.ndarray, splits: list[np.ndarray]) -> dict[str, Any]:
    """A small tree for each feature; validation picks one, and only that one meets the test samples."""
    from sklearn.tree import DecisionTreeClassifier

    rng = np.random.default_rng(0)
    rows = [np.sort(rng.permutation(split)[:_SAMPLES_USED]) for split in splits]
    train, validation, test = ((_columns(dataset[part]), y[part]) for part in rows)
    trees = [DecisionTreeClassifier(max_leaf_nodes=32).fit(column, train[1]) for column in train[0]]

    def accuracy(feature: int, samples: tuple[np.ndarray, np.ndarray]) -> float:
        return float(np.mean(trees[feature].predict(samples[0][feature]) == samples[1]))

    best = max(range(len(trees)), key=lambda feature: accuracy(feature, validation))
    return {"name": dataset.features[best].name, "accuracy": accuracy(best, test)}


def _columns(samples: Dataset) -> np.ndarray:
    """[features, samples, 1], in a range that float32 holds. A window gives its packets' mean."""
    values = samples.x.sum(1) / np.maximum(samples.length, 1)[:, None] if samples.windows else samples.x
    return signed_log(values).clip(-_LARGEST_LOG, _LARGEST_LOG).T[..., None]
