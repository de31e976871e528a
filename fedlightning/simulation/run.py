"""One simulated run, from dealt samples to `metrics.json`."""

import logging
import math
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
from lightning.fabric import Fabric

from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.controls import Control
from fedlightning.dataset import Split
from fedlightning.errors import UserError, require
from fedlightning.federation.agreement import Agreement, agree, require_two_classes
from fedlightning.federation.host import Host
from fedlightning.federation.messages import Evaluate
from fedlightning.federation.progress import Progress
from fedlightning.federation.rounds import run_rounds
from fedlightning.federation.server import Server
from fedlightning.models.lightning_module import unwrapped
from fedlightning.runs.checkpoint import pack_progress, unpack_progress
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.migrations import upgraded_checkpoint
from fedlightning.runs.recorder import Recorder, checkpoint_metadata, dataset_summary
from fedlightning.simulation.audit import audit
from fedlightning.simulation.backend import CLIENTS_IN_DETAIL, SimulatedBackend
from fedlightning.simulation.launchers import leads, outside_launch
from fedlightning.simulation.privacy import ClientLevelBackend, PrivateBackend
from fedlightning.simulation.ranks import choose_devices, gather, launch, pinned_threads
from fedlightning.simulation.scoring import final_scores
from fedlightning.simulation.stacking import stack_that_pays
from fedlightning.strategies import ModelState
from fedlightning.training.choice import TrainerChoice
from fedlightning.training.modes import ExecutionMode
from fedlightning.training.settings import Finetune

log = logging.getLogger(__name__)

_MAX_REPLAYS = 8  # a GPU has as many queues of work, by default


