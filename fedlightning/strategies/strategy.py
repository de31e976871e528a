"""What the server sees of a round, and what a strategy makes of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Memory = Mapping[str, Tensor]  # what a client remembers from round to round


class ModelState(NamedTuple):
    """A model's values: all trainable weights as one vector, and its stored buffers by name."""

    weights: Tensor
    buffers: dict[str, Tensor]

    def to(self, device: torch.device | str) -> "ModelState":
        return ModelState(self.weights.to(device), {name: value.to(device) for name, value in self.buffers.items()})

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + sum(value.nbytes for value in self.buffers.values())


class Update(NamedTuple):
    """What a client sends after training: its model, sample count, last epoch's mean losses, and optimiser steps."""

    state: ModelState
    samples: int
    losses: dict[str, float]
    steps: int = 0
    client: int = -1
    gradient: Tensor | None = None  # its mean over the steps, if the strategy corrects it
    logged: Mapping[str, float] = {}  # what a LightningModule gave to `self.log`

    @property
    def finite(self) -> bool:
        tensors = [
            self.state.weights,
            *self.state.buffers.values(),
            *([] if self.gradient is None else [self.gradient]),
        ]
        return all(map(math.isfinite, self.losses.values())) and all(bool(t.isfinite().all()) for t in tensors)


class Workload(NamedTuple):
    """A client's work in a round, in place of the `local` settings: epochs, each cut into about so many steps."""

    epochs: int
    steps: int


class Aggregate(NamedTuple):
    """The next global model, and named figures to log, each with a value per update."""

    state: ModelState
    figures: dict[str, Tensor]


class PersonalTraining(NamedTuple):
    """A second training in a round, of a model that stays with the client.

    It begins at `start`, and adds proximal/2 · ‖w − global w‖² to its loss.
    """

    start: ModelState
    proximal: float


class Validation(NamedTuple):
    """A model's scores on all clients' validation samples pooled, and on each client's, by its number."""

    pooled: dict[str, Any]
    clients: dict[int, dict[str, Any]]


class Weighing(NamedTuple):
    """What a client knows as it weighs its own update, under secure aggregation.

    `loss_sum` and `clients` are of the round's finite updates, if the strategy `weighs_by_loss`.
    """

    current: ModelState
    previous: ModelState
    all_samples: int
    loss_sum: float
    clients: int


class ClientStep:
    """A strategy's part on the client. It holds no state: each client gives it its own `memory`."""

    personalises = False  # whether `own_model` gives another model than the shared one

    def own_model(self, shared: ModelState, memory: Memory) -> ModelState:
        """The model that the client is judged by, and fine-tunes."""
        return shared

    def start_model(self, shared: ModelState, memory: Memory) -> ModelState:
        """The model that the client trains into its update."""
        return self.own_model(shared, memory)

    def correction(self, sent: Tensor | None, memory: Memory) -> Tensor | None:
        """What the client adds to each gradient, given what the server sent for that."""
        return sent

    def after_training(self, update: Update, memory: Memory) -> tuple[Update, Memory]:
        """What the client sends, and its next memory."""
        return update, memory

    def personal_training(self, shared: ModelState, memory: Memory) -> PersonalTraining | None:
        """If this gives one, the strategy's `proximal` must give a number, so that one step serves both trainings."""
        return None

    def after_personal_training(self, trained: ModelState, memory: Memory) -> Memory:
        """The client's next memory."""
        return memory


