"""A client's training in one round."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedlightning.errors import require
from fedlightning.federation.step import Carry, Rates, Step, compile_step, make_step, read_state
from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState, Update

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 32  # gathered together: few calls, yet little enough to stay in the processor's cache


@dataclass(frozen=True)
class LocalSettings:
    """How a client trains. Each round starts a fresh Adam.

    Args:
        epochs: Passes over the client's training samples in a round.
        batch_size: Samples in a step.
        learning_rate: Adam's learning rate.
        weight_decay: Adam's L2 penalty.
        schedule: `constant`, or a learning rate that falls along half a `cosine` over the rounds.
        drop_last: Skip an epoch's short last batch, unless it is the only one. A few samples unsettle batch norm.
    """

    epochs: int = 5
    batch_size: int = 100
    learning_rate: float = 0.005
    weight_decay: float = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    drop_last: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"local.{name} is {value}; it must be a number above 0.")
        require(0 <= self.weight_decay < math.inf, f"local.weight_decay is {self.weight_decay}; it must be 0 or more.")

    def epoch_size(self, samples: int) -> int:
        return samples - samples % self.batch_size if self.drop_last and samples > self.batch_size else samples

    def steps(self, samples: int) -> int:
        return self.epochs * math.ceil(self.epoch_size(samples) / self.batch_size)

    def rate(self, round_number: int, rounds: int) -> float:
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (round_number - 1) / rounds)) / 2


class LocalTrainer:
    """Trains one client after another, on the device that holds the model."""

    def __init__(self, model: Classifier, settings: LocalSettings) -> None:
        self.model, self.settings = model, settings
        self.eager = make_step(model)
        self.compiled: Step | None = None

    @torch.no_grad()
    def compile(self) -> str | None:
        """Switch to the compiled step if it builds and computes the eager step's losses; otherwise say why not."""
        self.model.train()
        state, size = read_state(self.model), self.settings.batch_size
        rng = torch.Generator(state.weights.device).manual_seed(0)
        x = state.weights.new_empty(size, *self.model.shape).normal_(generator=rng)
        batch = next(self._batches(x, torch.arange(size, device=x.device) % len(self.model.classes), rng))
        arguments = Carry.start(state, len(self.model.loss_names)), batch, self._rates(self.settings.learning_rate, x)
        compiled, expected = compile_step(self.eager, x.device), self.eager(*arguments)
        try:
            found = compiled(*arguments)
        except Exception as error:  # whatever stops the compiler, the eager step still trains
            log.debug("Compiling failed", exc_info=True)
            return str(error).strip().partition("\n")[0]
        gradient_gap = (found.momentum - expected.momentum).norm() / expected.momentum.norm()
        if gradient_gap > 0.05 or not torch.allclose(found.loss_sums, expected.loss_sums, rtol=0.01, atol=0.01):
            return "its first step differs from the eager one"
        self.compiled = compiled
        return None

    @torch.no_grad()
    def train(self, start: ModelState, samples: tuple[Tensor, Tensor], rate: float, seed: int) -> Update:
        self.model.train()
        x, y = samples
        rng, rates = torch.Generator(x.device).manual_seed(seed), self._rates(rate, x)
        carry = Carry.start(start.to(x.device), len(self.model.loss_names))
        for _ in range(self.settings.epochs):
            carry = carry._replace(loss_sums=torch.zeros_like(carry.loss_sums))
            for batch in self._batches(x, y, rng):
                full = len(batch.y) == self.settings.batch_size
                carry = (self.compiled if self.compiled and full else self.eager)(carry, batch, rates)
        losses = (carry.loss_sums / self.settings.epoch_size(len(y))).tolist()
        return Update(carry.state.to("cpu"), len(y), dict(zip(self.model.loss_names, losses, strict=True)))

    def _batches(self, x: Tensor, y: Tensor, rng: torch.Generator) -> Iterator[Batch]:
        """One shuffled epoch. A short last batch is padded under its mask where that lets it take the compiled step."""
        size = self.settings.batch_size
        padding = -len(y) % size if self.compiled and self.model.ignores_padding else 0
        order = torch.randperm(len(y), generator=rng, device=x.device)[: self.settings.epoch_size(len(y))]
        for rows in order.split(size * _BATCHES_AT_ONCE):
            noise = x.new_empty(len(rows), self.model.noise_width).uniform_(generator=rng)
            parts = [x.index_select(0, rows), y[rows], x.new_ones(len(rows)), noise]
            if padding and len(rows) % size:
                parts = [torch.cat([part, part.new_zeros(padding, *part.shape[1:])]) for part in parts]
            yield from map(Batch._make, zip(*(part.split(size) for part in parts), strict=True))

    def _rates(self, learning_rate: float, like: Tensor) -> Rates:
        return Rates(like.new_tensor(learning_rate), like.new_tensor(self.settings.weight_decay))
