"""An epoch's batches, for one client or for a stack of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fedlightning.models import Batch


@dataclass(frozen=True)
class Lane:
    """A client's place in a stack. Each of its `epochs` takes `count` of its `samples`, `batch_size` at a time."""

    samples: int
    count: int
    batch_size: int
    epochs: int
    rng: torch.Generator

    @property
    def steps(self) -> int:
        return math.ceil(self.count / self.batch_size)


class Batches:
    """Lays the lanes' shuffled samples out as [steps, stack, width]. Places that stay empty are masked.

    `samples` are those of all lanes, one after another. With a `stack` of 1, the batches have no such axis.
    """

    def __init__(self, samples: tuple[Tensor, Tensor], lanes: Sequence[Lane], stack: int, width: int) -> None:
        (self.x, self.y), self.lanes = samples, lanes
        self.starts = list(accumulate((lane.samples for lane in lanes), initial=0))
        self.shape = (stack, width) if stack > 1 else (width,)
        steps = max(lane.steps for lane in lanes)
        self.rows = self.y.new_zeros(steps, stack, width)
        self.mask = self.x.new_zeros(steps, stack, width)
        self.places = []
        for index, lane in enumerate(lanes):
            order = torch.arange(lane.count, device=self.x.device)
            self.places.append(order // lane.batch_size * (stack * width) + order % lane.batch_size + index * width)
            self.mask.view(-1).index_fill_(0, self.places[-1], 1)
            self.rows[:, index].fill_(self.starts[index])  # padding from another client could spread its infinities

    def restart(self, sums: Tensor, number: int) -> Tensor:
        """Sums [stack, …] at the start of an epoch: zero, but for the lanes that have had their last."""
        fresh = torch.zeros_like(sums)
        for index, lane in enumerate(self.lanes):
            if number >= lane.epochs:
                fresh[index] = sums[index]
        return fresh

    def epoch(self, number: int, steps_at_once: int, noise_width: int) -> Iterator[Batch]:
        """Several steps' batches at a time, along a first axis. Epochs count from 0, and come in order."""
        running = [index for index, lane in enumerate(self.lanes) if number < lane.epochs]
        for index, lane in enumerate(self.lanes):
            if index in running:
                order = torch.randperm(lane.samples, generator=lane.rng, device=self.x.device)
                self.rows.put_(self.places[index], order[: lane.count] + self.starts[index])
            elif number == lane.epochs:
                self.mask[:, index].zero_()
        for first in range(0, max(self.lanes[index].steps for index in running), steps_at_once):
            rows, mask = self.rows[first : first + steps_at_once].flatten(), self.mask[first : first + steps_at_once]
            noise = self.x.new_zeros(len(rows), noise_width)
            for index in running if noise_width else ():
                lane = self.lanes[index]
                places = self.places[index][first * lane.batch_size : (first + steps_at_once) * lane.batch_size]
                drawn = self.x.new_empty(len(places), noise_width).uniform_(generator=lane.rng)
                noise.index_copy_(0, places - first * mask[0].numel(), drawn)
            parts = self.x.index_select(0, rows), self.y.index_select(0, rows), mask.flatten(), noise
            yield Batch(*(part.view(len(mask), *self.shape, *part.shape[1:]) for part in parts))
