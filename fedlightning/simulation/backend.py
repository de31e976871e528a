"""The simulation's backend. Every rank hosts all clients and runs a copy of the server; the ranks share the work."""

import platform
from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby
from time import perf_counter
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor

from fedlightning.dataset import Split
from fedlightning.federation.backend import Backend, Delivery, DeviceUse, Evaluation
from fedlightning.federation.host import EVALUATION_BATCH_SIZE, Host
from fedlightning.federation.messages import Evaluate, Request, Setup, Train
from fedlightning.models.metrics import Tally
from fedlightning.simulation.faults import Faults
from fedlightning.simulation.ranks import gather, spread
from fedlightning.strategies import ModelState, Update
from fedlightning.training import heartbeat
from fedlightning.training.placement import group, group_costs, place
from fedlightning.training.tasks import Task

CLIENTS_IN_DETAIL = 64  # with more, a round gives no client's AUC, which takes longer than its predictions


class SimulatedBackend(Backend):
    """`fabric` and `stack` are set when the ranks have started. `bad_clients` are those that `faults` makes bad."""

    fabric: Fabric

    def __init__(self, host: Host, faults: Faults | None = None) -> None:
        self.host, self.faults, self.stack = host, faults or Faults(), 1
        self.names = [client.shard.name for client in host.clients]
        self.bad_clients: frozenset[int] = frozenset()

    def ask(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Any]]:
        return ((client, self.host.answer(client, request)) for client, request in requests.items())

    def share(self, setup: Setup) -> None:
        self.classes = setup.classes
        self.host.set_up(setup)

    def train(self, requests: Mapping[int, Train]) -> Delivery:
        clients, tasks, stragglers = self.host.clients, dict[int, Task](), list[int]()
        for number, request in requests.items():
            client, bad = clients[number], number in self.bad_clients
            epochs = self.faults.epochs(request.local.epochs, client.seed, request.round, client.shard.key)
            if epochs:
                tasks[number] = self.faults.task(client.task(request), epochs, bad)
            if 0 < epochs < request.local.epochs:
                stragglers.append(number)
        self.before_training()
        updates, devices = self._train(tasks, requests)
        personal_tasks = {n: task for n in tasks if (task := clients[n].personal_task(requests[n], tasks[n]))}
        personal = self._train(personal_tasks, requests)[0] if personal_tasks else {}
        for number in self.bad_clients & updates.keys():
            updates[number] = self.faults.sent(updates[number], tasks[number].start, tasks[number].seed)
        heartbeat.mark("aggregating", computing=True)
        # Every rank finishes every client, so that a client's state is wherever it trains next.
        sent = {n: clients[n].finish(requests[n], update, personal.get(n)) for n, update in updates.items()}
        return Delivery.of(sent, requests)._replace(devices=devices, stragglers=stragglers)

    def before_training(self) -> None:
        """When the clients have made a round's tasks."""

    def finetune(self, requests: Mapping[int, Train]) -> dict[int, Update]:
        """Without faults."""
        tasks = {number: self.host.clients[number].task(request) for number, request in requests.items()}
        return self._train(tasks, requests)[0]

    def evaluate(self, request: Evaluate, models: Mapping[int, ModelState]) -> Evaluation:
        """With all predictions at hand, the AUC is exact."""
        logits, y = self.predict(request.split, request.model, self.own_models(request, models))
        return self.scores(logits, y, request.split, len(self.names) <= CLIENTS_IN_DETAIL)

    def tally(self, request: Evaluate, round_number: int) -> Tally:
        return Tally.of(*self.predict(request.split, request.model, {}), exact=False)

    def scores(self, logits: Tensor, y: Tensor, split: Split, each_auc: bool) -> Evaluation:
        sizes = self.host.data.sizes[split]
        each = Tally.of_each(logits, y, sizes, each_auc)
        return Evaluation.of(Tally.of(logits, y), dict(zip(self.names, each, strict=True)), self.classes)

    def own_models(self, request: Evaluate, models: Mapping[int, ModelState]) -> dict[int, ModelState]:
        """Of the clients whose model is not the global one."""
        found = dict(models)
        for number, client in enumerate(self.host.clients):
            if client.state.memory and request.personal_round is not None:
                found[number] = client.own_model(models.get(number, request.model), request.personal_round)
        return {number: model for number, model in found.items() if model is not request.model}

    def predict(self, split: Split, model: ModelState, own_models: Mapping[int, ModelState]) -> tuple[Tensor, Tensor]:
        """Logits and class indices of all clients' samples, one client after another, on every rank."""
        sizes = self.host.data.sizes[split]
        blocks = [[client] for client in range(len(sizes))]
        if not own_models:  # small clients share a batch; like the groups that train, these do not depend on the ranks
            starts = zip(accumulate(sizes, initial=0), range(len(sizes)), strict=False)
            shared = groupby(starts, lambda start: start[0] // EVALUATION_BATCH_SIZE)
            blocks = [[client for _, client in block] for _, block in shared]
        costs = {index: sum(sizes[client] for client in block) for index, block in enumerate(blocks)}
        parts = spread(self.fabric, costs, lambda i: self.host.predict(blocks[i], split, own_models.get(i, model)))
        logits, y = zip(*parts.values(), strict=True)
        return torch.cat(logits), torch.cat(y)

    def _train(
        self, tasks: Mapping[int, Task], requests: Mapping[int, Train]
    ) -> tuple[dict[int, Update], list[DeviceUse]]:
        fabric, steps = self.fabric, {client: task.steps for client, task in tasks.items()}
        groups = place(group_costs(group(steps, self.stack), steps), fabric.world_size)[fabric.global_rank]
        started = perf_counter()
        trained = self.host.train(groups, tasks, next(iter(requests.values())).learning_rate) if groups else {}
        heartbeat.mark("exchanging updates", computing=True)
        parts = gather(fabric, (trained, f"{platform.node()} {fabric.device}", perf_counter() - started))
        longest = max(busy for *_, busy in parts)
        devices = [
            DeviceUse(device, [self.names[client] for client in sorted(updates)], busy, longest - busy)
            for updates, device, busy in parts
        ]
        return {client: update for updates, *_ in parts for client, update in updates.items()}, devices