class Strategy(ABC):
    """A way to run the server. Every rank runs a copy, so it must draw on nothing but its arguments and its state."""

    weighs_by_loss = False

    @property
    def needs_single_updates(self) -> bool:
        """Whether the server must see each client's update or scores, which secure aggregation hides.

        A class that replaces one of the methods below must, unless it sets `sums_suffice`: then its result depends
        only on the updates' mean by `client_weight`, and it treats all clients alike.
        """
        methods = {"aggregate", "combine", "assign", "review", "own_state", "correction"}
        classes = (vars(kind) for kind in type(self).__mro__ if kind is not Strategy)
        return any(methods & defined.keys() and not defined.get("sums_suffice") for defined in classes)

    def client_weight(self, update: Update, weighing: Weighing) -> float:
        """Under secure aggregation, the weight that a client gives its own update: about 1 at most."""
        return update.samples / weighing.all_samples

    def ranked_loss(self, update: Update) -> float:
        """What is summed over the clients, if the strategy `weighs_by_loss`."""
        return next(iter(update.losses.values()), 0.0)  # a private client sends none

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:  # noqa: B027
        """Before the run: set up state, or refuse a setting that cannot work."""

    def client_steps(self, model: nn.Module) -> list[ClientStep]:
        """What clients do beside training, and remember."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """What changes during a run, for the checkpoints. Without your own, they hold all attributes."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `prepare`, on a resume."""
        vars(self).update(state)

    def replaces(self, method: str) -> bool:
        """Whether this strategy has its own version of one of these methods."""
        return getattr(type(self), method) is not getattr(Strategy, method)

    def choose(self, clients: Sequence[int], participation: float, rng: np.random.Generator) -> list[int]:
        """⌊participation · clients⌋ clients, at least one, drawn uniformly."""
        count = max(1, math.floor(round(participation * len(clients), 9)))  # 0.29 · 100 is 28.999…
        return sorted(rng.choice(clients, count, replace=False).tolist())

    def assign(self, chosen: Sequence[int], scores: Mapping[int, dict[str, Any]]) -> Mapping[int, Workload | None]:
        """Which of the chosen clients train, and how much; None stands for the `local` settings.

        `scores` are each one's validation scores of the global model, and empty before the first round. A client
        that is left out sends the global model back, as an update of no samples.
        """
        return dict.fromkeys(chosen)

    def own_state(self, client: int, shared: ModelState) -> ModelState:
        """The model that the server gives this client to train and to validate, given the global one."""
        return shared

    def proximal(self) -> float | None:
        """μ, if clients add μ/2 · ‖w − w at the round's start‖² to their loss."""
        return None

    def correction(self, client: int) -> Tensor | None:
        """What the server sends this client to add to each gradient. It must be a vector in every round, or never."""
        return None

    def message_bytes(self, state: ModelState) -> int:
        """What passes each way between the server and a client in a round."""
        return state.nbytes

    def review(self, updates: Sequence[Update], validate: Callable[[ModelState], Validation]) -> None:  # noqa: B027
        """Just before `aggregate`. Each call of `validate` sends a model, such as an update's, to all clients."""

    @abstractmethod
    def aggregate(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        """Combine finite updates, given in client order. They started from `current`, which followed `previous`."""


def weighted_mean(current: ModelState, updates: Sequence[Update], weights: Tensor) -> Aggregate:
    """The mean of the updates' weights and buffers, summed in float64 in client order. Integer buffers are rounded."""
    shares = weights.double() / weights.double().sum()

    def mean(origin: Tensor, values: list[Tensor]) -> Tensor:
        # Summing changes, not values, leaves whatever no client changed exactly as it is.
        total = origin.clone()
        for share, value in zip(shares.tolist(), values, strict=True):
            total += share * (value.double() - origin)
        return total

    return Aggregate(merge(current, [update.state for update in updates], mean), {"share": shares})


def merge(
    current: ModelState, states: Sequence[ModelState], rule: Callable[[Tensor, list[Tensor]], Tensor]
) -> ModelState:
    """Apply a rule to the weights and to each buffer. It gets the current value in float64, and the states' values."""

    def merged(start: Tensor, values: list[Tensor]) -> Tensor:
        found = rule(start.double(), values)
        return (found if start.is_floating_point() else found.round()).to(start.dtype)

    buffers = {name: merged(start, [s.buffers[name] for s in states]) for name, start in current.buffers.items()}
    return ModelState(merged(current.weights, [state.weights for state in states]), buffers)
