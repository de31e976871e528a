"""A rank's share of a round's local training."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedlightning.dataset import Split
from fedlightning.federation.batches import Batches, Lane
from fedlightning.federation.local import LocalSettings
from fedlightning.federation.paths import STEPS_AT_ONCE, Steps
from fedlightning.federation.placement import Group, group_costs, place
from fedlightning.federation.replay import Replay
from fedlightning.federation.shards import ResidentShards
from fedlightning.federation.step import Carry, Rates, Step
from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState, Update


class Task(NamedTuple):
    """A client's work in a round."""

    samples: int
    settings: LocalSettings
    seed: int

    @property
    def steps(self) -> int:
        return self.settings.steps(self.samples)


@dataclass(frozen=True)
class LocalTrainer:
    """Trains groups of clients on the device that holds the model: in turn or, on a GPU, several at once."""

    model: Classifier
    steps: Steps
    data: ResidentShards

    @torch.no_grad()
    def train(
        self, start: ModelState, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float
    ) -> dict[int, Update]:
        """The updates of the groups' clients, each from `start` with a fresh optimiser."""
        self.model.train()
        fresh, ended = Carry.start(start.to(self.data.device), len(self.model.loss_names)), dict[Group, Carry]()
        runners = self.steps.fast or [self.steps.eager]
        queues = place(group_costs(groups, {client: task.steps for client, task in tasks.items()}), len(runners))

        def work(queue: list[Group], runner: Step) -> Iterator[bool]:
            for group in queue:
                carry = yield from self._train_group(fresh, group, [tasks[client] for client in group], rate, runner)
                ended[group] = carry.like([value.clone() for value in carry.flat()])

        self._synchronise()
        turns = deque((work(queue, runner), runner) for queue, runner in zip(queues, runners, strict=True))
        while turns:  # a GPU works through what a runner has launched while the others take their turns
            job, runner = turns.popleft()
            with runner.stream if isinstance(runner, Replay) else nullcontext():
                if next(job, False):
                    turns.append((job, runner))
        self._synchronise()
        return {
            client: update
            for group, carry in ended.items()
            for client, update in zip(group, self._updates(carry, [tasks[client] for client in group]), strict=True)
        }

    def _train_group(
        self, carry: Carry, group: Group, tasks: list[Task], rate: float, runner: Step
    ) -> Generator[bool, None, Carry]:
        """Pauses after every few steps. Nothing here waits for the device once the samples are on it."""
        samples, stack, device = self.data.get(group, Split.TRAIN), self.steps.path.stack, self.data.device
        lanes = [
            Lane(
                size, local.epoch_size(size), local.batch_size, local.epochs, torch.Generator(device).manual_seed(seed)
            )
            for size, local, seed in tasks
        ]
        own = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        own.manual_seed(tasks[0].seed + 1)  # for a model that draws its own random numbers
        size = lanes[0].batch_size
        padded = bool(self.steps.fast) and self.model.ignores_padding and size <= self.steps.width
        width = self.steps.width if padded else size
        if width != self.steps.width:
            runner = self.steps.eager
        batches = Batches(samples, lanes, stack, width)
        rates = Rates(*(carry.steps.new_full((), value) for value in (rate, tasks[0].settings.weight_decay)))
        carry = carry.stacked(stack) if stack > 1 else carry
        at_once = STEPS_AT_ONCE if device.type == "cuda" else max(1, STEPS_AT_ONCE // stack)

        for epoch in range(max(lane.epochs for lane in lanes)):
            carry, left = carry._replace(loss_sums=batches.restart(carry.loss_sums, epoch)), lanes[0].count
            for chunk in batches.epoch(epoch, at_once, self.model.noise_width):
                whole = len(chunk.y) if padded else min(len(chunk.y), left // size)
                left -= whole * size
                if whole == len(chunk.y):
                    carry = runner(carry, chunk, rates)
                else:  # the epoch's short last batch
                    carry = runner(carry, Batch(*(part[:whole] for part in chunk)), rates)
                    carry = self.steps.eager(carry, Batch(*(part[whole:, :left] for part in chunk)), rates)
                yield True
        return carry

    def _updates(self, carry: Carry, tasks: list[Task]) -> Iterator[Update]:
        values = [(value if self.steps.path.stack > 1 else value[None]).cpu() for value in carry.flat()]
        for task, *own in zip(tasks, *values, strict=False):  # the last stack may have idle lanes
            lane = carry.like(own)
            losses = (lane.loss_sums / task.settings.epoch_size(task.samples)).tolist()
            yield Update(
                lane.state, task.samples, dict(zip(self.model.loss_names, losses, strict=True)), int(lane.steps)
            )

    def _synchronise(self) -> None:
        if self.data.device.type == "cuda":
            torch.cuda.synchronize(self.data.device)
