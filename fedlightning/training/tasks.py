"""What a client is asked to do, and whoever does it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedlightning.dataset import Split
from fedlightning.strategies import ModelState, Update
from fedlightning.training import heartbeat
from fedlightning.training.placement import Group
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import LocalSettings


class PrivateSteps(NamedTuple):
    """Steps of DP-SGD that a client has paid for.

    Attributes:
        per_epoch: A step takes each sample with the chance of one in so many.
        mean_size: What the sum of their gradients is divided by.
        noise_multiplier: The noise's standard deviation, in units of `clip_norm`.
        public_samples: So many of the last samples are not clipped, and count with `public_weight`.
        step_scale: Multiplies the learning rate.
    """

    paid: int
    per_epoch: int
    mean_size: float
    noise_multiplier: float
    clip_norm: float
    public_samples: int = 0
    public_weight: float = 1.0
    step_scale: float = 1.0


class Task(NamedTuple):
    """A client's work in a round. `extras` are what the step adds to the gradient; all tasks have the same kinds."""

    samples: int
    settings: LocalSettings
    seed: int
    start: ModelState
    extras: Mapping[str, Tensor] = {}
    flips_labels: bool = False
    private: PrivateSteps | None = None

    @property
    def steps(self) -> int:
        if self.private:
            return min(self.private.paid, self.settings.epochs * self.private.per_epoch)
        return self.settings.steps(self.samples)


class Trainer(Protocol):
    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        """The updates of the groups' clients, each with a fresh optimiser."""


def training_samples(data: ResidentShards, group: Group, tasks: Sequence[Task], classes: int) -> tuple[Tensor, Tensor]:
    """The group's, one client after another."""
    mark_training(data, group)
    x, y = data.get(group, Split.TRAIN)
    if any(task.flips_labels for task in tasks):
        parts = zip(y.split([task.samples for task in tasks]), tasks, strict=True)
        y = torch.cat([(part + int(task.flips_labels)) % classes for part, task in parts])
    return x, y


def seed_global_generator(device: torch.device, seed: int) -> None:
    """For a model that draws its own random numbers."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed + 1)


def mark_training(data: ResidentShards, group: Group) -> None:
    names = ", ".join(repr(data.shards[client].name) for client in group)
    heartbeat.mark(f"training the client {names}", computing=True)
