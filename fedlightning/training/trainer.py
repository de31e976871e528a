"""A rank's share of a round's local training."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from fedlightning.models import Batch, Classifier
from fedlightning.strategies import Update
from fedlightning.training.batches import Batches, Lane
from fedlightning.training.modes import STEPS_AT_ONCE, Steps
from fedlightning.training.placement import Group, group_costs, place
from fedlightning.training.replay import Replay
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import Carry, Rates, Step, mean_gradient
from fedlightning.training.tasks import Task, mark_training, seed_global_generator, training_samples


@dataclass(frozen=True)
class LocalTrainer:
    """Trains groups of clients on the device that holds the model: in turn or, on a GPU, several at once."""

    model: Classifier
    steps: Steps
    data: ResidentShards

    @torch.no_grad()
    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        self.model.train()
        ended = dict[Group, Carry]()
        runners = self.steps.fast or [self.steps.eager]
        queues = place(group_costs(groups, {client: task.steps for client, task in tasks.items()}), len(runners))

        def work(queue: list[Group], runner: Step) -> Iterator[bool]:
            for group in queue:
                carry = yield from self._train_group(group, [tasks[client] for client in group], rate, runner)
                ended[group] = carry.like([value.clone() for value in carry.flat()])

        self._synchronise()
        turns = deque((work(queue, runner), runner) for queue, runner in zip(queues, runners, strict=True))
        while turns:  # a GPU works through what a runner has launched while the others take their turns
            job, runner = turns.popleft()
            with runner.stream if isinstance(runner, Replay) else nullcontext():
                if next(job, False):
                    turns.append((job, runner))
        self._synchronise()
        return {u.client: u for group, carry in ended.items() for u in self._updates(carry, group, tasks)}

    def _train_group(self, group: Group, tasks: list[Task], rate: float, runner: Step) -> Generator[bool, None, Carry]:
        """Pauses after every few steps. Nothing here waits for the device once the samples are on it."""
        stack, device = self.steps.mode.stack, self.data.device
        seed_global_generator(device, tasks[0].seed)
        samples, carry = training_samples(self.data, group, tasks, len(self.model.classes)), self._fresh(tasks)
        lanes = [
            Lane(
                size, local.epoch_size(size), local.batch_size, local.epochs, torch.Generator(device).manual_seed(seed)
            )
            for size, local, seed, *_ in tasks
        ]
        size = lanes[0].batch_size
        padded = bool(self.steps.fast) and self.steps.pads and size <= self.steps.width
        width = self.steps.width if padded else size
        if width != self.steps.width:
            runner = self.steps.eager
        batches = Batches(samples, lanes, stack, width)
        rates = Rates(*(carry.steps.new_full((), value) for value in (rate, tasks[0].settings.weight_decay)))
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
                mark_training(self.data, group)
        return carry

    def _fresh(self, tasks: list[Task]) -> Carry:
        """On the device. Idle lanes of a stack repeat its last client."""
        stack, losses = self.steps.mode.stack, len(self.model.loss_names)
        alike = not tasks[0].extras and all(task.start is tasks[0].start for task in tasks)
        lanes = [Carry.start(task.start, losses, task.extras) for task in (tasks[:1] if alike else tasks)]
        columns = zip(*(lane.flat() for lane in lanes), strict=True)
        moved = ([value.to(self.data.device, non_blocking=True) for value in column] for column in columns)
        return lanes[0].like(
            [torch.stack(row + row[-1:] * (stack - len(row))) if stack > 1 else row[0] for row in moved]
        )

    def _updates(self, carry: Carry, group: Group, tasks: Mapping[int, Task]) -> Iterator[Update]:
        values = [(value if self.steps.mode.stack > 1 else value[None]).cpu() for value in carry.flat()]
        for client, *lane_values in zip(group, *values, strict=False):  # the last stack may have idle lanes
            task, lane = tasks[client], carry.like(lane_values)
            means, steps = (lane.loss_sums / task.settings.epoch_size(task.samples)).tolist(), int(lane.steps)
            losses = dict(zip(self.model.loss_names, means, strict=True))
            yield Update(lane.state, task.samples, losses, steps, client, mean_gradient(lane.extras, steps))

    def _synchronise(self) -> None:
        if self.data.device.type == "cuda":
            torch.cuda.synchronize(self.data.device)
