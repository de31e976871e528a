"""Scoring a model on the clients' samples, spread over the ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from lightning.fabric import Fabric
from torch import Tensor

from fedlightning.dataset import WINDOW_CLASSES, Names, Split
from fedlightning.federation.ranks import spread
from fedlightning.federation.shards import ResidentShards
from fedlightning.models import Classifier
from fedlightning.models.metrics import Scorer, Scores, curves
from fedlightning.models.references import Reference

_BATCH_SIZE = 512


class Predictions(NamedTuple):
    logits: Tensor
    y: Tensor

    @classmethod
    def pool(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return cls(torch.cat([part.logits for part in parts]), torch.cat([part.y for part in parts]))


class Evaluation(NamedTuple):
    """Scores of all clients' samples pooled, and of each client's, by name."""

    pooled: Scores
    clients: dict[str, Scores]


@torch.no_grad()
def predict(fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split) -> list[Predictions]:
    """Every client's predictions for one split, on every rank."""
    model.eval()

    def for_client(client: int) -> Predictions:
        x, y = data.get(client, split)
        logits = [model(batch) for batch in x.split(_BATCH_SIZE)] if len(y) else [x.new_zeros(0, len(model.classes))]
        return Predictions(torch.cat(logits).cpu(), y.cpu())

    sizes = {client: shard.size(split) for client, shard in enumerate(data.shards)}
    return list(spread(fabric, sizes, for_client).values())


def evaluate(fabric: Fabric, scorer: Scorer, data: ResidentShards, predictions: list[Predictions]) -> Evaluation:
    tasks = [*predictions, Predictions.pool(predictions)]  # a mean of the clients' F1 is not the pooled F1
    sizes = {index: len(task.y) + 1 for index, task in enumerate(tasks)}
    *clients, pooled = spread(fabric, sizes, lambda index: scorer.score(*tasks[index])).values()
    return Evaluation(pooled, {shard.name: scores for shard, scores in zip(data.shards, clients, strict=True)})


def final_scores(fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split) -> Scores:
    """Scores on each client's test samples, and on `split`, which is the global test set."""
    scorer, own = Scorer(model.classes), predict(fabric, model, data, Split.TEST)
    by_client = evaluate(fabric, scorer, data, own).clients
    logits, y = Predictions.pool(own if split == Split.TEST else predict(fabric, model, data, split))
    new = ~torch.cat([shard.copied(split) for shard in data.shards])
    scores = {
        "test": scorer.score(logits, y),
        "test_without_copies": scorer.score(logits[new], y[new]),
        "clients": {s.name: by_client[s.name] for s in data.shards if s.size(Split.TRAIN) + s.size(Split.TEST)},
        "curves": curves(logits, y, model.classes),
    }
    if model.classes == WINDOW_CLASSES:
        labels, right = Names.concatenate([shard.labels(split) for shard in data.shards]), logits.argmax(1) == y
        hits = {name: right.numpy()[labels.codes == code] for code, name in enumerate(labels.names)}
        scores["labels"] = {
            name: {"samples": len(h), "accuracy": float(h.mean())} for name, h in hits.items() if len(h)
        }
    return scores
