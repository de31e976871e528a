"""How a client trains in a round."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from fedlightning.errors import require
from fedlightning.strategies import Workload
from fedlightning.training.step import Optimizer, Precision


@dataclass(frozen=True)
class LocalSettings:
    """How a client trains. Each round starts a fresh optimiser.

    Args:
        epochs: Passes over the client's training samples in a round.
        batch_size: Samples in a step.
        optimizer: `adam`, `adamw`, or plain `sgd`.
        learning_rate: The optimiser's learning rate.
        weight_decay: The optimiser's L2 penalty, which `adamw` applies to the weights directly.
        schedule: `constant`, or a learning rate that falls along half a `cosine` over the rounds.
        drop_last: Skip an epoch's short last batch, unless it is the only one. A few samples unsettle batch norm.
        precision: With `bfloat16`, products in training take that type. Weights and evaluation stay in float32.
        clip_norm: Scale a gradient that is longer than this down to it.
        class_balance: Weigh a class's loss by its share of all training samples to the power of minus this:
            0 weighs samples equally, 1 weighs classes equally.
    """

    epochs: int = 5
    batch_size: int = 100
    optimizer: Optimizer = "adam"
    learning_rate: float = 0.005
    weight_decay: float = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    drop_last: bool = False
    precision: Precision = "float32"
    clip_norm: float | None = None
    class_balance: float = 0.0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "clip_norm"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"local.{name} is {value}; it must be a number above 0.")
        require(0 <= self.weight_decay < math.inf, f"local.weight_decay is {self.weight_decay}; it must be 0 or more.")
        require(0 <= self.class_balance <= 1, f"local.class_balance is {self.class_balance}; give 0 to 1.")

    def under(self, workload: Workload | None, samples: int) -> "LocalSettings":
        """The settings of a client with so many samples, where the strategy sets its workload."""
        if workload is None:
            return self
        return replace(self, epochs=workload.epochs, batch_size=max(1, samples // workload.steps))

    def epoch_size(self, samples: int) -> int:
        return samples - samples % self.batch_size if self.drop_last and samples > self.batch_size else samples

    def steps(self, samples: int) -> int:
        return self.epochs * math.ceil(self.epoch_size(samples) / self.batch_size)

    def rate(self, round_number: int, rounds: int) -> float:
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (round_number - 1) / rounds)) / 2


@dataclass(frozen=True)
class Finetune:
    """After the last round, each client trains the best round's model on alone, and is tested with what it gets.

    Args:
        epochs: For so many epochs. With 0, none does.
        learning_rate: With null, `local.learning_rate`.
    """

    epochs: int = 0
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        require(self.epochs >= 0, f"finetune.epochs is {self.epochs}; it must be 0 or more.")
        rate = self.learning_rate
        require(rate is None or 0 < rate < math.inf, f"finetune.learning_rate is {rate}; give a number above 0.")