@dataclass
class Simulation:
    """A run that is ready to train. It can be pickled, as a spawned rank needs."""

    clients: Clients
    agreement: Agreement
    backend: SimulatedBackend
    server: Server
    choice: TrainerChoice
    finetune: Finetune
    progress: Progress

    @classmethod
    def build(
        cls, settings: Config, clients: Clients, checkpoint: dict[str, Any] | None = None, run: RunFolder | None = None
    ) -> "Simulation":
        """With what `last.ckpt` holds, the run goes on from there, and under privacy with the ledgers in `run`."""
        backend = simulated_backend(settings, clients)
        if isinstance(backend, PrivateBackend) and run:
            backend.read_ledgers(run.ledger, has_trained=bool(checkpoint and checkpoint["round"]))
        encoder = checkpoint["encoder"] if checkpoint else None
        with pinned_threads(settings.threads):
            agreement = agree(backend, settings.build_model, settings.encoding, settings.local.class_balance, encoder)
            if settings.control == Control():  # a control may show what a client without attacks learns
                require_two_classes(agreement)
            if settings.privacy.per_client:  # for the simulator's plan of work; the strategy never sees them
                agreement = agreement._replace(samples=clients.split_counts()["train"].tolist())
            server, progress = settings.start_server(backend, agreement)
            host, plan = backend.host, server.plan
            choice = TrainerChoice.of(
                host.model, settings.local, plan.batch_size, settings.trainer_callbacks, settings.privacy.per_sample
            )
        require(
            not (settings.privacy.per_client and choice.needs.trainer),
            "privacy.epsilon needs a Classifier that carries nothing from client to client, "
            f"but the model {choice.needs.trainer}.",
        )
        backend.bad_clients = settings.faults.bad(plan.able_clients, settings.seed)
        if isinstance(backend, PrivateBackend):
            backend.expect(plan)
        steps = server.strategy.client_steps(host.model)
        for client in host.clients:
            client.steps = steps

        # A stack pads short batches to one width, which a strategy's own batch sizes might exceed.
        if settings.privacy.per_sample:
            if settings.stack not in ("auto", 1):
                log.warning("A private step cannot be stacked.")
        elif reason := "has a strategy that sets batch sizes" if plan.sets_workloads else choice.needs.whole_batches:
            if settings.stack not in ("auto", 1):
                log.warning("The step cannot be stacked, as the model %s.", reason)
        elif settings.stack != "auto":
            progress.stack = settings.stack
        elif not choice.needs.eager:
            kind = choose_devices(settings.accelerator, settings.devices, useful=1)[0]
            progress.stack = stack_that_pays(host.model, settings.local, plan, kind)
        settings.choose_mode(progress, plan)
        simulation = cls(clients, agreement, backend, server, choice, settings.finetune, progress)
        if checkpoint:
            simulation.restore(upgraded_checkpoint(checkpoint, backend.names, steps)["progress"])
        return simulation

    def restore(self, packed: dict[str, Any]) -> None:
        self.progress, states = unpack_progress(packed)
        for client in self.backend.host.clients:
            client.state = states.get(client.shard.name, client.state)

    def launch(self, settings: Config, run: RunFolder, compared: dict[str, Any], quiet: bool) -> None:
        """Train and test on all ranks. Those that a launcher started must agree on `compared`, and on the data."""
        require(
            not (settings.privacy.epsilon and outside_launch()),
            "privacy.epsilon does not go with torchrun or srun, whose ranks would each draw the noisy counts. "
            "Start fit by itself, with --devices.",
        )
        plan, clients, names = self.server.plan, self.clients, self.backend.names
        kind, devices = choose_devices(settings.accelerator, settings.devices, max(map(len, plan.clients)))
        ranks = started.ranks if (started := outside_launch()) else devices
        log.info(
            f"Training {type(unwrapped(self.agreement.model)).__name__} with {type(settings.strategy).__name__} on "
            f"{sum(plan.samples):,} samples of {len(plan.able_clients):,} clients: "
            f"up to {sum(plan.steps):,} steps in {plan.rounds} rounds, on {ranks} × {kind}."
        )
        compared = compared | {"the digest of the data": clients.digest}
        started_summary = perf_counter()
        summary = run_summary(settings, clients) | {"bad_clients": [names[c] for c in sorted(self.backend.bad_clients)]}
        self.progress.seconds["prepare"] += perf_counter() - started_summary
        metadata = checkpoint_metadata(self.agreement, clients.dataset.simulated, clients.digest)
        recorder = Recorder(run, self.agreement, metadata, summary, self.backend.host.clients)
        counts = clients.label_counts().head(CLIENTS_IN_DETAIL)
        recorder.add_callbacks(settings, compared, counts, quiet, counts.index.tolist())
        if isinstance(self.backend, PrivateBackend):
            self.backend.ledger_path = run.ledger
        rank = partial(self._run_rank, recorder, compared, settings.threads)
        launch(rank, kind, devices, settings.threads, settings.timeout)

    def _run_rank(self, recorder: Recorder, compared: dict[str, Any], threads: int, fabric: Fabric) -> None:
        if outside_launch():
            self._join(fabric, compared)
        recorder.start_clock(self.progress)
        with pinned_threads(threads), torch.random.fork_rng([fabric.device] if fabric.device.type == "cuda" else []):
            with self.progress.timing("compile"):
                self._start_training(fabric)
            run_rounds(self.server, self.progress, recorder.callbacks if fabric.is_global_zero else [])
            with self.progress.timing("train"):
                own_models = self._own_models()
            with self.progress.timing("evaluate"):
                best = self.progress.state.best
                scores = final_scores(
                    lambda split, models: self.backend.predict(split, best, models),
                    self.clients,
                    self.agreement.setup.classes,
                    own_models,
                )
        if fabric.is_global_zero:
            if isinstance(self.backend, PrivateBackend):
                scores["privacy"] = self.backend.settings.summary(self.backend.spent(), self.agreement.description.kind)
            recorder.finish(self.progress, scores, {self.backend.names[c]: model for c, model in own_models.items()})

    def _start_training(self, fabric: Fabric) -> None:
        host, progress, plan = self.backend.host, self.progress, self.server.plan
        host.move_to(fabric.device)
        groups = math.ceil(max(map(len, plan.clients)) / progress.stack / fabric.world_size)
        replays = min(groups, _MAX_REPLAYS) if fabric.device.type == "cuda" else 0
        first = plan.clients[0][0]
        extras = host.clients[first].plain_task(self.server.train_request(first, progress.state, 1)).extras
        wanted = ExecutionMode(progress.stack, progress.compiled, replays, progress.products)
        host.trainer, mode = self.choice.build(host.model, host.data, wanted, extras, partial(gather, fabric))
        progress.stack, progress.compiled, progress.products = mode.stack, mode.compiled, mode.products
        self.backend.fabric, self.backend.stack = fabric, mode.stack

    def _own_models(self) -> dict[int, ModelState]:
        """The clients' own models of the best round, fine-tuned if the settings ask for that."""
        state = self.server.return_to_best(self.progress.state)
        request = Evaluate(Split.TEST, state.best, state.best_round)
        models = self.backend.own_models(request, self.server.models_by_client(state.best))
        updates = self.backend.finetune(self.server.finetune_requests(state, self.finetune))
        self.progress.steps += sum(update.steps for update in updates.values())
        return models | {client: update.state for client, update in updates.items() if update.finite}

    def _join(self, fabric: Fabric, compared: dict[str, Any]) -> None:
        """Ranks on other machines have read their own config and data. They go on from where rank 0 stands."""
        mine = pack_progress(self.progress, self.backend.host.clients) if leads() else {}
        (first, packed), *others = gather(fabric, (compared, mine))
        for rank, (theirs, _) in enumerate(others, 1):
            for key in (key for key in first | theirs if first.get(key) != theirs.get(key)):
                raise UserError(
                    f"On rank {rank}, {key} is {theirs.get(key)}, but on rank 0 it is {first.get(key)}. "
                    "Give every machine the same settings and data."
                )
        self.restore(packed)


def simulated_backend(settings: Config, clients: Clients) -> SimulatedBackend:
    host = Host(settings.build_clients(clients), settings.build_model, settings.local.class_balance)
    if settings.privacy.per_client:
        return ClientLevelBackend(host, settings.faults, settings.privacy, settings.participation)
    if settings.privacy.per_sample:
        return PrivateBackend(host, settings.faults, settings.privacy)
    return SimulatedBackend(host, settings.faults)


def run_summary(settings: Config, clients: Clients) -> dict[str, Any]:
    """The part of the metrics that no training changes."""
    counts = clients.label_counts(Split.TRAIN)
    counts = counts if len(counts) <= CLIENTS_IN_DETAIL else counts.sum().to_frame("all").T
    about: dict[str, Any] = {
        "name": settings.name,
        "simulated": clients.dataset.simulated,
        "simulated_added": clients.added,
        "dataset": dataset_summary(clients),
    }
    if settings.upload.compresses:
        about["upload"] = asdict(settings.upload)
    return about | {"training": counts.to_dict("index"), "audit": audit(clients)}


def require_same_data(run: RunFolder, checkpoint: dict[str, Any], digest: str) -> None:
    require(
        checkpoint["data"] == digest,
        f"Cannot resume {run.path}: the data have changed since it started. Restore them, or start a new run.",
    )
