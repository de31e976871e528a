"""Local objectives that keep unlike clients from drifting apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedlightning.strategies.averaging import FedAvg, Uniform
from fedlightning.strategies.strategy import Aggregate, ClientStep, Memory, ModelState, Update


@dataclass
class FedProx(FedAvg):
    """FedAvg whose clients add μ/2 · ‖w − global w‖² to their loss (Li et al. 2020).

    Args:
        mu: The weight of that term.
    """

    mu: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_below(math.inf, "mu")

    def proximal(self) -> float:
        return self.mu


@dataclass
class Scaffold(Uniform):
    """Clients correct their gradients by the server's control variate less their own (Karimireddy et al. 2020).

    A client's variate is its mean gradient of the round. Under SGD that is the paper's option II, and it keeps its
    meaning under Adam, where the change of the weights does not.

    Args:
        server_learning_rate: The share of the clients' mean change that the weights move by.
    """

    server_learning_rate: float = 1.0
    clients: int = field(default=0, init=False, repr=False)
    shared: Tensor = field(init=False, repr=False)
    sums_suffice = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("server_learning_rate")

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        self.clients = clients
        self.shared = torch.zeros_like(nn.utils.parameters_to_vector(model.parameters()), dtype=torch.float64)

    def client_steps(self, model: nn.Module) -> list[ClientStep]:
        return [*super().client_steps(model), ControlVariate()]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"shared": self.shared}

    def correction(self, client: int) -> Tensor:
        return self.shared

    def message_bytes(self, state: ModelState) -> int:
        return super().message_bytes(state) + state.weights.nbytes

    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        for update in updates:
            if update.gradient is not None:
                self.shared = self.shared + update.gradient / self.clients
        return super().aggregate(current, previous, updates)

    def server_step(self, current: Tensor, combined: Tensor) -> Tensor:
        return current + self.server_learning_rate * (combined.double() - current)


class ControlVariate(ClientStep):
    """The client keeps its variate, and sends its change as the update's `gradient`."""

    def correction(self, sent: Tensor | None, memory: Memory) -> Tensor | None:
        return None if sent is None else sent - memory.get("variate", 0.0)

    def after_training(self, update: Update, memory: Memory) -> tuple[Update, Memory]:
        assert update.gradient is not None
        change = update.gradient.double() - memory.get("variate", 0.0)
        return update._replace(gradient=change), {**memory, "variate": update.gradient}
