"""FedDynST's aggregation, equations 1 to 3."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from fedlightning.strategies.averaging import FedAvg
from fedlightning.strategies.drift import Scaffold
from fedlightning.strategies.strategy import Aggregate, ModelState, Update, Weighing, weighted_mean

log = logging.getLogger(__name__)


@dataclass
class DynamicWeights(FedAvg):
    """Weigh each client by its agreement with the global model (A) and by how low its loss is (L).

    Args:
        compare: Take equation 1's cosine between `weights`, or between the `differences` that the client and the
            last round made.
        loss: The loss that equation 2 ranks by. The total can be negative, and then ranks the worse client first.
    """

    compare: Literal["weights", "differences"] = "weights"
    loss: Literal["cross_entropy", "total"] = "cross_entropy"
    sums_suffice = weighs_by_loss = True

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        if self.loss not in (names := getattr(model, "loss_names", [self.loss])):
            log.info("The model has no loss called %s, so dynamic weights rank by its first, %s.", self.loss, names[0])

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        agreement = torch.stack([self._agreement(update.state, current, previous) for update in updates])
        losses = torch.tensor([self.ranked_loss(update) for update in updates], dtype=torch.float64).abs()
        standing = _standing(losses, float(losses.sum()), len(losses))
        quality = _quality(agreement, standing)
        state, figures = weighted_mean(current, updates, quality)
        return Aggregate(state, {"A": agreement, "L": standing, "Q": quality} | figures)

    def client_weight(self, update: Update, weighing: Weighing) -> float:
        loss = torch.tensor(abs(self.ranked_loss(update)), dtype=torch.float64)
        agreement = self._agreement(update.state, weighing.current, weighing.previous)
        return float(_quality(agreement, _standing(loss, weighing.loss_sum, weighing.clients)))

    def ranked_loss(self, update: Update) -> float:
        return update.losses.get(self.loss, super().ranked_loss(update))

    def _agreement(self, client: ModelState, current: ModelState, previous: ModelState) -> Tensor:
        """Equation 1. It is 1 where the global model gives no direction, as its difference in the first round."""
        local, shared = client.weights.double(), current.weights.double()
        if self.compare == "differences":
            local, shared = local - shared, shared - previous.weights.double()
        return 0.5 + 0.5 * torch.cosine_similarity(local, shared, 0) if shared.any() else shared.new_ones(())


@dataclass
class DynamicScaffold(DynamicWeights, Scaffold):
    """FedDynST's dynamic weights, on updates that SCAFFOLD has kept from drifting apart."""


def _standing(losses: Tensor, loss_sum: float, clients: int) -> Tensor:
    """Equation 2. A lone client gets 1, and losses that are all zero count as equal."""
    if clients == 1:
        return torch.ones_like(losses)
    return 1 - losses / torch.full_like(losses, loss_sum) if loss_sum else torch.full_like(losses, 1 - 1 / clients)


def _quality(agreement: Tensor, standing: Tensor) -> Tensor:
    return 0.5 * agreement + 0.5 * standing  # equation 3
