"""FedBN (Li et al. 2021): each client keeps its batch norm layers."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlightning.models.classifier import batch_norm_layers
from fedlightning.strategies.averaging import FedAvg
from fedlightning.strategies.strategy import ClientStep, Memory, ModelState, Update

log = logging.getLogger(__name__)


class FedBN(FedAvg):
    """FedAvg, but each client keeps its own batch norm layers, and is validated and tested with them.

    The global model has the mean of those layers. It serves the global test set, and a client that has not trained.
    """

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        layers = batch_norm_layers(model)
        self.kept_bytes = sum(value.nbytes for layer in layers for value in layer.state_dict().values())
        if not layers:
            log.warning(
                "The model has no batch norm, so FedBN equals FedAvg. --finetune.epochs personalises any model."
            )

    def message_bytes(self, state: ModelState) -> int:
        return super().message_bytes(state) - self.kept_bytes

    def client_steps(self, model: nn.Module) -> list[ClientStep]:
        kept = {id(value) for layer in batch_norm_layers(model) for value in (*layer.parameters(), *layer.buffers())}
        weights = torch.cat([torch.full([value.numel()], id(value) in kept) for value in model.parameters()])
        buffers = [name for name, value in model.named_buffers() if id(value) in kept]
        return [*super().client_steps(model), *([KeepLayers(weights, buffers)] if kept else [])]


@dataclass(frozen=True)
class KeepLayers(ClientStep):
    """The client keeps the weights under this mask, and the buffers of these names."""

    weights: Tensor
    buffers: list[str]
    personalises = True

    def own_model(self, shared: ModelState, memory: Memory) -> ModelState:
        if "layers" not in memory:
            return shared
        buffers = {name: memory[f"layers.{name}"] for name in self.buffers}
        return ModelState(shared.weights.masked_scatter(self.weights, memory["layers"]), shared.buffers | buffers)

    def after_training(self, update: Update, memory: Memory) -> tuple[Update, Memory]:
        buffers = {f"layers.{name}": update.state.buffers[name] for name in self.buffers}
        return update, {**memory, "layers": update.state.weights[self.weights], **buffers}
