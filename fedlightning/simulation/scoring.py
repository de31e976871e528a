"""The test scores of a model, with all that takes every client's predictions: exact curves, and copies in training."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import WINDOW_CLASSES, Split, benign_class
from fedlightning.models.attacks import AttackOdds, attack_against_benign
from fedlightning.models.metrics import Scores, Tally
from fedlightning.simulation.backend import CLIENTS_IN_DETAIL
from fedlightning.strategies import ModelState

Predictions = tuple[Tensor, Tensor]  # logits and class indices of all clients' samples, one client after another
Predict = Callable[[Split, Mapping[int, ModelState]], Predictions]  # by the clients' own models, where given


def final_scores(
    predict: Predict,
    clients: Clients,
    classes: tuple[str, ...],
    own_models: Mapping[int, ModelState],
    benign: str | None = None,
) -> Scores:
    """`class_scores` and, if a class is benign, those of the model as a detector. By default its name tells."""
    rows, benign = clients.rows_of(clients.test_split), benign or benign_class(classes)
    tested, copied = predict(clients.test_split, {}), clients.copied_in_training(rows)
    scores = class_scores(predict, tested, clients, classes, own_models, copied) | {"trained_on": int(copied.sum())}
    if benign is None:
        return scores
    index, (logits, y) = classes.index(benign), tested
    scores["attack_against_benign"] = attack_against_benign(logits, y != index, index)
    test = AttackOdds.of(logits, y != index, index)

    logits, y = predict(Split.VALIDATION, {})
    real = torch.from_numpy(clients.rows_of(Split.VALIDATION) < len(clients.dataset) - clients.added)
    validation = AttackOdds.of(logits[real], y[real] != index, index)
    scores["recall_at_false_positives"] = [test.reached(point) for point in validation.thresholds()]
    if clients.dataset.windows or classes == WINDOW_CLASSES:
        shares = logits[y != index].nan_to_num().double().softmax(1).numpy()
        attacks = np.delete(shares, index, 1).sum(1)
        scores["validation_attack_scores"] = np.percentile(attacks, range(101)).tolist() if len(attacks) else []
    return scores


def class_scores(
    predict: Predict,
    tested: Predictions,
    clients: Clients,
    classes: tuple[str, ...],
    own_models: Mapping[int, ModelState],
    copied: np.ndarray | None,
) -> Scores:
    """Scores on the global test set, and on each client's test samples, by its own model if it has one.

    `tested` are the global model's predictions on the global test set. `copied` marks its samples that have a copy in
    training, if that is known.
    """
    split, counts = clients.test_split, clients.split_counts()
    sizes, shown = counts["test"].tolist(), (counts["train"] + counts["test"] > 0).tolist()

    def by_client(logits: Tensor, y: Tensor) -> dict[str, Scores]:
        each = zip(counts.index, Tally.of_each(logits, y, sizes, with_auc=True), shown, strict=True)
        return {name: tally.scores(classes) for name, tally, is_shown in each if is_shown}

    (logits, y), tally = tested, Tally.of(*tested)
    scores: Scores = {"test": tally.scores(classes)}
    if copied is not None:
        scores["test_without_copies"] = Tally.of(logits[~copied], y[~copied]).scores(classes)
    scores["clients"] = by_client(*(tested if split == Split.TEST else predict(Split.TEST, {})))
    scores["curves"] = tally.curves(classes)
    if own_models:
        scores |= {"clients": by_client(*predict(Split.TEST, own_models)), "clients_global": scores["clients"]}
    if 0 < len(own_models) <= CLIENTS_IN_DETAIL:  # what an own model has kept of the other clients' knowledge
        scores["test_by_own_model"] = {
            counts.index[client]: Tally.of(*predict(split, dict.fromkeys(range(len(sizes)), model))).scores(classes)
            for client, model in sorted(own_models.items())
        }
    if clients.dataset.windows or classes == WINDOW_CLASSES:
        labels, right = clients.dataset.label[clients.rows_of(split)], (logits.argmax(1) == y).numpy()
        hits = {name: right[labels.codes == code] for code, name in enumerate(labels.names)}
        scores["labels"] = {
            name: {"samples": len(h), "accuracy": float(h.mean())} for name, h in hits.items() if len(h)
        }
    return scores
