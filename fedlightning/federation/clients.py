"""The clients' half of a round: their tasks, trained across the ranks, and the updates that reach the server."""

import logging
import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from time import perf_counter

from lightning.fabric import Fabric

from fedlightning.dataset import Split
from fedlightning.federation.evaluation import Evaluation
from fedlightning.federation.records import DeviceUse, Plan, Progress
from fedlightning.models import Classifier
from fedlightning.models.foreign import Foreign
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.simulation import watchdog
from fedlightning.simulation.exchange import gather
from fedlightning.simulation.faults import Faults
from fedlightning.strategies import ModelState, Strategy, Update
from fedlightning.training.modes import Path, build_steps
from fedlightning.training.placement import group, group_costs, place
from fedlightning.training.plain import PlainTrainer
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import Finetune, LocalSettings
from fedlightning.training.step import make_extras
from fedlightning.training.tasks import Task, Trainer
from fedlightning.training.trainer import LocalTrainer

log = logging.getLogger(__name__)

_MAX_REPLAYS = 8  # a GPU has as many queues of work, by default


@dataclass
class ClientWork:
    """Every rank holds one, and gets every client's update."""

    fabric: Fabric
    data: ResidentShards
    model: Classifier
    strategy: Strategy
    local: LocalSettings
    faults: Faults
    plan: Plan
    progress: Progress
    seed: int

    def __post_init__(self) -> None:
        watchdog.mark("compiling the training step")
        self.trainer = PlainTrainer(self.model, self.data) if isinstance(self.model, Foreign) else self._fastest()

    def next_round(self, validation: Evaluation) -> tuple[dict[int, Update], list[DeviceUse], list[int]]:
        """The updates that arrive, in client order; where they were trained; and which clients straggled."""
        number, current, chosen = self.progress.round + 1, self.progress.current, self.plan.clients[self.progress.round]
        watchdog.mark("assigning the clients' work", round_number=number)
        scores = {client: validation.clients[self.data.shards[client].name] for client in chosen if number > 1}
        assigned, tasks, stragglers = self.strategy.assign(chosen, scores), {}, list[int]()
        for client, work in assigned.items():
            local = self.local.under(work, self.data.sizes[Split.TRAIN][client])
            if epochs := self.faults.epochs(local.epochs, self.seed, number, client):
                if epochs < local.epochs:
                    local = replace(local, epochs=epochs)
                    stragglers.append(client)
                flips = client in self.plan.bad and self.faults.behaviour == "flip_labels"
                tasks[client] = self._task(client, local, number, current)._replace(flips_labels=flips)

        updates, devices = self._train(tasks, self.local.rate(number, self.plan.rounds))
        for client in self.plan.bad & updates.keys():
            updates[client] = self.faults.sent(updates[client], tasks[client].start, tasks[client].seed)
        updates |= {client: Update(current, 0, {}, client=client) for client in chosen if client not in assigned}
        return dict(sorted(updates.items())), devices, stragglers

    def finetune(self, settings: Finetune, shared: ModelState) -> dict[int, ModelState]:
        """Each client's model after it has trained on alone, without the strategy's terms and without faults."""
        local, tasks = replace(self.local, epochs=settings.epochs), {}
        for client in (client for client, size in enumerate(self.data.sizes[Split.TRAIN]) if size):
            task = self._task(client, local, 0, shared)  # no round has that number
            off = {name: task.extras[name] * 0 for name in ("proximal", "correction") if name in task.extras}
            tasks[client] = task._replace(extras={**task.extras, **off})
        updates = self._train(tasks, settings.learning_rate or local.learning_rate)[0]
        return {client: update.state for client, update in updates.items() if update.finite}

    def _task(self, client: int, local: LocalSettings, round_number: int, shared: ModelState) -> Task:
        start, strategy = self.strategy.own_state(client, shared), self.strategy
        extras = make_extras(start.weights, strategy.proximal(), local.clip_norm, strategy.correction(client))
        seed = torch_seed(self.seed, Purpose.LOCAL_TRAINING, round_number, client)
        return Task(self.data.sizes[Split.TRAIN][client], local, seed, start, extras)

    def _train(self, tasks: Mapping[int, Task], rate: float) -> tuple[dict[int, Update], list[DeviceUse]]:
        fabric, steps = self.fabric, {client: task.steps for client, task in tasks.items()}
        mine = place(group_costs(group(steps, self.progress.stack), steps), fabric.world_size)[fabric.global_rank]
        started = perf_counter()
        own = self.trainer.train(mine, tasks, rate)
        watchdog.mark("exchanging updates", computing=True)
        parts = gather(fabric, (own, f"{platform.node()} {fabric.device}", perf_counter() - started))
        longest, shards = max(busy for *_, busy in parts), self.data.shards
        devices = [
            DeviceUse(device, [shards[c].name for c in sorted(own)], busy, longest - busy)
            for own, device, busy in parts
        ]
        updates = {client: update for own, *_ in parts for client, update in own.items()}
        self.progress.steps += sum(update.steps for update in updates.values())
        return updates, devices

    def _fastest(self) -> Trainer:
        """The path that the run has chosen, as far as it works here. A GPU also replays the step."""
        fabric, progress = self.fabric, self.progress
        groups = math.ceil(max(map(len, self.plan.clients)) / progress.stack / fabric.world_size)
        wanted = Path(progress.stack, progress.compiled, min(groups, _MAX_REPLAYS) * (fabric.device.type == "cuda"))
        extras = self._task(self.plan.clients[0][0], self.local, 0, progress.current).extras
        steps = build_steps(fabric, self.model, self.local, wanted, self.plan.batch_size, extras)
        progress.stack, progress.compiled, _ = steps.path
        if fabric.is_global_zero:
            log.info("The step is %s.", steps.path)
        return LocalTrainer(self.model, steps, self.data)
