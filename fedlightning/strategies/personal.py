"""Strategies that leave each client with a model of its own."""

import logging
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.classifier import Classifier, batch_norm_layers
from fedlightning.strategies.averaging import FedAvg
from fedlightning.strategies.drift import Scaffold
from fedlightning.strategies.strategy import ClientStep, Memory, ModelState, PersonalTraining, Update

log = logging.getLogger(__name__)


class FedBN(FedAvg):
    """FedAvg, but each client keeps its own batch norm layers, and is validated and tested with them (Li et al. 2021).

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
        layers = batch_norm_layers(model)
        return [*super().client_steps(model), *([KeepLayers.of(model, layers, "layers")] if layers else [])]


@dataclass
class FedPer(FedAvg):
    """FedAvg, but each client keeps its own last layers, and is judged with them (Arivazhagan et al. 2019).

    The global model has the mean of those layers. It serves the global test set, and a client that has not trained.

    Args:
        layers: How many layers with weights a client keeps, counted back from the model's output.
    """

    layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("layers")

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        count = len(_layers_as_called(model))
        require(
            self.layers < count,
            f"strategy.layers is {self.layers}, and the model has {count} with weights, so clients would share none. "
            "Keep fewer, or use the strategy Ditto.",
        )

    def client_steps(self, model: nn.Module) -> list[ClientStep]:
        return [*super().client_steps(model), KeepLayers.of(model, _layers_as_called(model)[-self.layers :], "head")]


@dataclass
class Ditto(FedAvg):
    """FedAvg, beside which each client trains a model of its own that is drawn to the global one (Li et al. 2021).

    Args:
        pull: λ in the own model's term λ/2 · ‖w − global w‖². With 0, each client learns alone.
    """

    pull: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_below(math.inf, "pull")

    def proximal(self) -> float:
        return super().proximal() or 0.0

    def client_steps(self, model: nn.Module) -> list[ClientStep]:
        return [*super().client_steps(model), TrainOwnModel(self.pull)]


@dataclass
class DittoScaffold(Ditto, Scaffold):
    """Ditto's own models, drawn to a global one that SCAFFOLD trains. They keep more of what the others know."""


@dataclass(frozen=True)
class KeepLayers(ClientStep):
    """The client keeps the weights under this mask, and the buffers of these names, under `key` in its memory."""

    weights: Tensor
    buffers: list[str]
    key: str
    personalises = True

    @classmethod
    def of(cls, model: nn.Module, layers: Sequence[nn.Module], key: str) -> "KeepLayers":
        kept = {id(value) for layer in layers for value in (*layer.parameters(False), *layer.buffers(False))}
        weights = torch.cat([torch.full([value.numel()], id(value) in kept) for value in model.parameters()])
        stored = model.state_dict()
        return cls(
            weights, [name for name, value in model.named_buffers() if id(value) in kept and name in stored], key
        )

    def own_model(self, shared: ModelState, memory: Memory) -> ModelState:
        if self.key not in memory:
            return shared
        buffers = {name: memory[f"{self.key}.{name}"] for name in self.buffers}
        return ModelState(shared.weights.masked_scatter(self.weights, memory[self.key]), shared.buffers | buffers)

    def after_training(self, update: Update, memory: Memory) -> tuple[Update, Memory]:
        buffers = {f"{self.key}.{name}": update.state.buffers[name] for name in self.buffers}
        return update, {**memory, self.key: update.state.weights[self.weights], **buffers}


@dataclass(frozen=True)
class TrainOwnModel(ClientStep):
    """The client trains the global model for the server, and then its own, which starts as the first global one."""

    pull: float
    personalises = True

    def own_model(self, shared: ModelState, memory: Memory) -> ModelState:
        if "own" not in memory:
            return shared
        return ModelState(memory["own"], {name: memory[f"own.{name}"] for name in shared.buffers})

    def start_model(self, shared: ModelState, memory: Memory) -> ModelState:
        return shared

    def personal_training(self, shared: ModelState, memory: Memory) -> PersonalTraining:
        return PersonalTraining(self.own_model(shared, memory), self.pull)

    def after_personal_training(self, trained: ModelState, memory: Memory) -> Memory:
        return {**memory, "own": trained.weights, **{f"own.{name}": value for name, value in trained.buffers.items()}}


def _layers_as_called(model: nn.Module) -> list[nn.Module]:
    """The layers with weights of a `Classifier`, in the order of their last use in `forward`."""
    probe, called = deepcopy(model).eval(), list[nn.Module]()
    originals = dict(zip(probe.modules(), model.modules(), strict=True))
    for layer in probe.modules():
        if any(weights.requires_grad for weights in layer.parameters(False)):
            layer.register_forward_hook(lambda done, *_: called.append(originals[done]))
    with torch.no_grad():
        probe(next(probe.parameters()).new_zeros(2, *cast(Classifier, model).shape))
    return list(dict.fromkeys(reversed(called)))[::-1]
