"""One run, from dealt samples to `metrics.json`."""

import logging
from copy import deepcopy
from dataclasses import dataclass, replace
from time import perf_counter, time
from typing import Any

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from fedlightning.callbacks import Checkpoints, DeviceLog, ProgressLines, Tags, TensorBoard, ToLogger
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.shard import ClientShard
from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import CLIENTS_IN_DETAIL, final_scores
from fedlightning.federation.records import Callback, Progress
from fedlightning.federation.rounds import Federation
from fedlightning.models.foreign import Foreign, unwrapped
from fedlightning.models.references import Reference
from fedlightning.runs.checkpoint import load_checkpoint, unpack_progress
from fedlightning.runs.folder import RunFolder
from fedlightning.simulation.launchers import outside_launch
from fedlightning.simulation.planning import STEPS_WORTH_COMPILING, make_plan
from fedlightning.simulation.preparation import about_data, choose_stack, encode, initial_model
from fedlightning.simulation.rank import Rank
from fedlightning.simulation.ranks import choose_devices, launch, pinned_threads, single_rank
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import read_state

log = logging.getLogger(__name__)


@dataclass
class Job:
    """A run that is ready to train. `facts` go into its checkpoints, and `about` into its metrics."""

    settings: Config
    clients: Clients
    shards: list[ClientShard]
    federation: Federation
    progress: Progress
    facts: dict[str, Any]
    about: dict[str, Any]

    @classmethod
    def build(cls, settings: Config, clients: Clients, started: float) -> "Job":
        """Merge the clients' summaries into the shared encoder and the model's buffers, and plan the rounds."""
        dataset, seed = clients.dataset, settings.seed
        encoder, shards = encode(settings, clients)
        model, strategy = initial_model(settings, encoder, shards, clients), deepcopy(settings.strategy)
        plan = make_plan(
            shards, strategy, settings.local, settings.rounds, settings.participation, seed, settings.patience
        )
        able = [client for client, shard in enumerate(shards) if shard.size(Split.TRAIN)]
        plan = replace(plan, bad=settings.faults.bad(able, seed))
        strategy.prepare(model, len(able), min(map(len, plan.clients)))
        compiled = sum(plan.steps) >= STEPS_WORTH_COMPILING if settings.compile == "auto" else settings.compile
        compiled &= not isinstance(model, Foreign)
        state = read_state(model)
        progress = Progress(state, state, state, compiled, choose_stack(settings, model, shards, plan))
        about = about_data(settings, clients) | {"bad_clients": [shards[client].name for client in sorted(plan.bad)]}
        progress.seconds["prepare"] = perf_counter() - started
        facts = {
            "windows": dataset.windows,
            "simulated": dataset.simulated,
            "classes": list(clients.classes),
            "encoder": encoder.state(),
            "data": clients.digest,
        }
        federation = Federation(
            model, strategy, settings.local, settings.faults, settings.finetune, plan, settings.best_by, seed
        )
        return cls(settings, clients, shards, federation, progress, facts, about)

    def restore(self, run: RunFolder) -> None:
        """Go on from the run's last checkpoint."""
        _, stored = load_checkpoint(run.checkpoint("last"))
        require(
            stored["data"] == self.facts["data"],
            f"Cannot resume {run.path}: the data have changed since it started. Restore them, or start a new run.",
        )
        preparing, self.progress = self.progress.seconds["prepare"], unpack_progress(stored["progress"])
        self.progress.seconds["prepare"] += preparing
        log.info("Resuming %s after round %d.", run.path, self.progress.round)

    def launch(self, run: RunFolder, same: dict[str, Any], quiet: bool) -> None:
        """Train and test on all ranks. A quiet run shows no progress, and draws no pictures.

        Ranks that a launcher started must agree on the values in `same`, and on the data.
        """
        model, plan = self.federation.model, self.federation.plan
        kind, devices = choose_devices(self.settings.accelerator, self.settings.devices, max(map(len, plan.clients)))
        sizes = [size for shard in self.shards if (size := shard.size(Split.TRAIN))]
        ranks = started.ranks if (started := outside_launch()) else devices
        log.info(
            f"Training {type(unwrapped(model)).__name__} with {type(self.settings.strategy).__name__} on "
            f"{sum(sizes):,} samples of {len(sizes):,} clients: "
            f"up to {sum(plan.steps):,} steps in {plan.rounds} rounds, on {ranks} × {kind}."
        )
        threads, split = self.settings.threads, self.clients.test_split
        same = same | {"the digest of the data": self.facts["data"]}
        rank = Rank(self.federation, self.shards, self.progress, threads, split, self.about, same, run, time())
        launch(rank, kind, devices, self._callbacks(run, same, quiet), threads, self.settings.timeout)

    def _callbacks(self, run: RunFolder, settings: dict[str, Any], quiet: bool) -> list[Callback]:
        model, dataset, added = self.federation.model, self.clients.dataset, self.clients.added > 0
        counts, names = self.clients.label_counts().head(CLIENTS_IN_DETAIL), [f.name for f in dataset.features]
        tags, matrices = Tags(counts.index.tolist(), dataset.simulated, added), {"samples by client and class": counts}
        for title, matrix in model.heat_maps().items():
            labels = names if len(names) == len(matrix) else None
            matrices[title] = pd.DataFrame(matrix.numpy(), labels, labels)
        callbacks = [
            TensorBoard(tags, run.path, {} if quiet else matrices),
            DeviceLog(run),
            *(ToLogger(tags, logger, settings) for logger in self.settings.loggers),
            *self.settings.callbacks,
            Checkpoints(run, model, self.facts),  # a round in the checkpoint has reached all of the above
        ]
        if not quiet:  # last, so that a round on the screen is a round on the disk
            callbacks.append(ProgressLines("simulated " if dataset.simulated else "partly simulated " * added))
        return callbacks


def score_reference(settings: Config, clients: Clients, started: float) -> dict[str, Any]:
    """The metrics of a run whose model is `settings.reference`. It has no rounds."""
    assert settings.reference
    shards, about = encode(settings, clients)[1], about_data(settings, clients)
    x, y = map(torch.cat, zip(*(shard.tensors(Split.TRAIN) for shard in shards), strict=True))
    log.info(f"Fitting the reference model {settings.reference!r} to {len(y):,} pooled samples.")
    fabric, prepared = single_rank("cpu"), perf_counter()
    with pinned_threads(settings.threads), threadpool_limits(settings.threads):
        model, trained = Reference(settings.reference, clients.classes, x, y, settings.seed), perf_counter()
        scores = final_scores(fabric, model, ResidentShards(shards, fabric.device), clients.test_split)
    ended = perf_counter()
    seconds = {"prepare": prepared - started, "compile": 0.0, "train": trained - prepared, "evaluate": ended - trained}
    no_rounds = {"rounds": 0, "best_round": None, "steps": 0, "compiled": False, "stack": 1}
    return (
        about | no_rounds | {"seconds": seconds | {"logging": 0.0, "total": ended - started}, **scores, "history": []}
    )
