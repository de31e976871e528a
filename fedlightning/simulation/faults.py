"""Simulated faults of clients. They follow from the seed, so that all strategies of a study meet the same ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from fedlightning.errors import require
from fedlightning.seeds import Purpose, generator
from fedlightning.strategies import ModelState, Update
from fedlightning.training.tasks import Task


@dataclass(frozen=True)
class Faults:
    """Simulated faults of clients.

    Args:
        dropout: The chance that a chosen client sends no update in a round.
        stragglers: The chance that it trains for fewer epochs: any number from 1, with equal chances.
        bad_clients: The share of the clients that is bad throughout the run, to the nearest client.
        behaviour: A bad client takes each label for the next class (`flip_labels`), reverses its change of the weights
            (`flip_signs`), adds normal `noise` to it, or trains as all do (`none`).
        scale: The reversed change's size, or the noise's, as a multiple of the true change's.
        reported_loss: The loss that a bad client reports. With null, its true one.
    """

    dropout: float = 0.0
    stragglers: float = 0.0
    bad_clients: float = 0.0
    behaviour: Literal["flip_labels", "flip_signs", "noise", "none"] = "flip_labels"
    scale: float = 1.0
    reported_loss: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.dropout < 1, f"faults.dropout is {self.dropout}; it must be at least 0 and below 1.")
        for name in ("stragglers", "bad_clients"):
            require(0 <= getattr(self, name) <= 1, f"faults.{name} is {getattr(self, name)}; give a share from 0 to 1.")
        require(0 < self.scale < math.inf, f"faults.scale is {self.scale}; it must be a number above 0.")
        require(math.isfinite(self.reported_loss or 0), "faults.reported_loss must be a finite number, or null.")

    def bad(self, clients: Sequence[int], seed: int) -> frozenset[int]:
        """A larger share keeps the bad clients of a smaller one."""
        count = math.floor(self.bad_clients * len(clients) + 0.5)
        require(
            count > 0 or not self.bad_clients,
            f"faults.bad_clients is {self.bad_clients}, which is none of {len(clients)} clients. Raise it, or give 0.",
        )
        return frozenset(generator(seed, Purpose.FAULTS).permutation(clients)[:count].tolist())

    def epochs(self, planned: int, seed: int, round_number: int, client: int) -> int:
        """The epochs that the client gets done; 0 if it drops out."""
        if not self.dropout and not self.stragglers:
            return planned
        drops, lags, share = generator(seed, Purpose.FAULTS, round_number, client).random(3)
        if drops < self.dropout:
            return 0
        return 1 + int(share * (planned - 1)) if lags < self.stragglers else planned

    def task(self, task: Task, epochs: int, bad: bool) -> Task:
        """What a client makes of its task."""
        settings = task.settings if epochs == task.settings.epochs else replace(task.settings, epochs=epochs)
        return task._replace(settings=settings, flips_labels=bad and self.behaviour == "flip_labels")

    def sent(self, update: Update, start: ModelState, seed: int) -> Update:
        """What a bad client makes of its update."""
        weights, gradient, losses = update.state.weights, update.gradient, update.losses
        change = weights - start.weights
        if self.behaviour == "flip_signs":
            weights, gradient = (
                start.weights - self.scale * change,
                None if gradient is None else -self.scale * gradient,
            )
        elif self.behaviour == "noise":
            noise = torch.empty_like(change).normal_(generator=torch.Generator().manual_seed(seed + 2))
            weights = weights + self.scale * change.square().mean().sqrt() * noise
        if self.reported_loss is not None:
            losses = dict.fromkeys(losses, self.reported_loss)
        return update._replace(state=update.state._replace(weights=weights), gradient=gradient, losses=losses)
