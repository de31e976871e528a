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
from threadpoolctl import threadpool_limits

from fedlightning import runs
from fedlightning.audit import audit
from fedlightning.callbacks import Checkpoints, DeviceLog, ProgressLines, TensorBoard
from fedlightning.checkpoint import load_checkpoint, pack_progress, unpack_progress
from fedlightning.config import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.shard import ClientShard, Encoder
from fedlightning.dataset import Split
from fedlightning.errors import UserError, require
from fedlightning.federation.evaluation import CLIENTS_IN_DETAIL, final_scores
from fedlightning.federation.exchange import gather
from fedlightning.federation.planning import STEPS_WORTH_COMPILING, can_stack, make_plan, stack_that_pays
from fedlightning.federation.ranks import choose_devices, launch, pinned_threads, single_rank
from fedlightning.federation.records import Callback, Plan, Progress
from fedlightning.federation.rounds import Federation, announce
from fedlightning.federation.shards import ResidentShards
from fedlightning.federation.step import read_state
from fedlightning.launchers import leads, outside_launch
from fedlightning.models import Classifier
from fedlightning.models.references import Reference
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.tables.encoding import TableEncoder
from fedlightning.traffic.scaling import WindowScaler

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
        encoder, shards = _encode(settings, clients)
        with torch.random.fork_rng(devices=[]), pinned_threads(settings.threads):
            torch.default_generator.manual_seed(torch_seed(seed, Purpose.INITIAL_WEIGHTS))
            model = settings.model(encoder.shape, clients.classes)
            summaries = (model.summarise(*part) for shard in shards for part in shard.parts(Split.TRAIN))
            model.absorb(reduce(torch.add, summaries))

        plan = make_plan(
            shards, settings.strategy, settings.local, settings.rounds, settings.participation, seed, settings.patience
        )
        compiled = sum(plan.steps) >= STEPS_WORTH_COMPILING if settings.compile == "auto" else settings.compile
        state = read_state(model)
        progress, about = (
            Progress(state, state, state, compiled, _stack(settings, model, shards, plan)),
            _about(settings, clients),
        )
        progress.seconds["prepare"] = perf_counter() - started
        facts = {
            "windows": dataset.windows,
            "simulated": dataset.simulated,
            "classes": list(clients.classes),
            "encoder": encoder.state(),
            "data": clients.digest,
        }
        federation = Federation(model, settings.strategy, settings.local, plan, settings.best_by, seed)
        return cls(settings, clients, shards, federation, progress, facts, about)

    def restore(self, run: runs.RunFolder) -> None:
        """Go on from the run's last checkpoint."""
        _, stored = load_checkpoint(run.checkpoint("last"))
        require(
            stored["data"] == self.facts["data"],
            f"Cannot resume {run.path}: the data have changed since it started. Restore them, or start a new run.",
        )
        preparing, self.progress = self.progress.seconds["prepare"], unpack_progress(stored["progress"])
        self.progress.seconds["prepare"] += preparing
        log.info("Resuming %s after round %d.", run.path, self.progress.round)

    def launch(self, run: runs.RunFolder, same: dict[str, Any], quiet: bool) -> None:
        """Train and test on all ranks. A quiet run shows no progress, and draws no pictures.

        Ranks that a launcher started must agree on the values in `same`, and on the data.
        """
        model, plan, dataset = self.federation.model, self.federation.plan, self.clients.dataset
        kind, devices = choose_devices(self.settings.accelerator, self.settings.devices, max(map(len, plan.clients)))
        sizes = [size for shard in self.shards if (size := shard.size(Split.TRAIN))]
        ranks = started.ranks if (started := outside_launch()) else devices
        log.info(
            f"Training {type(model).__name__} with {type(self.settings.strategy).__name__} on "
            f"{sum(sizes):,} samples of {len(sizes):,} clients: "
            f"up to {sum(plan.steps):,} steps in {plan.rounds} rounds, on {ranks} × {kind}."
        )
        names = [feature.name for feature in dataset.features]
        matrices = {title: pd.DataFrame(matrix.numpy(), names, names) for title, matrix in model.heat_maps().items()}
        callbacks: list[Callback] = [
            TensorBoard(
                run.path,
                dataset.simulated,
                self.clients.label_counts(),
                None if quiet else matrices,
                self.clients.added > 0,
            ),
            DeviceLog(run),
            Checkpoints(run, model, self.facts),
        ]
        if not quiet:  # last, so that a round on the screen is a round on the disk
            callbacks.append(
                ProgressLines("simulated " if dataset.simulated else "partly simulated " * (self.clients.added > 0))
            )
        threads, split = self.settings.threads, self.clients.test_split
        same = same | {"the digest of the data": self.facts["data"]}
        rank = _Rank(self.federation, self.shards, self.progress, threads, split, self.about, same, run, time())
        launch(rank, kind, devices, callbacks, threads)


