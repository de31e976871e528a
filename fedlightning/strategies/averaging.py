"""Means with fixed weights."""

from collections.abc import Sequence

import torch

from fedlightning.strategies.strategy import Aggregate, ModelState, Strategy, Update, weighted_mean


class FedAvg(Strategy):
    """Weigh each client by its number of training samples."""

    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        return weighted_mean(current, updates, torch.tensor([update.samples for update in updates]))


class Uniform(Strategy):
    """Weigh all clients equally: the control for dynamic weights."""

    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        return weighted_mean(current, updates, torch.ones(len(updates)))
