"""One run, from dealt samples to `metrics.json`."""

import logging
from copy import deepcopy
from dataclasses import dataclass, replace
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
from fedlightning.callbacks import Checkpoints, DeviceLog, ProgressLines, Tags, TensorBoard, ToLogger
from fedlightning.checkpoint import load_checkpoint, pack_progress, save_checkpoint, unpack_progress
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.shard import ClientShard, Encoder
from fedlightning.datamodules.wrapped import AsGiven
from fedlightning.dataset import Split
from fedlightning.errors import UserError, require
from fedlightning.federation import pulse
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
from fedlightning.models.foreign import Foreign, unwrapped
from fedlightning.models.references import Reference
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.settings import Config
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
        model, strategy = _build_model(settings, encoder, shards, clients), deepcopy(settings.strategy)
        plan = make_plan(
            shards, strategy, settings.local, settings.rounds, settings.participation, seed, settings.patience
        )
        able = [client for client, shard in enumerate(shards) if shard.size(Split.TRAIN)]
        plan = replace(plan, bad=settings.faults.bad(able, seed))
        strategy.prepare(model, len(able), min(map(len, plan.clients)))
        compiled = sum(plan.steps) >= STEPS_WORTH_COMPILING if settings.compile == "auto" else settings.compile
        compiled &= not isinstance(model, Foreign)
        state = read_state(model)
        progress = Progress(state, state, state, compiled, _stack(settings, model, shards, plan))
        about = _about(settings, clients) | {"bad_clients": [shards[client].name for client in sorted(plan.bad)]}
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
        rank = _Rank(self.federation, self.shards, self.progress, threads, split, self.about, same, run, time())
        launch(rank, kind, devices, self._callbacks(run, same, quiet), threads, self.settings.timeout)

    def _callbacks(self, run: runs.RunFolder, settings: dict[str, Any], quiet: bool) -> list[Callback]:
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
        # Last, so that a round on the screen is a round on the disk.
        return callbacks + [ProgressLines("simulated " if dataset.simulated else "partly simulated " * added)] * (
            not quiet
        )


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
            own = self.federation.run(fabric, data, progress)
            with progress.timing("evaluate"):
                scores = final_scores(fabric, self.federation.model, data, self.test_split, own)
        if fabric.is_global_zero:
            pulse.mark("storing the results")
            if own:
                states = {self.shards[client].name: state._asdict() for client, state in own.items()}
                save_checkpoint(
                    self.run.checkpoint("clients"), self.federation.model, progress.best, {"clients": states}
                )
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


def _build_model(settings: Config, encoder: Encoder, shards: list[ClientShard], clients: Clients) -> Classifier:
    with torch.random.fork_rng(devices=[]), pinned_threads(settings.threads):
        torch.default_generator.manual_seed(torch_seed(settings.seed, Purpose.INITIAL_WEIGHTS))
        model = settings.build_model(encoder.shape, clients.classes).cpu()
        summaries = (model.summarise(*part) for shard in shards for part in shard.parts(Split.TRAIN))
        model.absorb(reduce(torch.add, summaries))
        if balance := settings.local.class_balance:
            trained = torch.from_numpy(shards[0].pool.y[clients.dataset.split == Split.TRAIN])
            require(not model.hparams.get("class_balance"), "Set local.class_balance or model.class_balance, not both.")
            require(
                model.takes_class_weights(),
                "local.class_balance needs a Classifier whose loss calls mean_errors. Else weigh them in your loss.",
            )
            model.weigh_classes(trained.bincount(minlength=len(model.classes)), balance)
    if isinstance(model, Foreign):
        log.info("The model trains by its own training_step, and its optimiser takes the place of local's.")
    return model


def _stack(settings: Config, model: Classifier, shards: list[ClientShard], plan: Plan) -> int:
    if not can_stack(model, settings.strategy, plan):
        if settings.stack not in ("auto", 1):
            log.warning(
                "The step cannot be stacked with batch norm, a plain LightningModule, or a strategy's own batch sizes."
            )
        return 1
    kind = choose_devices(settings.accelerator, settings.devices, useful=1)[0]
    return stack_that_pays(model, shards, settings.local, plan, kind) if settings.stack == "auto" else settings.stack


def _encode(settings: Config, clients: Clients) -> tuple[Encoder, list[ClientShard]]:
    dataset, sets = clients.dataset, clients.training_sets()
    encoder: Encoder
    if dataset.input_shape is not None:
        encoder = AsGiven(tuple(dataset.input_shape))
    else:
        encoder = WindowScaler.fit(sets) if dataset.windows else TableEncoder.fit(sets, settings.encoding)
    shards = clients.shards(encoder, clients.classes, settings.local.batch_size)
    trained = np.unique(shards[0].pool.y[dataset.split == Split.TRAIN])
    require(
        len(trained) > 1 or settings.control != Control(),  # such a control shows what a client without attacks learns
        f"Every training sample is of the class {clients.classes[trained[0]]!r}, which leaves nothing to learn. "
        "Give at least one client samples of another"
        + ("; or use --config plant, which mixes simulated floods into a sites file." if dataset.windows else "."),
    )
    return encoder, shards


def _about(settings: Config, clients: Clients) -> dict[str, Any]:
    simulated = clients.dataset.simulated
    counts = clients.label_counts(Split.TRAIN)
    counts = counts if len(counts) <= CLIENTS_IN_DETAIL else counts.sum().to_frame("all").T
    about = {"format": runs.FORMAT, "name": settings.name, "simulated": simulated, "simulated_added": clients.added}
    return about | {"training": counts.to_dict("index"), "audit": audit(clients)}
