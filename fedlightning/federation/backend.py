"""How the server reaches its clients. A backend takes a whole round's requests, to work on them together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlightning.federation.messages import (
    Describe,
    Description,
    Evaluate,
    Request,
    Setup,
    Summarise,
    SummariseEncoded,
    Summary,
    Train,
)
from fedlightning.federation.uploads import CompressedUpdate, expanded
from fedlightning.models.metrics import Scores, Tally
from fedlightning.strategies import ModelState, Update

_RANKING = ("balanced_accuracy", "f1", "loss")
_CLIENTS_SCORED_AT_ONCE = 256


class DeviceUse(NamedTuple):
    """A rank's part in a round. It is idle while it waits for the slowest."""

    device: str
    clients: list[str]
    busy_seconds: float
    idle_seconds: float


class Delivery(NamedTuple):
    """The updates that arrived, by client; where they were trained; and which clients did less than they were asked.

    Attributes:
        compressed_bytes: The sizes of the updates that came compressed, by client.
        hidden: If `updates` are a noisy mean, the delivery that it was made from. It is for counting work and bytes.
    """

    updates: dict[int, Update]
    devices: Sequence[DeviceUse] = ()
    stragglers: Sequence[int] = ()
    compressed_bytes: Mapping[int, int] = {}
    hidden: Any = None

    @classmethod
    def of(cls, sent: Mapping[int, Update | CompressedUpdate], requests: Mapping[int, Train]) -> "Delivery":
        updates = {n: expanded(each, requests[n].model)._replace(client=n) for n, each in sent.items()}
        sizes = {n: each.nbytes for n, each in sent.items() if isinstance(each, CompressedUpdate)}
        return cls(updates, compressed_bytes=sizes)


class Evaluation(NamedTuple):
    """Scores of all clients' samples pooled; of each client's, by name; and the clients' mean `ranking_scores`.

    Private clients send none. A simulator's own `exact` evaluation is then shown, and steers nothing.
    """

    pooled: Scores
    clients: Mapping[str, Scores]
    client_means: dict[str, float]
    exact: Any = None

    @classmethod
    def of(cls, pooled: Tally, tallies: Mapping[str, Tally], classes: Sequence[str]) -> "Evaluation":
        names, each = tuple(classes), []
        for tally in tallies.values():
            samples, *scores = _ranking_of_counts(np.asarray(tally.confusion, np.int64).tobytes(), names)
            if samples:
                each.append((*scores, tally.loss_sum / samples))
        means = dict(zip(_RANKING, map(fmean, zip(*each, strict=True)), strict=False))
        clients = _ScoresOnDemand(tallies, classes)
        return cls(pooled.scores(classes), clients if len(clients) > _CLIENTS_SCORED_AT_ONCE else dict(clients), means)


class _ScoresOnDemand(Mapping[str, Scores]):
    """Of thousands of clients, a round reads only a few."""

    def __init__(self, tallies: Mapping[str, Tally], classes: Sequence[str]) -> None:
        self.tallies, self.classes = tallies, classes

    def __getitem__(self, name: str) -> Scores:
        return self.tallies[name].scores(self.classes)

    def __contains__(self, name: object) -> bool:
        return name in self.tallies

    def __iter__(self) -> Iterator[str]:
        return iter(self.tallies)

    def __len__(self) -> int:
        return len(self.tallies)


@lru_cache(4096)
def _ranking_of_counts(confusion: bytes, classes: tuple[str, ...]) -> tuple[float, float, float]:
    """The samples, the balanced accuracy and F1. Small clients often have the same counts."""
    scores = Tally(np.frombuffer(confusion, np.int64).reshape(len(classes), -1), 0.0).scores(classes)
    ranking = ranking_scores(scores)
    return scores["samples"], ranking["balanced_accuracy"], ranking["f1"]


def ranking_scores(scores: Scores) -> dict[str, float]:
    """A client's scores that can pick the best round. F1 is undefined only with neither attack nor false alarm."""
    return {key: 1.0 if scores[key] is None else scores[key] for key in _RANKING}


class Backend(ABC):
    """Clients are numbered by their place in `names`."""

    names: Sequence[str]
    classes: Sequence[str]  # known once the setup is shared
    sends_ahead = False

    @abstractmethod
    def ask(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Any]]:
        """Carry each request to its client. Gives the clients that answer, in order, each with its answer."""

    def describe(self) -> list[Description]:
        return list(self._ask_all(Describe()))

    def summarise(self, request: Summarise) -> list[Summary]:
        """Each client's summary or, from a backend that delivers sums alone, the one summary of all."""
        return list(self._ask_all(request))

    def share(self, setup: Setup) -> None:
        self.classes = setup.classes
        list(self._ask_all(setup))

    def summarise_encoded(self) -> Tensor:
        return reduce(torch.add, (counts for counts in self._ask_all(SummariseEncoded()) if counts is not None))

    def send_ahead(self, requests: Mapping[int, Train]) -> None:  # noqa: B027
        """If `sends_ahead`: the next round's requests, which travel with the next evaluation and so save a trip."""

    def train(self, requests: Mapping[int, Train]) -> Delivery:
        return Delivery.of(dict(self.ask(requests)), requests)

    @property
    def budget_is_spent(self) -> bool:
        """Whether privacy allows no client another step."""
        return False

    def evaluate(self, request: Evaluate, models: Mapping[int, ModelState]) -> Evaluation:
        """`models` replace the request's, for the clients that a strategy gives another."""
        requests = {
            client: request._replace(model=models.get(client, request.model)) for client in range(len(self.names))
        }
        tallies = {self.names[client]: tally for client, tally in self.ask(requests)}
        return Evaluation.of(Tally.total(list(tallies.values())), tallies, self.classes)

    def tally(self, request: Evaluate, round_number: int) -> Tally:
        """The sum of all clients' counts, in fixed bins, for a model that this round has just aggregated."""
        return Tally.total(list(self._ask_all(request)))

    def _ask_all(self, request: Request) -> Iterator[Any]:
        return (answer for _, answer in self.ask(dict.fromkeys(range(len(self.names)), request)))
