"""Ways to combine updates that bound what a few bad clients can do."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.strategies.averaging import FedAvg
from fedlightning.strategies.strategy import Aggregate, ModelState, Update, merge, weighted_mean

log = logging.getLogger(__name__)


class Median(FedAvg):
    """Each weight's median over the clients (Yin et al. 2018)."""

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        if not self._cut(per_round):
            log.warning("With %d client(s) a round, %s leaves none out: it is a mean.", per_round, type(self).__name__)

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        cut = self._cut(len(updates))

        def middle(_: Tensor, values: list[Tensor]) -> Tensor:
            return torch.stack(values).sort(0).values[cut : len(values) - cut].double().mean(0)

        return Aggregate(merge(current, [update.state for update in updates], middle), {})

    def _cut(self, count: int) -> int:
        """How many values are left out at each end."""
        return (count - 1) // 2


@dataclass
class TrimmedMean(Median):
    """Each weight's mean over the clients, without its largest and smallest values (Yin et al. 2018).

    Args:
        trim: The share of the values that is left out at each end, rounded down.
    """

    trim: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_below(0.5, "trim")

    def _cut(self, count: int) -> int:
        return int(self.trim * count)


@dataclass
class Krum(FedAvg):
    """The update that lies closest to its nearest others (Blanchard et al. 2017).

    Args:
        bad_clients: How many bad clients in a round it must bear. A round needs twice that, and three more.
    """

    bad_clients: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_below(math.inf, "bad_clients")

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        needed = 2 * self.bad_clients + 3
        require(
            per_round >= needed,
            f"With strategy.bad_clients {self.bad_clients}, {type(self).__name__} needs {needed} clients in a round, "
            f"but a round has {per_round}. Raise participation, give it more clients, or lower strategy.bad_clients.",
        )

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        changes = _changes(current, updates)
        distances = torch.cdist(changes, changes, compute_mode="donot_use_mm_for_euclid_dist").square()
        neighbours = max(1, len(updates) - self.bad_clients - 2)
        scores = distances.sort().values[:, 1 : neighbours + 1].sum(1)
        kept = scores.argsort(stable=True).argsort() < self._keep(len(updates))
        state, figures = weighted_mean(current, updates, kept * torch.tensor([update.samples for update in updates]))
        return Aggregate(state, {"score": scores} | figures)

    def _keep(self, count: int) -> int:
        return 1


@dataclass
class MultiKrum(Krum):
    """The mean, by samples, of the updates that Krum ranks best.

    Args:
        bad_clients: How many bad clients in a round it must bear. A round needs twice that, and three more.
        keep: How many updates count. With null, all but `bad_clients`.
    """

    keep: int | None = None

    def prepare(self, model: nn.Module, clients: int, per_round: int) -> None:
        super().prepare(model, clients, per_round)
        most = per_round - self.bad_clients
        require(
            self.keep is None or 1 <= self.keep <= most, f"strategy.keep is {self.keep}; give 1 to {most}, or null."
        )

    def _keep(self, count: int) -> int:
        return self.keep or max(1, count - self.bad_clients)


@dataclass
class NormClipping(FedAvg):
    """FedAvg of updates whose change is scaled down to a largest norm (Sun et al. 2019).

    Args:
        max_norm: That norm. With null, the median of the round's norms.
    """

    max_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_norm is not None:
            self.require_positive("max_norm")

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        norms = _changes(current, updates).norm(dim=1)
        factors = ((self.max_norm or norms.median()) / norms).nan_to_num(1).clamp(max=1)
        clipped = [
            update._replace(state=_towards(current, update.state, factor))
            for update, factor in zip(updates, factors.tolist(), strict=True)
        ]
        state, figures = super().combine(current, previous, clipped)
        return Aggregate(state, {"norm": norms, "factor": factors} | figures)


def _towards(start: ModelState, end: ModelState, share: float) -> ModelState:
    return merge(start, [end], lambda origin, ends: origin.lerp(ends[0].double(), share))


def _changes(current: ModelState, updates: Sequence[Update]) -> Tensor:
    """[updates, values]: weights and running statistics. Counters would only measure a client's size."""

    def values(state: ModelState) -> Tensor:
        parts = (state.weights, *state.buffers.values())
        return torch.cat([part.flatten().double() for part in parts if part.is_floating_point()])

    return torch.stack([values(update.state) for update in updates]) - values(current)
