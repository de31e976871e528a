"""Ways to deal one pool of samples out to clients. They deal whole groups: a table's rows, or the windows' flows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from fedlightning.dataset import Dataset, Names
from fedlightning.errors import UserError


class Partitioner(ABC):
    """Gives every sample a client. A subclass's constructor arguments are its settings."""

    @abstractmethod
    def assign(self, dataset: Dataset, seed: int) -> Names:
        """A client for each sample, the same for all of a group. No client is empty."""


@dataclass(frozen=True)
class _Groups:
    """The `sizes` and most frequent `labels` of the groups, which are numbered at random, and each sample's group."""

    sizes: np.ndarray
    labels: np.ndarray
    of_sample: np.ndarray

    @classmethod
    def shuffled(cls, dataset: Dataset, rng: np.random.Generator) -> "_Groups":
        found, of_sample = np.unique(dataset.group, return_inverse=True)
        of_sample = rng.permutation(len(found))[of_sample]
        classes = len(dataset.label.names)
        pairs, counts = np.unique(of_sample * classes + dataset.label.codes, return_counts=True)
        pairs = pairs[np.lexsort((-counts, pairs // classes))]
        leading = np.diff(pairs // classes, prepend=-1) > 0
        return cls(np.bincount(of_sample), pairs[leading] % classes, of_sample)

    def by_class(self) -> list[np.ndarray]:
        """The groups of each class that has any."""
        order = np.argsort(self.labels, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.labels[order])) + 1)


@dataclass
class _Random(Partitioner):
    clients: int = 10

    def assign(self, dataset: Dataset, seed: int) -> Names:
        self._require(self.clients >= 1, "clients", "1 or more")
        rng = np.random.default_rng([seed, *b"partition"])  # a stream of its own, apart from the split's
        groups = _Groups.shuffled(dataset, rng)
        count = len(groups.sizes)
        self._require(self.clients <= count, "clients", f"at most {count:,}, the number of rows or flows to deal out")
        digits = len(str(self.clients - 1))
        names = tuple(f"client_{client:0{digits}}" for client in range(self.clients))
        return Names(self._deal(groups, rng).astype(np.int32)[groups.of_sample], names)

    @abstractmethod
    def _deal(self, groups: _Groups, rng: np.random.Generator) -> np.ndarray:
        """Each group's client."""

    def _require(self, holds: bool, setting: str, remedy: str) -> None:
        if not holds:
            value = getattr(self, setting)
            raise UserError(f"The {type(self).__name__} partitioner's {setting} is {value}. Set it to {remedy}.")


@dataclass
class IID(_Random):
    """Equal random shares.

    Args:
        clients: The number of clients.
    """

    def _deal(self, groups: _Groups, rng: np.random.Generator) -> np.ndarray:
        return _in_turn(groups.sizes, self.clients)


@dataclass
class _Skewed(_Random):
    alpha: float = 0.5
    min_samples: int = 10

    def _deal(self, groups: _Groups, rng: np.random.Generator) -> np.ndarray:
        self._require(0 < self.alpha < math.inf, "alpha", "a number above 0")
        most = len(groups.sizes) // self.clients
        self._require(1 <= self.min_samples <= most, "min_samples", f"between 1 and {most:,}, or lower clients")
        owners = np.empty(len(groups.sizes), np.int64)
        for pool in self._pools(groups):
            sizes, shares = groups.sizes[pool], rng.dirichlet(np.full(self.clients, self.alpha))
            middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
            places = np.searchsorted(np.cumsum(shares)[:-1], middles)
            owners[pool] = rng.permutation(self.clients)[places]  # or tiny classes would favour the middle clients
        return self._top_up(owners, rng)

    @abstractmethod
    def _pools(self, groups: _Groups) -> list[np.ndarray]:
        """The sets of groups that each get their own draw of shares."""

    def _top_up(self, owners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Fill the clients below `min_samples` from the others' surplus. With many clients, redrawing never ends."""
        held = np.bincount(owners, minlength=self.clients)
        order = np.lexsort((rng.random(len(owners)), owners))
        place = np.arange(len(owners)) - np.repeat(np.cumsum(held) - held, held)
        takers = np.repeat(np.arange(self.clients), np.maximum(self.min_samples - held, 0))
        owners[rng.choice(order[place >= self.min_samples], len(takers), replace=False)] = takers
        return owners


@dataclass
class Dirichlet(_Skewed):
    """Label skew: each class is divided among the clients by its own draw from a Dirichlet distribution.

    Args:
        clients: The number of clients.
        alpha: The concentration. At 0.1 a class lies with few clients; at 100 the shares are nearly equal.
        min_samples: The fewest rows, or flows of windows, that a client gets.
    """

    def _pools(self, groups: _Groups) -> list[np.ndarray]:
        return groups.by_class()


@dataclass
class QuantitySkew(_Skewed):
    """Clients of different sizes, drawn from a Dirichlet distribution, with the same mix of classes.

    Args:
        clients: The number of clients.
        alpha: The concentration. At 0.1 a few clients hold nearly everything; at 100 the sizes are nearly equal.
        min_samples: The fewest rows, or flows of windows, that a client gets.
    """

    def _pools(self, groups: _Groups) -> list[np.ndarray]:
        return [np.arange(len(groups.sizes))]


@dataclass
class ClassesPerClient(_Random):
    """Each client holds the same number of classes, and a class is divided equally among its holders.

    Args:
        clients: The number of clients.
        classes: The number of classes that each client holds.
    """

    classes: int = 2

    def _deal(self, groups: _Groups, rng: np.random.Generator) -> np.ndarray:
        pools = groups.by_class()
        fewest = math.ceil(len(pools) / self.clients)
        remedy = f"between {fewest} and {len(pools)}, so that {self.clients:,} client(s) hold all {len(pools)} classes"
        self._require(fewest <= self.classes <= len(pools), "classes", remedy)
        # A class can have a holder for each of its groups, and no client twice. The places are spread evenly.
        room = np.minimum([len(pool) for pool in pools], self.clients)
        places = self.clients * self.classes
        self._require(places <= room.sum(), "classes", "less, or lower clients: the rare classes have too few samples")
        levels = np.concatenate([np.arange(own) for own in room])
        chosen = np.lexsort((rng.random(len(levels)), levels))[:places]
        holders = np.bincount(np.repeat(np.arange(len(pools)), room)[chosen], minlength=len(pools))
        held = np.zeros(self.clients)
        owners = np.empty(len(groups.sizes), np.int64)
        for pool, count in zip(pools, holders, strict=True):
            takers = np.lexsort((rng.random(self.clients), held))[:count]  # those with the fewest classes so far
            held[takers] += 1
            owners[pool] = takers[_in_turn(groups.sizes[pool], count)]
        return owners


@dataclass
class ByFile(Partitioner):
    """Each file or capture is a client, named after it."""

    def assign(self, dataset: Dataset, seed: int) -> Names:
        _, first, of_sample = np.unique(dataset.group, return_index=True, return_inverse=True)
        files, owners = np.unique(dataset.origin.codes[first], return_inverse=True)
        if len(files) < 2:
            raise UserError(
                "The ByFile partitioner needs two files or more. Set data.path to a folder or a glob, "
                "or choose another partitioner."
            )
        return Names(owners.astype(np.int32)[of_sample], tuple(dataset.origin.names[file] for file in files))


def _in_turn(sizes: np.ndarray, takers: int) -> np.ndarray:
    """Deal groups round the takers, largest first, so that their totals differ by at most the largest group."""
    turns = np.empty(len(sizes), np.int64)
    turns[np.argsort(-sizes, kind="stable")] = np.arange(len(sizes)) % takers
    return turns
