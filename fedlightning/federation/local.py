"""A client's training in one round."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedlightning.errors import require
from fedlightning.federation.step import Carry, Optimizer, Rates, Step, compile_step, make_step, read_state
from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState, Update, Workload

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 32  # gathered together: few calls, yet little enough to stay in the processor's cache
_MAX_GRAPHS = 1024  # all steps share one code object, and a sweep would pass torch's limit of 8 graphs for it


@dataclass(frozen=True)
class LocalSettings:
    """How a client trains. Each round starts a fresh optimiser.

    Args:
        epochs: Passes over the client's training samples in a round.
        batch_size: Samples in a step.
        optimizer: `adam`, or plain `sgd`.
        learning_rate: The optimiser's learning rate.
        weight_decay: The optimiser's L2 penalty.
        schedule: `constant`, or a learning rate that falls along half a `cosine` over the rounds.
        drop_last: Skip an epoch's short last batch, unless it is the only one. A few samples unsettle batch norm.
    """

    epochs: int = 5
    batch_size: int = 100
    optimizer: Optimizer = "adam"
    learning_rate: float = 0.005
    weight_decay: float = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    drop_last: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"local.{name} is {value}; it must be a number above 0.")
        require(0 <= self.weight_decay < math.inf, f"local.weight_decay is {self.weight_decay}; it must be 0 or more.")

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


class LocalTrainer:
    """Trains one client after another, on the device that holds the model."""

    def __init__(self, model: Classifier, settings: LocalSettings) -> None:
        self.model, self.settings = model, settings
        self.eager = make_step(model, settings.optimizer)
        self.compiled: Step | None = None
        self.compiled_size = settings.batch_size

    @torch.no_grad()
    def compile(self, size: int) -> str | None:
        """Switch to a compiled step for batches of this size if it builds and equals the eager one, or say why not."""
        self.model.train()
        state = read_state(self.model)
        rng = torch.Generator(state.weights.device).manual_seed(0)
        x = state.weights.new_empty(size, *self.model.shape).normal_(generator=rng)
        batch = next(self._batches(x, torch.arange(size, device=x.device) % len(self.model.classes), size, size, rng))
        arguments = Carry.start(state, len(self.model.loss_names)), batch, self._rates(self.settings.learning_rate, x)
        compiled, expected = compile_step(self.eager, x.device), self.eager(*arguments)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, accumulated_recompile_limit=_MAX_GRAPHS):
                found = compiled(*arguments)
        except Exception as error:  # whatever stops the compiler, the eager step still trains
            log.debug("Compiling failed", exc_info=True)
            return str(error).strip().partition("\n")[0]
        gradient_gap = (found.momentum - expected.momentum).norm() / expected.momentum.norm()
        if gradient_gap > 0.05 or not torch.allclose(found.loss_sums, expected.loss_sums, rtol=0.01, atol=0.01):
            return "its first step differs from the eager one"
        self.compiled, self.compiled_size = compiled, size
        return None

    @torch.no_grad()
    def train(
        self, start: ModelState, samples: tuple[Tensor, Tensor], rate: float, seed: int, work: Workload | None = None
    ) -> Update:
        self.model.train()
        x, y = samples
        settings = self.settings.under(work, len(y))
        rng, rates = torch.Generator(x.device).manual_seed(seed), self._rates(rate, x)
        carry, count = Carry.start(start.to(x.device), len(self.model.loss_names)), settings.epoch_size(len(y))
        for _ in range(settings.epochs):
            carry = carry._replace(loss_sums=torch.zeros_like(carry.loss_sums))
            for batch in self._batches(x, y, count, settings.batch_size, rng):
                fits = len(batch.y) == self.compiled_size
                carry = (self.compiled if self.compiled and fits else self.eager)(carry, batch, rates)
        losses = (carry.loss_sums / count).tolist()
        return Update(carry.state.to("cpu"), len(y), dict(zip(self.model.loss_names, losses, strict=True)))

    def _batches(self, x: Tensor, y: Tensor, count: int, size: int, rng: torch.Generator) -> Iterator[Batch]:
        """`count` shuffled samples. A short batch is padded under its mask if it can then take the compiled step."""
        padded = self.compiled and self.model.ignores_padding and size <= self.compiled_size
        order = torch.randperm(len(y), generator=rng, device=x.device)[:count]
        for rows in order.split(size * _BATCHES_AT_ONCE):
            noise = x.new_empty(len(rows), self.model.noise_width).uniform_(generator=rng)
            parts = [x.index_select(0, rows), y[rows], x.new_ones(len(rows)), noise]
            batches = (_padded(part, size, self.compiled_size) if padded else part.split(size) for part in parts)
            yield from map(Batch._make, zip(*batches, strict=True))

    def _rates(self, learning_rate: float, like: Tensor) -> Rates:
        return Rates(like.new_tensor(learning_rate), like.new_tensor(self.settings.weight_decay))


def _padded(values: Tensor, size: int, padded_size: int) -> tuple[Tensor, ...]:
    """Batches of `size` values, each followed by zeros up to `padded_size`."""
    if size == padded_size and len(values) % size == 0:
        return values.split(size)
    place = torch.arange(len(values), device=values.device)
    padded = values.new_zeros(math.ceil(len(values) / size) * padded_size, *values.shape[1:])
    return padded.index_copy_(0, place // size * padded_size + place % size, values).split(padded_size)