@dataclass(frozen=True)
class _Rank:
    """What each rank does. It can be pickled, as a spawned rank needs."""

    federation: Federation
    shards: list[ClientShard]
    progress: Progress
    threads: int
    test_split: Split
    about: dict[str, Any]
    same: dict[str, Any]
    run: runs.RunFolder
    launched: float

    def __call__(self, fabric: Fabric) -> None:
        progress = self._join(fabric) if outside_launch() else self.progress
        data = ResidentShards(self.shards, fabric.device)
        earlier_seconds = sum(progress.seconds.values())
        gpus = [fabric.device] * (fabric.device.type == "cuda")
        with pinned_threads(self.threads), torch.random.fork_rng(gpus):
            self.federation.run(fabric, data, progress)
            with progress.timing("evaluate"):
                scores = final_scores(fabric, self.federation.model, data, self.test_split)
        if fabric.is_global_zero:
            metrics = {
                **self.about,
                "rounds": progress.round,
                "best_round": progress.best_round,
                "steps": progress.steps,
                "compiled": progress.compiled,
                "stack": progress.stack,
                "seconds": progress.seconds,
                **scores,
                "history": progress.history,
            }
            announce(fabric, progress, "on_fit_end", metrics)
            total = earlier_seconds + time() - self.launched
            metrics["seconds"] = progress.seconds | {"logging": progress.logging_seconds, "total": total}
            self.run.write_metrics(metrics)

    def _join(self, fabric: Fabric) -> Progress:
        """Ranks on other machines have read their own config and data. They go on from where rank 0 stands."""
        (first, packed), *others = gather(fabric, (self.same, pack_progress(self.progress) if leads() else {}))
        for rank, (same, _) in enumerate(others, 1):
            for key in (key for key in first | same if first.get(key) != same.get(key)):
                raise UserError(
                    f"On rank {rank}, {key} is {same.get(key)}, but on rank 0 it is {first.get(key)}. "
                    "Give every machine the same settings and data."
                )
        return unpack_progress(packed)


def score_reference(settings: Config, clients: Clients, started: float) -> dict[str, Any]:
    """The metrics of a run whose model is `settings.reference`. It has no rounds."""
    assert settings.reference
    shards, about = _encode(settings, clients)[1], _about(settings, clients)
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


def _stack(settings: Config, model: Classifier, shards: list[ClientShard], plan: Plan) -> int:
    if not can_stack(model, settings.strategy, plan):
        if settings.stack not in ("auto", 1):
            log.warning("The step cannot be stacked with batch norm, or with a strategy's own batch sizes.")
        return 1
    kind = choose_devices(settings.accelerator, settings.devices, useful=1)[0]
    return stack_that_pays(model, shards, settings.local, plan, kind) if settings.stack == "auto" else settings.stack


def _encode(settings: Config, clients: Clients) -> tuple[Encoder, list[ClientShard]]:
    dataset, sets = clients.dataset, clients.training_sets()
    encoder: Encoder = WindowScaler.fit(sets) if dataset.windows else TableEncoder.fit(sets, settings.encoding)
    shards = clients.shards(encoder, clients.classes, settings.local.batch_size)
    trained = np.unique(shards[0].pool.y[dataset.split == Split.TRAIN])
    require(
        len(trained) > 1 or settings.control != Control(),  # such a control shows what a client without attacks learns
        f"Every training sample is of the class {clients.classes[trained[0]]!r}, which leaves nothing to learn. "
        "Give at least one client samples of another.",
    )
    return encoder, shards


def _about(settings: Config, clients: Clients) -> dict[str, Any]:
    simulated = clients.dataset.simulated
    counts = clients.label_counts(Split.TRAIN)
    counts = counts if len(counts) <= CLIENTS_IN_DETAIL else counts.sum().to_frame("all").T
    about = {"format": runs.FORMAT, "name": settings.name, "simulated": simulated, "simulated_added": clients.added}
    return about | {"training": counts.to_dict("index"), "audit": audit(clients)}
