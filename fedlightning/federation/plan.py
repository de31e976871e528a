"""Who trains in which round. It follows from the seed, and is drawn before the first."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedlightning.seeds import Purpose, generator
from fedlightning.strategies import Strategy
from fedlightning.training.settings import LocalSettings

_STEPS_WORTH_TRACING, _STEPS_WORTH_COMPILING = 500, 5000


@dataclass(frozen=True)
class Plan:
    """The run's work.

    Attributes:
        samples: Each client's training samples.
        clients: Each round's clients, from round 1.
        steps: Each round's optimiser steps. A strategy that sets workloads may take fewer.
        batch_size: What the step is compiled for.
        sets_workloads: Whether the strategy gives clients their own epochs and batch sizes.
    """

    samples: Sequence[int]
    clients: list[list[int]]
    steps: list[int]
    batch_size: int
    sets_workloads: bool = False

    @classmethod
    def draw(
        cls,
        samples: Sequence[int],
        strategy: Strategy,
        local: LocalSettings,
        rounds: int,
        participation: float,
        seed: int,
    ) -> "Plan":
        able = _with_samples(samples)
        draws = [generator(seed, Purpose.CLIENT_DRAW, number) for number in range(1, rounds + 1)]
        clients = [strategy.choose(able, participation, rng) for rng in draws]
        workloads = [strategy.assign(chosen, {}) for chosen in clients]
        steps = [sum(local.under(work, samples[c]).steps(samples[c]) for c, work in each.items()) for each in workloads]
        set_sizes = [local.under(work, samples[client]).batch_size for client, work in workloads[0].items() if work]
        # Rounded up, the size is the same for runs with slightly other clients, which then share a compiled step.
        batch_size = -(-max(set_sizes) // 8) * 8 if set_sizes else local.batch_size
        return cls(samples, clients, steps, batch_size, bool(set_sizes))

    @property
    def rounds(self) -> int:
        return len(self.clients)

    @property
    def able_clients(self) -> list[int]:
        return _with_samples(self.samples)

    def repays_tracing(self, stack: int = 1) -> bool:
        return sum(self.steps) >= _STEPS_WORTH_TRACING * stack

    def repays_compiling(self, stack: int = 1) -> bool:
        return sum(self.steps) >= _STEPS_WORTH_COMPILING * stack


def _with_samples(samples: Sequence[int]) -> list[int]:
    return [client for client, count in enumerate(samples) if count]
