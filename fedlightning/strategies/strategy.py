"""What the server sees of a round, and what a strategy makes of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class ModelState(NamedTuple):
    """A model's values: all trainable weights as one vector, and its stored buffers by name."""

    weights: Tensor
    buffers: dict[str, Tensor]

    def to(self, device: torch.device | str) -> "ModelState":
        return ModelState(self.weights.to(device), {name: value.to(device) for name, value in self.buffers.items()})


class Update(NamedTuple):
    """What a client sends after training: its model, sample count, last epoch's mean losses, and optimiser steps."""

    state: ModelState
    samples: int
    losses: dict[str, float]
    steps: int = 0

    @property
    def finite(self) -> bool:
        tensors = [self.state.weights, *self.state.buffers.values()]
        return all(map(math.isfinite, self.losses.values())) and all(bool(t.isfinite().all()) for t in tensors)


class Workload(NamedTuple):
    """A client's work in a round, in place of the `local` settings: epochs, each cut into about so many steps."""

    epochs: int
    steps: int


class Aggregate(NamedTuple):
    """The next global model, and named figures to log, each with a value per update."""

    state: ModelState
    figures: dict[str, Tensor]


class Strategy(ABC):
    """A way to run the server. It keeps no state of its own: every rank runs a copy, and a resume makes a new one."""

    def choose(self, clients: Sequence[int], participation: float, rng: np.random.Generator) -> list[int]:
        """⌊participation · clients⌋ clients, at least one, drawn uniformly."""
        count = max(1, math.floor(round(participation * len(clients), 9)))  # 0.29 · 100 is 28.999…
        return sorted(rng.choice(clients, count, replace=False).tolist())

    def assign(self, chosen: Sequence[int], scores: Mapping[int, dict[str, Any]]) -> Mapping[int, Workload | None]:
        """Which of the chosen clients train, and how much; None stands for the `local` settings.

        `scores` are each one's validation scores of the global model, and empty before the first round. A client
        that is left out sends the global model back, as an update of no samples.
        """
        return dict.fromkeys(chosen)

    @abstractmethod
    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        """Combine finite updates, given in client order. They started from `current`, which followed `previous`."""


def weighted_mean(current: ModelState, updates: Sequence[Update], weights: Tensor) -> Aggregate:
    """The mean of the updates' weights and buffers, summed in float64 in client order. Integer buffers are rounded."""
    shares = weights.double() / weights.double().sum()

    def mean(start: Tensor, values: list[Tensor]) -> Tensor:
        # Summing changes, not values, leaves whatever no client changed exactly as it is.
        origin = start.double()
        total = origin.clone()
        for share, value in zip(shares.tolist(), values, strict=True):
            total += share * (value.double() - origin)
        return (total if start.is_floating_point() else total.round()).to(start.dtype)

    buffers = {name: mean(start, [u.state.buffers[name] for u in updates]) for name, start in current.buffers.items()}
    state = ModelState(mean(current.weights, [update.state.weights for update in updates]), buffers)
    return Aggregate(state, {"share": shares})
