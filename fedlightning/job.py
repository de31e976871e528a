"""One run, from dealt samples to `metrics.json`."""

import logging
from dataclasses import dataclass
from functools import reduce
from time import perf_counter, time
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.fabric import Fabric

from fedlightning import runs
from fedlightning.callbacks import Checkpoints, ProgressLines, TensorBoard
from fedlightning.config import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.shard import ClientShard, Encoder
from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.evaluation import final_scores
from fedlightning.federation.ranks import choose_devices, launch, pinned_threads
from fedlightning.federation.records import Progress
from fedlightning.federation.rounds import Federation, make_plan
from fedlightning.federation.shards import ResidentShards
from fedlightning.federation.step import read_state
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.tables.encoding import TableEncoder
from fedlightning.traffic.scaling import WindowScaler

log = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING = 2000


@dataclass
class Job:
    """A run that is ready to train. `facts` go into its checkpoints."""

    settings: Config
    clients: Clients
    shards: list[ClientShard]
    federation: Federation
    progress: Progress
    facts: dict[str, Any]

    @classmethod
    def build(cls, settings: Config, clients: Clients, started: float) -> "Job":
        """Merge the clients' summaries into the shared encoder and the model's buffers, and plan the rounds."""
        dataset, sets, seed = clients.dataset, clients.training_sets(), settings.seed
        encoder: Encoder = WindowScaler.fit(sets) if dataset.windows else TableEncoder.fit(sets, settings.encoding)
        shards = clients.shards(encoder, clients.classes, settings.local.batch_size)
        trained = np.unique(shards[0].pool.y[dataset.split == Split.TRAIN])
        require(
            len(trained) > 1,
            f"Every training sample is of the class {clients.classes[trained[0]]!r}, which leaves nothing to learn. "
            "Give at least one client samples of another.",
        )
        with torch.random.fork_rng(devices=[]), pinned_threads(settings.threads):
            torch.default_generator.manual_seed(torch_seed(seed, Purpose.INITIAL_WEIGHTS))
            model = settings.model(encoder.shape, clients.classes)
            summaries = (model.summarise(*part) for shard in shards for part in shard.parts(Split.TRAIN))
            model.absorb(reduce(torch.add, summaries))

        plan = make_plan(shards, settings.strategy, settings.local, settings.rounds, settings.participation, seed)
        compiled = sum(plan.steps) >= _STEPS_WORTH_COMPILING if settings.compile == "auto" else settings.compile
        state = read_state(model)
        progress = Progress(state, state, state, compiled)
        progress.seconds["prepare"] = perf_counter() - started
        facts = {
            "windows": dataset.windows,
            "simulated": dataset.simulated,
            "classes": list(clients.classes),
            "encoder": encoder.state(),
            "data": clients.digest,
        }
        federation = Federation(model, settings.strategy, settings.local, plan, settings.best_by, seed)
        return cls(settings, clients, shards, federation, progress, facts)

    def restore(self, run: runs.RunFolder) -> None:
        """Go on from the run's last checkpoint."""
        _, stored = runs.load_checkpoint(run.checkpoint("last"))
        require(
            stored["data"] == self.facts["data"],
            f"Cannot resume {run.path}: the data have changed since it started. Restore them, or start a new run.",
        )
        preparing, self.progress = self.progress.seconds["prepare"], runs.unpack_progress(stored["progress"])
        self.progress.seconds["prepare"] += preparing
        log.info("Resuming %s after round %d.", run.path, self.progress.round)

    def launch(self, run: runs.RunFolder) -> None:
        """Train and test on all ranks."""
        model, plan, dataset = self.federation.model, self.federation.plan, self.clients.dataset
        kind, devices = choose_devices(self.settings.accelerator, self.settings.devices, max(map(len, plan.clients)))
        sizes = [size for shard in self.shards if (size := shard.size(Split.TRAIN))]
        log.info(
            f"Training {type(model).__name__} with {type(self.settings.strategy).__name__} on "
            f"{sum(sizes):,} samples of {len(sizes):,} clients: "
            f"{sum(plan.steps):,} steps in {plan.rounds} rounds, on {devices} × {kind}."
        )
        names = [feature.name for feature in dataset.features]
        matrices = {title: pd.DataFrame(matrix.numpy(), names, names) for title, matrix in model.heat_maps().items()}
        callbacks = [
            TensorBoard(run.path, dataset.simulated, self.clients.label_counts(), matrices),
            Checkpoints(run, model, self.facts),
            ProgressLines(dataset.simulated),  # last, so that a round on the screen is a round on the disk
        ]
        rank = _Rank(self.federation, self.shards, self.progress, self.settings.threads, dataset.simulated, run, time())
        launch(rank, kind, devices, callbacks)


@dataclass(frozen=True)
class _Rank:
    """What each rank does. It can be pickled, as a spawned rank needs."""

    federation: Federation
    shards: list[ClientShard]
    progress: Progress
    threads: int
    simulated: bool
    run: runs.RunFolder
    launched: float

    def __call__(self, fabric: Fabric) -> None:
        progress, data = self.progress, ResidentShards(self.shards, fabric.device)
        earlier_seconds = sum(progress.seconds.values())
        with pinned_threads(self.threads):
            self.federation.run(fabric, data, progress)
            with progress.timing("evaluate"):
                scores = final_scores(fabric, self.federation.model, data)
        if fabric.is_global_zero:
            metrics = {
                "format": runs.FORMAT,
                "simulated": self.simulated,
                "rounds": progress.round,
                "best_round": progress.best_round,
                "steps": progress.steps,
                "compiled": progress.compiled,
                "seconds": progress.seconds | {"total": earlier_seconds + time() - self.launched},
                **scores,
                "history": progress.history,
            }
            fabric.call("on_fit_end", metrics)
            self.run.write_metrics(metrics)


def stored_encoder(facts: dict[str, Any]) -> Encoder:
    """The encoder in a checkpoint."""
    return (WindowScaler if facts["windows"] else TableEncoder).from_state(facts["encoder"])
