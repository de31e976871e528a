"""Means with fixed weights, and the two halves of a round that the other strategies replace."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedlightning.errors import require
from fedlightning.strategies.strategy import Aggregate, ModelState, Strategy, Update, Weighing, weighted_mean


class FedAvg(Strategy):
    """Weigh each client by its number of training samples.

    A subclass replaces `combine`, `server_step` or the local objective. Those that replace different ones compose:
    `class RobustAdam(FedAdam, Median)`.
    """

    sums_suffice = True

    def __post_init__(self) -> None:
        """Checks the settings of a subclass that is a dataclass."""

    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        (weights, buffers), figures = self.combine(current, previous, updates)
        return Aggregate(ModelState(self.server_step(current.weights, weights).to(weights.dtype), buffers), figures)

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        """The one model that stands for the updates."""
        return weighted_mean(current, updates, torch.tensor([update.samples for update in updates]))

    def server_step(self, current: Tensor, combined: Tensor) -> Tensor:
        """The next weights. Buffers take no such step, which could make a running variance negative."""
        return combined

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            require(0 < value < math.inf, f"strategy.{name} is {value}; it must be a number above 0.")

    def require_below(self, limit: float, *names: str) -> None:
        for name in names:
            value, most = getattr(self, name), f" and below {limit}" if limit < math.inf else ""
            require(0 <= value < limit, f"strategy.{name} is {value}; it must be at least 0{most}.")


class Uniform(FedAvg):
    """Weigh all clients equally: the control for dynamic weights."""

    sums_suffice = True

    def client_weight(self, update: Update, weighing: Weighing) -> float:
        return 1.0

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        return weighted_mean(current, updates, torch.ones(len(updates)))
