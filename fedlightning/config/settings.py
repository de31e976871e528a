"""A run's settings."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from lightning import LightningModule
from lightning.fabric.loggers import Logger
from lightning.pytorch.callbacks import Callback as TrainerCallback

from fedlightning.config.benign_only import require_fit_for_benign_only, require_fitting_model
from fedlightning.config.privacy import (
    privacy_of_clients,
    public_additions,
    require_compatible,
    require_compatible_steps,
)
from fedlightning.datamodules.clients import Clients, samples_of_site
from fedlightning.datamodules.controls import Control
from fedlightning.datamodules.partitioners import Partitioner
from fedlightning.datamodules.sources import Table
from fedlightning.datamodules.splits import SplitSettings
from fedlightning.datamodules.splitter import Draws
from fedlightning.dataset import Dataset, Source
from fedlightning.errors import require
from fedlightning.federation.agreement import Agreement
from fedlightning.federation.backend import Backend
from fedlightning.federation.client import Client
from fedlightning.federation.plan import Plan
from fedlightning.federation.privacy import PrivacySettings
from fedlightning.federation.progress import Callback, Progress
from fedlightning.federation.server import BestBy, Server, ServerState
from fedlightning.federation.uploads import UploadSettings
from fedlightning.models import Autoencoder, Classifier
from fedlightning.models.lightning_module import as_classifier
from fedlightning.models.references import ReferenceName
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.simulation.faults import Faults
from fedlightning.simulation.ranks import Accelerator
from fedlightning.strategies import Strategy
from fedlightning.tables.encoding import TableEncoding
from fedlightning.training.private_trainer import replace_batch_norm
from fedlightning.training.products import fastest_products
from fedlightning.training.settings import Finetune, LocalSettings
from fedlightning.training.step import read_state

_MAX_PROCESSES = 1024
MAX_ROUNDS = 100_000


@dataclass(frozen=True)
class Config:
    """A run's settings.

    Args:
        data: The source of samples. `--data.help NAME` lists a source's settings.
        model: The model. `--model.help NAME` lists its settings.
        strategy: How the clients' updates combine. `--strategy.help NAME` lists its settings.
        partition: How samples are dealt to clients. With null, the source's own clients stand.
        split: Which samples train, validate and test.
        encoding: How table rows become numbers.
        local: How a client trains.
        finetune: Clients train the final model on, each for itself.
        privacy: Differential privacy for all that leaves a client.
        upload: How clients compress their updates.
        faults: Simulated clients that drop out, lag or do harm.
        control: Pool the clients, train one alone, or keep a client or an attack type unseen.
        reference: Fit this scikit-learn model to the pooled training samples, in place of the federation.
        site: Take the data as those of this one client. If they have a client of this name, leave out the others.
        name: Runs go to logs/NAME/version_N.
        seed: Draws the sample, the split, the first weights, each round's clients and their batches.
        draws: A client's split and seeds follow from its name. With by_position, they follow from its place among all
            clients, as in runs of format 1.
        rounds: Rounds of training.
        patience: End the run when this many rounds have not raised the score of `best_by`.
        participation: The share of the clients that trains in a round.
        best_by: The validation score that picks the best round: the mean of the clients' balanced accuracies or
            F1, or the accuracy or F1 of their samples pooled. An autoencoder's is benign_error: the lowest threshold.
        accelerator: With auto, GPUs if there are any.
        devices: GPUs or CPU processes. With auto, as many as there are and a round can use.
        threads: Threads in each process. Results on a CPU depend on this, and not on devices.
        compile: Compile the training step. With auto, for runs of 5,000 steps or more; a CPU only traces it from 500.
        stack: How many clients take their steps as one. With auto, several where a round has many small ones.
        timeout: End the run when a rank has made no progress for so many seconds, or for 15 while it should compute
            but sleeps. With null, as under a debugger, never.
        callbacks: Your own callbacks, which rank 0 calls; or a Lightning Trainer's, for each client's training.
        loggers: Lightning loggers, which get the curves that TensorBoard does.
    """

    data: Source
    model: Callable[[Sequence[int], Sequence[str]], LightningModule]
    strategy: Strategy
    partition: Partitioner | None = None
    split: SplitSettings = field(default_factory=SplitSettings)
    encoding: TableEncoding = field(default_factory=TableEncoding)
    local: LocalSettings = field(default_factory=LocalSettings)
    finetune: Finetune = field(default_factory=Finetune)
    privacy: PrivacySettings = field(default_factory=PrivacySettings)
    upload: UploadSettings = field(default_factory=UploadSettings)
    faults: Faults = field(default_factory=Faults)
    control: Control = field(default_factory=Control)
    reference: ReferenceName | None = None
    site: str | None = None
    name: str = "run"
    seed: int = 0
    draws: Draws = "by_name"
    rounds: int = 20
    patience: int | None = None
    participation: float = 1.0
    best_by: BestBy = "client_balanced_accuracy"
    accelerator: Accelerator = "auto"
    devices: int | Literal["auto"] = "auto"
    threads: int = 1
    compile: bool | Literal["auto"] = "auto"
    stack: int | Literal["auto"] = "auto"
    timeout: float | None = 600.0
    callbacks: list[Callback | TrainerCallback] = field(default_factory=list)
    loggers: list[Logger] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.site is not None:
            self.data.only_client = self.site
        plain = self.name.strip(" .") and not re.search(r"[/\\\x00-\x1f]", self.name)
        require(bool(plain), f"name is {self.name!r}; it must be a plain folder name.")
        require(self.seed >= 0, f"seed is {self.seed}; it must be 0 or more.")
        require(1 <= self.rounds <= MAX_ROUNDS, f"rounds is {self.rounds}; it must be 1 or more, up to {MAX_ROUNDS:,}.")
        require(self.timeout is None or self.timeout > 0, f"timeout is {self.timeout}; give seconds above 0, or null.")
        require(
            not self.faults.stragglers or self.local.epochs > 1, "faults.stragglers needs local.epochs of 2 or more."
        )
        require(
            isinstance(self.strategy, Strategy), "strategy must be an instance of a fedlightning.strategies.Strategy."
        )
        for callback in self.callbacks:
            require(
                isinstance(callback, Callback | TrainerCallback),
                f"{type(callback).__name__} is neither a fedlightning.callbacks.Callback nor a Lightning Trainer's.",
            )
        require(
            self.patience is None or self.patience >= 1, f"patience is {self.patience}; it must be 1 or more, or null."
        )
        require(0 < self.participation <= 1, f"participation is {self.participation}; it must be above 0, up to 1.")
        for name, count in {"devices": self.devices, "threads": self.threads, "stack": self.stack}.items():
            fits = count == "auto" or 1 <= int(count) <= _MAX_PROCESSES
            require(fits, f"{name} is {count}; it must lie between 1 and {_MAX_PROCESSES}.")
        require_fit_for_benign_only(self)
        if self.split.benign_only:
            object.__setattr__(self, "encoding", replace(self.encoding, novelties=True))
        if isinstance(self.data, Table):
            two_classes = self.split.benign_only or self.control.unseen_attack is not None
            object.__setattr__(self, "data", self.data.adapted(self.split.by != "random", two_classes))
        if self.privacy.epsilon:
            require_compatible(self)
            if isinstance(self.data, Table):
                object.__setattr__(self, "data", self.data.without_guesses())

    def build_model(self, shape: Sequence[int], classes: Sequence[str]) -> Classifier:
        """With its first weights, on the CPU."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch_seed(self.seed, Purpose.INITIAL_WEIGHTS))
            model = as_classifier(self.model(shape, classes), shape, classes).cpu()
        require_fitting_model(self, model)
        if self.privacy.epsilon:
            replace_batch_norm(model)
        require(
            (model.shape, model.classes) == (tuple(shape), tuple(classes)),
            f"The model is for {list(model.shape)} and {model.classes}; the data have {list(shape)} and {classes}.",
        )
        return model

    def start_server(self, backend: Backend, agreement: Agreement) -> tuple[Server, Progress]:
        """The server of these clients, before its first round."""
        strategy, state = deepcopy(self.strategy), read_state(agreement.model)
        participation = 1.0 if self.privacy.per_client else self.participation  # the backend draws them in secret
        plan = Plan.draw(agreement.samples, strategy, self.local, self.rounds, participation, self.seed)
        strategy.prepare(agreement.model, len(plan.able_clients), min(map(len, plan.clients)))
        if self.privacy.epsilon:
            require_compatible_steps(self, strategy.client_steps(agreement.model))
        progress = Progress(ServerState(state, state, state), compiled=False)
        self.choose_mode(progress, plan)
        rate = agreement.model.false_positive_rate if isinstance(agreement.model, Autoencoder) else None
        return Server(backend, strategy, plan, self.local, self.best_by, self.patience, rate), progress

    def choose_mode(self, progress: Progress, plan: Plan) -> None:
        """Set whether a step of `progress.stack` clients is compiled, traced or neither."""
        progress.compiled = plan.repays_compiling(progress.stack) if self.compile == "auto" else self.compile
        traced = progress.compiled or (self.compile == "auto" and plan.repays_tracing(progress.stack))
        progress.products = fastest_products() if traced else None

    @property
    def trainer_callbacks(self) -> list[TrainerCallback]:
        return [callback for callback in self.callbacks if isinstance(callback, TrainerCallback)]

    def of_site(self, dataset: Dataset) -> Dataset:
        return dataset if self.site is None else samples_of_site(dataset, self.site)

    def deal(self, dataset: Dataset) -> Clients:
        private = bool(self.privacy.epsilon)
        added = public_additions(self.data, self.seed) if private else self.data.additions(self.seed)
        dataset, added = self.of_site(dataset), added and self.of_site(added)
        split = replace(self.split, independent=True) if private else self.split
        return Clients.deal(dataset, split, self.partition, self.seed, self.control, added, self.draws)

    def build_clients(self, clients: Clients) -> list[Client]:
        shards = clients.shards(self.local.batch_size)
        privacies = privacy_of_clients(self, clients, shards) if self.privacy.epsilon else [None] * len(shards)
        return [
            Client(shard, self.seed, privacy=privacy, upload=self.upload)
            for shard, privacy in zip(shards, privacies, strict=True)
        ]
