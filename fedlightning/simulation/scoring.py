"""The test scores of a model, with all that takes every client's predictions: exact curves, and copies in training."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import WINDOW_CLASSES, Split
from fedlightning.models.metrics import Scores, Tally
from fedlightning.simulation.backend import CLIENTS_IN_DETAIL
from fedlightning.strategies import ModelState

Predict = Callable[[Split, Mapping[int, ModelState]], tuple[Tensor, Tensor]]  # by the clients' own models, where given


def final_scores(
    predict: Predict, clients: Clients, classes: tuple[str, ...], own_models: Mapping[int, ModelState]
) -> Scores:
    """Scores on the global test set, and on each client's test samples, by its own model if it has one."""
    split, sizes = clients.test_split, clients.split_counts()

    def by_client(logits: Tensor, y: Tensor) -> dict[str, Scores]:
        parts = zip(sizes.index, logits.split(sizes["test"].tolist()), y.split(sizes["test"].tolist()), strict=True)
        shown = set(sizes.index[sizes["train"] + sizes["test"] > 0])
        return {name: Tally.of(*part).scores(classes) for name, *part in parts if name in shown}

    on_own_tests = predict(Split.TEST, {})
    logits, y = on_own_tests if split == Split.TEST else predict(split, {})
    tally, rows = Tally.of(logits, y), clients.rows_of(split)
    new = ~clients.copied_in_training(rows)
    scores: Scores = {
        "test": tally.scores(classes),
        "test_without_copies": Tally.of(logits[new], y[new]).scores(classes),
        "clients": by_client(*on_own_tests),
        "curves": tally.curves(classes),
    }
    if own_models:
        scores |= {"clients": by_client(*predict(Split.TEST, own_models)), "clients_global": scores["clients"]}
    if 0 < len(own_models) <= CLIENTS_IN_DETAIL:  # what an own model has kept of the other clients' knowledge
        scores["test_by_own_model"] = {
            sizes.index[client]: Tally.of(*predict(split, dict.fromkeys(range(len(sizes)), model))).scores(classes)
            for client, model in sorted(own_models.items())
        }
    if classes == WINDOW_CLASSES:
        labels, right = clients.dataset.label[rows], (logits.argmax(1) == y).numpy()
        hits = {name: right[labels.codes == code] for code, name in enumerate(labels.names)}
        scores["labels"] = {
            name: {"samples": len(h), "accuracy": float(h.mean())} for name, h in hits.items() if len(h)
        }
        logits, y = predict(Split.VALIDATION, {})
        attacks = logits[y == 1].nan_to_num().double().softmax(1)[:, 1].numpy()
        scores["validation_attack_scores"] = np.percentile(attacks, range(101)).tolist() if len(attacks) else []
    return scores
