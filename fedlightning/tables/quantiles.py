"""A summary of a column's distribution that is small, and that merges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

POINTS = 2_048


@dataclass(frozen=True)
class Quantiles:
    """At most `POINTS` rising `values`, each with the number of rows that it stands for. Exact if so few differ."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Quantiles":
        return cls._thinned(*np.unique(numbers, return_counts=True))

    @classmethod
    def merge(cls, parts: Sequence["Quantiles"]) -> "Quantiles":
        values, which = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        return cls._thinned(values, np.bincount(which, np.concatenate([part.counts for part in parts])))

    def mid_ranks(self) -> np.ndarray:
        """For each value, the share of rows below it plus half the share at it."""
        return (np.cumsum(self.counts) - self.counts / 2) / self.counts.sum()

    @classmethod
    def _thinned(cls, values: np.ndarray, counts: np.ndarray) -> "Quantiles":
        if len(values) <= POINTS:
            return cls(values, counts)
        # Half of the points are evenly spaced in rows; half in distinct values, for the tail behind a large tie.
        steps, reached = np.linspace(0, 1, POINTS // 2), np.cumsum(counts)
        spaced = [np.searchsorted(reached, steps * reached[-1]), np.round(steps * (len(values) - 1)).astype(np.int64)]
        # A tie over several steps spares points for its neighbours, which would otherwise borrow from its leap in rank.
        ties = np.flatnonzero(counts > 3 * steps[1] * reached[-1])
        kept = np.unique(np.concatenate([*spaced, ties - 1, ties + 1]).clip(0, len(values) - 1))
        starts = np.append(0, (kept[:-1] + kept[1:]) // 2 + 1)  # every other value joins its nearer neighbour
        return cls(values[kept], np.add.reduceat(counts, starts))
