"""FLAD (Doriguzzi-Corin and Siracusa 2024): the clients that the global model serves worst train, and train longest."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

import numpy as np

from fedlightning.errors import require
from fedlightning.strategies.averaging import Uniform
from fedlightning.strategies.strategy import Workload


class FLAD(Uniform):
    """Train the clients whose validation F1 is at or below the mean, then average all clients equally.

    It takes the place of `participation`, `local.epochs` and `local.batch_size`.

    Args:
        epochs: The fewest and the most epochs of a client in a round.
        steps: The fewest and the most steps that an epoch is cut into.
    """

    def __init__(self, epochs: tuple[int, int] = (1, 5), steps: tuple[int, int] = (10, 1000)) -> None:
        for name, (low, high) in {"epochs": epochs, "steps": steps}.items():
            require(1 <= low < high, f"strategy.{name} is [{low}, {high}]; it must rise, from 1 or more.")
        self.epochs, self.steps = epochs, steps

    def choose(self, clients: Sequence[int], participation: float, rng: np.random.Generator) -> list[int]:
        return list(clients)

    def assign(self, chosen: Sequence[int], scores: Mapping[int, dict[str, Any]]) -> Mapping[int, Workload]:
        # A client without attacks has no F1, and is judged by its accuracy.
        known = {c: s["accuracy" if s["recall"] is None else "f1"] for c, s in scores.items() if s["samples"]}
        f1 = {client: known.get(client, min(known.values(), default=0.0)) for client in chosen}
        average = mean(f1.values())  # exact, so that equal scores all lie at it
        behind = {client: score for client, score in f1.items() if score <= average}
        best, worst = max(behind.values()), min(behind.values())

        def amount(score: float, low: int, high: int) -> int:
            if best == worst:
                return high
            most = max(low + 1, math.ceil(high * (1 - worst)))
            return math.floor(low + (most - low) * ((best - score) / (best - worst)))

        return {c: Workload(amount(score, *self.epochs), amount(score, *self.steps)) for c, score in behind.items()}
