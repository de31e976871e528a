"""A seeded sample of a stream of windows, under caps by label and by flow, in memory that the caps bound."""

from collections.abc import Sequence

import numpy as np

from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import WINDOW, Windows

HIGHEST_TICKET = np.iinfo(np.uint64).max


class Sampler:
    """Gives each window a ticket, a hash of the seed and its flow and slot, and takes the lowest that the caps allow.

    A window that loses among some windows also loses among all of them. So losers are dropped along the way, and the
    sample is the same however the stream is cut.

    Attributes:
        found: how many windows of each label code were offered.
    """

    def __init__(self, label_caps: Sequence[float], flow_cap: float, shape: tuple[int, int], seed: int) -> None:
        """A cap may be infinite. `flow_cap` counts a flow's windows of each label apart."""
        self.found = np.zeros(len(label_caps), np.int64)
        self._label_caps, self._flow_cap = np.array(label_caps, float), flow_cap
        self._window_packets, self._seed = shape[0], np.array([seed % (1 << 64)], np.uint64)
        self._worst_tickets = np.full(len(label_caps), HIGHEST_TICKET, np.uint64)
        # The winners so far, followed by the candidates since.
        self._rows = [np.empty(0, WINDOW)]
        self._x = [np.empty((0, *shape), np.float32)]
        self._candidates = 0

    def offer(self, windows: Windows) -> None:
        rows = windows.rows
        if not len(rows):
            return
        self.found += np.bincount(rows["label"], minlength=len(self.found))
        chosen = self._tickets(rows) <= self._worst_tickets[rows["label"]]
        if not chosen.any():
            return
        chosen[chosen] = self._winners(rows.compress(chosen))
        candidates = windows.where(chosen)
        self._rows.append(candidates.rows)
        self._x.append(window_features(candidates, self._window_packets))
        self._candidates += len(candidates.rows)
        if self._candidates > len(self._rows[0]):
            self._drop_losers()

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The winners' `WINDOW` rows and features, in the order of their first packets."""
        self._drop_losers()
        order = np.argsort(self._rows[0]["number"])
        return self._rows[0].take(order), self._x[0][order]

    def _drop_losers(self) -> None:
        rows = np.concatenate(self._rows)
        winners = self._winners(rows)
        rows = rows.compress(winners)
        self._rows, self._x, self._candidates = [rows], [np.concatenate(self._x)[winners]], 0
        full = np.bincount(rows["label"], minlength=len(self.found)) >= self._label_caps
        for label in np.flatnonzero(full):
            self._worst_tickets[label] = self._tickets(rows)[rows["label"] == label].max()

    def _tickets(self, rows: np.ndarray) -> np.ndarray:
        return mix(self._seed, rows["key"])

    def _winners(self, rows: np.ndarray) -> np.ndarray:
        """A mask over `rows`."""
        best = np.argsort(self._tickets(rows))
        best = best[_earlier_equals(mix(rows["flow"], rows["label"])[best]) < self._flow_cap]
        labels = rows["label"][best]
        mask = np.zeros(len(rows), bool)
        mask[best[_earlier_equals(labels) < self._label_caps[labels]]] = True
        return mask


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts
