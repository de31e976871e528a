"""Scoring a model on the clients' samples, spread over the ranks."""

from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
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
CLIENTS_IN_DETAIL = 64  # with more, a round gives no client's AUC, which takes longer than its predictions


class Predictions(NamedTuple):
    """For all clients' samples, one client after another."""

    logits: Tensor
    y: Tensor


class Evaluation(NamedTuple):
    """Scores of all clients' samples pooled, and of each client's, by name."""

    pooled: Scores
    clients: dict[str, Scores]


@torch.no_grad()
def predict(fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split) -> Predictions:
    """The predictions for one split, on every rank."""
    model.eval()
    sizes = data.sizes[split]
    # Small clients share a batch. Like the groups that train, these blocks do not depend on the ranks.
    starts = zip(accumulate(sizes, initial=0), range(len(sizes)), strict=False)
    blocks = [[client for _, client in block] for _, block in groupby(starts, lambda start: start[0] // _BATCH_SIZE)]

    def for_block(index: int) -> tuple[Tensor, Tensor]:
        x, y = data.get(blocks[index], split)
        logits = [model(batch) for batch in x.split(_BATCH_SIZE)] if len(y) else [x.new_zeros(0, len(model.classes))]
        return torch.cat(logits).cpu(), y.cpu()

    costs = {index: sum(sizes[client] for client in block) for index, block in enumerate(blocks)}
    return Predictions(*map(torch.cat, zip(*spread(fabric, costs, for_block).values(), strict=True)))


def validate(fabric: Fabric, model: Classifier, data: ResidentShards) -> Evaluation:
    scorer, found = Scorer(model.classes), predict(fabric, model, data, Split.VALIDATION)
    clients = scorer.score_each(*found, data.sizes[Split.VALIDATION], auc=len(data.shards) <= CLIENTS_IN_DETAIL)
    pooled = scorer.score(*found)  # a mean of the clients' F1 is not the pooled F1
    return Evaluation(pooled, {shard.name: scores for shard, scores in zip(data.shards, clients, strict=True)})


def final_scores(fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split) -> Scores:
    """Scores on each client's test samples, and on `split`, which is the global test set."""
    scorer, own = Scorer(model.classes), predict(fabric, model, data, Split.TEST)
    by_client = zip(data.shards, scorer.score_each(*own, data.sizes[Split.TEST], auc=True), strict=True)
    logits, y = own if split == Split.TEST else predict(fabric, model, data, split)
    new = ~torch.cat([shard.copied(split) for shard in data.shards])
    scores = {
        "test": scorer.score(logits, y),
        "test_without_copies": scorer.score(logits[new], y[new]),
        "clients": {shard.name: found for shard, found in by_client if shard.size(Split.TRAIN) + found["samples"]},
        "curves": curves(logits, y, model.classes),
    }
    if model.classes == WINDOW_CLASSES:
        labels, right = Names.concatenate([shard.labels(split) for shard in data.shards]), logits.argmax(1) == y
        hits = {name: right.numpy()[labels.codes == code] for code, name in enumerate(labels.names)}
        scores["labels"] = {
            name: {"samples": len(h), "accuracy": float(h.mean())} for name, h in hits.items() if len(h)
        }
        logits, y = predict(fabric, model, data, Split.VALIDATION)
        attacks = logits[y == 1].nan_to_num().double().softmax(1)[:, 1].numpy()
        scores["validation_attack_scores"] = np.percentile(attacks, range(101)).tolist() if len(attacks) else []
    return scores
