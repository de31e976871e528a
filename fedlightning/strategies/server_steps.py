"""Optimisers on the server, which take the clients' combined change as a gradient."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from fedlightning.strategies.averaging import FedAvg

_ADAPTIVE_SHARE = 0.25  # of the length of the clients' change; at 0.5, FedAdagrad loses points on FL-RBTNet


@dataclass
class FedAvgM(FedAvg):
    """FedAvg with momentum on the server (Hsu et al. 2019).

    Args:
        server_learning_rate: The share of the momentum that the weights move by.
        server_momentum: The share of the momentum that is kept from round to round.
    """

    server_learning_rate: float = 1.0
    server_momentum: float = 0.5
    momentum: Tensor | float = field(default=0.0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("server_learning_rate")
        self.require_below(1, "server_momentum")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"momentum": self.momentum}

    def server_step(self, current: Tensor, combined: Tensor) -> Tensor:
        self.momentum = self.server_momentum * self.momentum + (combined.double() - current)
        return current + self.server_learning_rate * self.momentum


@dataclass
class FedAdagrad(FedAvg):
    """Adagrad on the server (Reddi et al. 2021, algorithm 2).

    Args:
        server_learning_rate: About the most that a weight moves in a round. With null, the server takes FedAvg's
            step, and from the second round on adds an adaptive one a quarter as long.
        tau: Is added to the root of the second moment. Changes well below it are not scaled up.
        beta_1: The decay of the first moment.
    """

    server_learning_rate: float | None = None
    tau: float = 1e-3
    beta_1: float = 0.0
    first: Tensor | float = field(default=0.0, init=False, repr=False)
    second: Tensor | float = field(default=0.0, init=False, repr=False)
    rounds: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_learning_rate is not None:
            self.require_positive("server_learning_rate")
        self.require_positive("tau")
        self.require_below(1, "beta_1")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first": self.first, "second": self.second, "rounds": self.rounds}

    def server_step(self, current: Tensor, combined: Tensor) -> Tensor:
        change = combined.double() - current
        self.first = self.beta_1 * self.first + (1 - self.beta_1) * change
        self.second, self.rounds = self._second_moment(change.square()), self.rounds + 1
        scale = self.second.sqrt() + self.tau
        if self.server_learning_rate is not None:
            return current + self._corrected(self.server_learning_rate) * self.first / scale
        if self.rounds == 1:  # one change is nothing to adapt to
            return combined
        # No fixed rate suits every model and amount of local work, so the clients' change sets the step's length.
        # The adaptive direction lags behind theirs in the first rounds, so it adds to their change.
        return combined + _ADAPTIVE_SHARE * change.norm() * normalize(self.first / scale, dim=0)

    def _second_moment(self, squares: Tensor) -> Tensor:
        return self.second + squares

    def _corrected(self, rate: float) -> float:
        """The rate after this round's bias correction."""
        return rate


@dataclass
class _Decaying(FedAdagrad):
    beta_1: float = 0.9
    beta_2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_below(1, "beta_2")


@dataclass
class FedAdam(_Decaying):
    """Adam on the server (Reddi et al. 2021), with Flower's bias correction.

    Args:
        server_learning_rate: About the most that a weight moves in a round. With null, the server takes FedAvg's
            step, and from the second round on adds an adaptive one a quarter as long.
        tau: Is added to the root of the second moment. Changes well below it are not scaled up.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second.
    """

    def _second_moment(self, squares: Tensor) -> Tensor:
        return self.beta_2 * self.second + (1 - self.beta_2) * squares

    def _corrected(self, rate: float) -> float:
        step = self.rounds + 1  # Flower counts one ahead of Adam
        return rate * math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)


@dataclass
class FedYogi(_Decaying):
    """Yogi on the server (Reddi et al. 2021): its second moment moves by the change's size, not by its own.

    Args:
        server_learning_rate: About the most that a weight moves in the first round. With null, the server takes
            FedAvg's step, and from the second round on adds an adaptive one a quarter as long.
        tau: Is added to the root of the second moment. Changes well below it are not scaled up.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second.
    """

    def _second_moment(self, squares: Tensor) -> Tensor:
        return self.second - (1 - self.beta_2) * squares * (self.second - squares).sign()
