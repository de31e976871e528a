"""FedBN (Li et al. 2021): each client keeps its batch norm layers."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedlightning.strategies.averaging import FedAvg
from fedlightning.strategies.strategy import Aggregate, ModelState, Update

log = logging.getLogger(__name__)


class FedBN(FedAvg):
    """FedAvg, but each client keeps its own batch norm layers, and is validated and tested with them.

    The global model has the mean of those layers. It serves the global test set, and a client that has not trained.
    """

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        layers = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        own = {id(value) for layer in layers for value in (*layer.parameters(), *layer.buffers())}
        self.own_weights = torch.cat([torch.full([value.numel()], id(value) in own) for value in model.parameters()])
        self.own_buffers = [name for name, value in model.named_buffers() if id(value) in own]
        self.kept: dict[int, tuple[Tensor, dict[str, Tensor]]] = {}
        if not own:
            log.warning(
                "The model has no batch norm, so FedBN equals FedAvg. --finetune.epochs personalises any model."
            )

    def own_state(self, client: int, shared: ModelState) -> ModelState:
        if client not in self.kept or not (self.own_buffers or self.own_weights.any()):
            return shared
        weights, buffers = self.kept[client]
        return ModelState(shared.weights.masked_scatter(self.own_weights, weights), shared.buffers | buffers)

    def message_bytes(self, state: ModelState) -> int:
        return super().message_bytes(state) - ModelState(*self._own_part(state)).nbytes

    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        self.kept |= {update.client: self._own_part(update.state) for update in updates if update.samples}
        return super().aggregate(current, previous, updates)

    def _own_part(self, state: ModelState) -> tuple[Tensor, dict[str, Tensor]]:
        return state.weights[self.own_weights], {name: state.buffers[name] for name in self.own_buffers}
