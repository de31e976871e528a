"""A client: one shard of samples, and state that lasts over the rounds. It sees nothing of any other client."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fedlightning.datamodules.shard import ClientShard
from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.federation.messages import Train
from fedlightning.federation.privacy import Privacy
from fedlightning.federation.uploads import CompressedUpdate, UploadSettings, compress
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.strategies import ClientStep, ModelState, Update
from fedlightning.strategies.strategy import Memory
from fedlightning.training.step import make_extras
from fedlightning.training.tasks import Task


class ClientState(NamedTuple):
    """What the client's steps remember: since `trained_round`, and as of an earlier best round."""

    memory: Memory
    trained_round: int
    best_memory: Memory

    def memory_at(self, round_number: int) -> Memory:
        """For the present round or the best one."""
        return self.memory if self.trained_round <= round_number else self.best_memory


@dataclass
class Client:
    """Training has two halves, `task` and `finish`, so that a host can train several clients' tasks as one stack."""

    shard: ClientShard
    seed: int
    steps: Sequence[ClientStep] = ()
    state: ClientState = field(default_factory=lambda: ClientState({}, 0, {}))
    privacy: Privacy | None = None
    upload: UploadSettings = field(default_factory=UploadSettings)

    def task(self, request: Train) -> Task:
        """Under privacy, this pays for it."""
        task = self.plain_task(request)
        if self.privacy and self.privacy.settings.per_sample:
            return task._replace(private=self.privacy.pay_for(request))
        return task

    def plain_task(self, request: Train) -> Task:
        """Fine-tuning goes without the strategy's terms. They stay as zeros, as the compiled step expects them."""
        start, proximal, correction = request.model, request.proximal, request.correction
        memory = self.state.memory_at(request.round or request.best_round)
        for step in self.steps:
            start = step.start_model(start, memory) if request.round else step.own_model(start, memory)
            correction = step.correction(correction, self.state.memory)
        extras = make_extras(start.weights, proximal, request.local.clip_norm, correction)
        if request.round == 0:
            extras |= {name: extras[name] * 0 for name in ("proximal", "correction") if name in extras}
        seed = torch_seed(self.seed, Purpose.LOCAL_TRAINING, request.round, self.shard.key)
        return Task(self.shard.size(Split.TRAIN), request.local, seed, start, extras)

    def personal_task(self, request: Train, task: Task) -> Task | None:
        """The same work again for a model that stays here, if the strategy asks for that."""
        for step in self.steps if request.round else ():
            if personal := step.personal_training(request.model, self.state.memory):
                require(not self.privacy, "A private client trains no second model, which would need its own budget.")
                correction = task.extras["correction"] * 0 if "correction" in task.extras else None
                extras = make_extras(request.model.weights, personal.proximal, task.settings.clip_norm, correction)
                seed = torch_seed(self.seed, Purpose.PERSONAL_TRAINING, request.round, self.shard.key)
                return task._replace(seed=seed, start=personal.start, extras={**task.extras, **extras})
        return None

    def finish(self, request: Train, update: Update, personal: Update | None = None) -> Update | CompressedUpdate:
        """Remember what the strategy's steps want to, and give what is sent. A failed update changes no state."""
        if self.privacy:
            update = update._replace(samples=int(self.privacy.class_counts().sum()), losses={}, logged={})
            if not update.steps and update.gradient is not None:  # the budget is spent: its variate stays as it is
                return update._replace(gradient=torch.zeros_like(update.gradient))
        if not (self.steps or self.upload.compresses) or not update.finite:
            return update
        memory = self.state.memory
        best = self.state.memory_at(request.best_round) if any(step.personalises for step in self.steps) else {}
        for step in self.steps:
            update, memory = step.after_training(update, memory)
            if personal and personal.finite:
                memory = step.after_personal_training(personal.state, memory)
        sent: Update | CompressedUpdate = update
        if self.upload.compresses:
            sent, memory = compress(update, request.model, memory, self.upload)
        self.state = ClientState(memory, request.round, best)
        return sent

    def own_model(self, model: ModelState, round_number: int) -> ModelState:
        """The given model itself, unless the strategy personalises it."""
        for step in self.steps:
            model = step.own_model(model, self.state.memory_at(round_number))
        return model
