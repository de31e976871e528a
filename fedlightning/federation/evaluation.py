"""Scoring a model on the clients' samples, spread over the ranks."""

from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from fedlightning.dataset import WINDOW_CLASSES, Names, Split
from fedlightning.models import Classifier
from fedlightning.models.metrics import Scorer, Scores, curves
from fedlightning.models.references import Reference
from fedlightning.simulation import watchdog
from fedlightning.simulation.ranks import spread
from fedlightning.strategies import ModelState
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import read_state, state_dict_of

_BATCH_SIZE = 512
CLIENTS_IN_DETAIL = 64  # with more, a round gives no client's AUC, which takes longer than its predictions

OwnModels = Mapping[int, ModelState]  # of the clients that have one


class Predictions(NamedTuple):
    """For all clients' samples, one client after another."""

    logits: Tensor
    y: Tensor


class Evaluation(NamedTuple):
    """Scores of all clients' samples pooled, and of each client's, by name."""

    pooled: Scores
    clients: dict[str, Scores]


@torch.no_grad()
def predict(
    fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split, own: OwnModels | None = None
) -> Predictions:
    """The predictions for one split, on every rank."""
    model.eval()
    sizes = data.sizes[split]
    # Small clients share a batch. Like the groups that train, these blocks do not depend on the ranks.
    starts = zip(accumulate(sizes, initial=0), range(len(sizes)), strict=False)
    blocks = [[client for _, client in block] for _, block in groupby(starts, lambda start: start[0] // _BATCH_SIZE)]
    if own:
        blocks, shared = [[client] for client in range(len(sizes))], read_state(model)

    def logits_of(batch: Tensor) -> Tensor:
        watchdog.mark("evaluating", computing=True)
        return model(batch) if len(batch) else batch.new_zeros(0, len(model.classes))

    def for_block(index: int) -> tuple[Tensor, Tensor]:
        x, y = data.get(blocks[index], split)
        if own:
            model.load_state_dict(state_dict_of(model, own.get(index, shared)))
        logits = list(map(logits_of, x.split(_BATCH_SIZE)))
        return torch.cat(logits).cpu(), y.cpu()

    costs = {index: sum(sizes[client] for client in block) for index, block in enumerate(blocks)}
    parts = spread(fabric, costs, for_block).values()
    if own:
        model.load_state_dict(state_dict_of(model, shared))
    return Predictions(*map(torch.cat, zip(*parts, strict=True)))


def validate(fabric: Fabric, model: Classifier, data: ResidentShards, own: OwnModels) -> Evaluation:
    scorer, found = Scorer(model.classes), predict(fabric, model, data, Split.VALIDATION, own)
    clients = scorer.score_each(*found, data.sizes[Split.VALIDATION], auc=len(data.shards) <= CLIENTS_IN_DETAIL)
    pooled = scorer.score(*found)  # a mean of the clients' F1 is not the pooled F1
    return Evaluation(pooled, {shard.name: scores for shard, scores in zip(data.shards, clients, strict=True)})


def final_scores(
    fabric: Fabric, model: Classifier | Reference, data: ResidentShards, split: Split, own: OwnModels | None = None
) -> Scores:
    """Scores on `split`, which is the global test set, and on each client's test samples, by its own model if any."""
    scorer, local = Scorer(model.classes), predict(fabric, model, data, Split.TEST)

    def by_client(found: Predictions) -> dict[str, Scores]:
        each = zip(data.shards, scorer.score_each(*found, data.sizes[Split.TEST], auc=True), strict=True)
        return {shard.name: scores for shard, scores in each if shard.size(Split.TRAIN) + scores["samples"]}

    logits, y = local if split == Split.TEST else predict(fabric, model, data, split)
    new = ~torch.cat([shard.copied(split) for shard in data.shards])
    scores: Scores = {
        "test": scorer.score(logits, y),
        "test_without_copies": scorer.score(logits[new], y[new]),
        "clients": by_client(local),
        "curves": curves(logits, y, model.classes),
    }
    if own:
        personal = by_client(predict(fabric, model, data, Split.TEST, own))
        scores |= {"clients": personal, "clients_global": scores["clients"]}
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
