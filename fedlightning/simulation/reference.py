"""A run whose model is one of scikit-learn's, fitted to all clients' samples pooled. It has no rounds."""

import logging
from time import perf_counter
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.dataset import Split
from fedlightning.federation.agreement import agree, require_two_classes
from fedlightning.federation.client import Client
from fedlightning.federation.host import Host, predictions
from fedlightning.models import Classifier
from fedlightning.models.metrics import Tally
from fedlightning.models.references import Reference
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.simulation.backend import SimulatedBackend
from fedlightning.simulation.ranks import pinned_threads
from fedlightning.simulation.run import run_summary
from fedlightning.simulation.scoring import final_scores

log = logging.getLogger(__name__)


def score_reference(settings: Config, clients: Clients, started: float) -> dict[str, Any]:
    """What its `metrics.json` holds."""
    assert settings.reference
    shards = clients.shards(settings.local.batch_size)
    host = Host([Client(shard, settings.seed) for shard in shards], Classifier)  # it encodes, and has no network
    agreement = agree(SimulatedBackend(host), Classifier, settings.encoding)
    if settings.control == Control():
        require_two_classes(agreement)
    classes, summary, everyone = agreement.setup.classes, run_summary(settings, clients), range(len(shards))
    x, y = map(torch.cat, zip(*(shard.tensors(Split.TRAIN) for shard in shards), strict=True))
    log.info(f"Fitting the reference model {settings.reference!r} to {len(y):,} pooled samples.")
    prepared = perf_counter()
    with pinned_threads(settings.threads), threadpool_limits(settings.threads):
        model, trained = Reference(settings.reference, classes, x, y, settings.seed), perf_counter()

        def predict(split: Split, own_models: object) -> tuple[Tensor, Tensor]:
            return predictions(model, *host.data.get(everyone, split), len(classes))

        scores = final_scores(predict, clients, classes, {})
        validation = Tally.of(*predict(Split.VALIDATION, {})).scores(classes)  # in place of a history's
        scores["validation"] = {name: value for name, value in validation.items() if isinstance(value, float)}
    ended = perf_counter()
    seconds = {"prepare": prepared - started, "compile": 0.0, "train": trained - prepared, "evaluate": ended - trained}
    seconds |= {"logging": 0.0, "total": ended - started}
    no_rounds = {"rounds": 0, "best_round": None, "steps": 0, "compiled": False, "stack": 1, "products": None}
    return {"format": RUN_FORMAT, **summary, **no_rounds, "seconds": seconds, **scores, "history": []}
