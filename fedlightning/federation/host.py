"""The clients of one process, with the network, the device and the trainer that they use in turn."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fedlightning.datamodules.shard import tensors_together
from fedlightning.dataset import Split
from fedlightning.federation.agreement import BuildModel, set_up_model
from fedlightning.federation.client import Client
from fedlightning.federation.encoders import Encoder, encoder_from_state
from fedlightning.federation.messages import Describe, Evaluate, Request, Setup, Summarise, SummariseEncoded, Train
from fedlightning.models import Classifier
from fedlightning.models.metrics import Tally
from fedlightning.strategies import ModelState, Update
from fedlightning.training import heartbeat
from fedlightning.training.placement import Group
from fedlightning.training.private_trainer import PrivateTrainer
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import state_dict_of
from fedlightning.training.tasks import Task, Trainer

EVALUATION_BATCH_SIZE = 512


class Host:
    """A real site is a host of one client. Every rank of a simulation hosts all, and works for some in each round."""

    model: Classifier
    data: ResidentShards
    trainer: Trainer

    def __init__(self, clients: Sequence[Client], build_model: BuildModel, class_balance: float = 0.0) -> None:
        self.clients, self.build_model, self.class_balance = clients, build_model, class_balance
        self._loaded: ModelState | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank gets the model, but not what made it, which may be a lambda."""
        return vars(self) | {"build_model": None}

    def answer(self, number: int, request: Request) -> Any:
        """One client's answer to one request."""
        client = self.clients[number]
        match request:
            case Describe():
                return (client.privacy or client.shard).describe()
            case Summarise():
                return (client.privacy or client.shard).summarise(request)
            case Setup():
                return self.set_up(request)
            case SummariseEncoded() if client.privacy:
                return client.privacy.summarise_encoded(self.model)
            case SummariseEncoded():
                parts = (self.model.summarise(x, y) for x, y in client.shard.encoded_parts(Split.TRAIN))
                return reduce(torch.add, parts) if client.shard.size(Split.TRAIN) else None
            case Train():
                task = client.task(request)
                tasks = filter(None, [task, client.personal_task(request, task)])
                trained = [self.train([(number,)], {number: each}, request.learning_rate)[number] for each in tasks]
                return client.finish(request, *trained)
            case Evaluate() if client.privacy:
                return Tally.of(torch.zeros(0, len(self.model.classes)), torch.zeros(0, dtype=torch.int64), exact=False)
            case Evaluate():
                model = request.model
                if request.personal_round is not None:
                    model = client.own_model(model, request.personal_round)
                return Tally.of(*self.predict([number], Split(request.split), model), exact=False)

    def set_up(self, setup: Setup) -> None:
        encoder = encoder_from_state(setup.encoder)
        model = self.build_model(encoder.shape, setup.classes)
        if setup.model_counts is not None or type(model).summarise is Classifier.summarise:
            set_up_model(model, setup, self.class_balance)
        self.adopt(model, encoder, torch.device("cpu"))

    def adopt(self, model: Classifier, encoder: Encoder, device: torch.device) -> None:
        self.model = model
        for client in self.clients:
            client.shard.use(encoder, model.classes)
        self.move_to(device)

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)
        shards = [client.shard for client in self.clients]
        self.data, self._loaded = ResidentShards(shards, device, together=tensors_together), None

    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        self._loaded = None
        if any(task.private for task in tasks.values()) and not isinstance(self.trainer, PrivateTrainer):
            raise TypeError("A private task needs a PrivateTrainer.")
        return self.trainer.train(groups, tasks, rate)

    def load(self, state: ModelState) -> None:
        """Make the network ready to predict by these values."""
        if state is not self._loaded:
            self.model.load_state_dict(state_dict_of(self.model, state))
            self.model.eval()
            self._loaded = state

    @torch.no_grad()
    def predict(self, clients: Sequence[int], split: Split, state: ModelState) -> tuple[Tensor, Tensor]:
        """Logits and class indices of these clients' samples, one client after another."""
        self.load(state)
        return predictions(self.model, *self.data.get(clients, split), len(self.model.classes))


def predictions(network: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    logits = [x.new_zeros(0, classes)]
    for batch in filter(len, x.split(EVALUATION_BATCH_SIZE)):
        heartbeat.mark("evaluating", computing=True)
        logits.append(network(batch))
    return torch.cat(logits).cpu(), y.cpu()
