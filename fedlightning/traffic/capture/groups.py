"""Rows grouped by a key, and sums over a group's recent slots. Both take one pass, where `np.unique` would sort."""

import secrets
from functools import cached_property
from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, kernel, mix

_NO_GROUP = -1
_SALT = secrets.randbits(63)  # moves keys within the index only, so no flood can aim at one spot
_MAX_CELLS = 1 << 17


class Groups:
    """Rows with equal integer keys. Groups are numbered in the order of their first rows.

    Attributes:
        which: each row's group.
        first: each group's first row.
        keys: each group's key.
        index: the hash table from key to group.
    """

    def __init__(self, keys: np.ndarray) -> None:
        keys = np.ascontiguousarray(keys, np.uint64)
        self.index = np.full(1 << (2 * len(keys) + 64).bit_length(), _NO_GROUP, np.int32)
        self.which, first, found = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64), np.empty_like(keys)
        count = _group(keys, _SALT, self.index, self.which, first, found)
        self.first, self.keys = first[:count], found[:count]

    def __len__(self) -> int:
        return len(self.first)

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        """For each group, the sum of its rows' values, or the number of its rows."""
        if len(self) == 1:  # `bincount` is slowest when all rows add to one place
            return np.array([len(self.which) if values is None else values.sum(dtype=np.float64)])
        return np.bincount(self.which, values, len(self))

    def highest(self, values: np.ndarray) -> np.ndarray:
        """For each group."""
        found = values[self.first]
        np.maximum.at(found, self.which, np.ascontiguousarray(values))
        return found

    def lowest(self, values: np.ndarray) -> np.ndarray:
        """For each group."""
        found = values[self.first]
        np.minimum.at(found, self.which, np.ascontiguousarray(values))
        return found

    def count_distinct(self, values: np.ndarray, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each group, how many values its rows have. It is enough to look `among` rows that have them all."""
        which = self.which[among]
        return np.bincount(which[Groups(mix(which, values[among])).first], minlength=len(self))

    def rows_of(self, groups: np.ndarray) -> list[np.ndarray]:
        """The rows of each of these groups."""
        if len(groups) <= 2:
            return [np.flatnonzero(self.which == group) for group in groups]
        every = np.split(np.argsort(self.which, kind="stable"), np.cumsum(self.sums())[:-1])
        return [every[group] for group in groups]

    # The rest give a figure for every row, about its group.

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.sums()[self.which]

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values)[self.which]

    def distinct(self, values: np.ndarray) -> np.ndarray:
        return self.count_distinct(values)[self.which]

    def spread(self, values: np.ndarray) -> np.ndarray:
        return (self.highest(values) - self.lowest(values))[self.which]


def find(keys: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each key, its first place in the table, or -1."""
    if not len(table) or not len(keys):
        return np.full(len(keys), _NO_GROUP)
    groups, places = Groups(table), np.empty(len(keys), np.int64)
    _find(np.ascontiguousarray(keys, np.uint64), _SALT, groups.index, groups.keys, places)
    return np.append(groups.first, _NO_GROUP)[places]


def is_among(keys: np.ndarray, table: np.ndarray) -> np.ndarray:
    return find(keys, table) >= 0


class RecentSums:
    """Sums by key over the last so many slots. They do not depend on how whole slots are cut into calls.

    It remembers the newest `_MAX_CELLS` pairs of a key and a slot, beyond which its sums are too low.
    """

    def __init__(self, slots: int) -> None:
        self._span, self._keys, self._slots = slots, np.empty(0, np.uint64), np.empty(0, np.int64)
        self._values: np.ndarray | None = None

    def add(self, keys: np.ndarray, slots: np.ndarray, *values: np.ndarray) -> np.ndarray:
        """Take rows in the order of their slots. Gives int64 [values, rows]: each key's sums up to the row's slot."""
        if not len(keys):
            return np.zeros((len(values), 0), np.int64)
        cells, earlier = Groups(mix(keys, slots)), len(self._keys)
        sums = np.stack([cells.sums(each) for each in values], axis=1).astype(np.int64)
        keys, slots = np.append(self._keys, keys[cells.first]), np.append(self._slots, slots[cells.first])
        sums = sums if self._values is None else np.concatenate([self._values, sums])
        groups, found = Groups(keys), np.empty_like(sums)
        _slide(groups.which, slots, sums, self._span, np.zeros((len(groups), len(values)), np.int64), found)
        kept = max(int(np.searchsorted(slots, slots[-1] - self._span, "right")), len(slots) - _MAX_CELLS)
        self._keys, self._slots, self._values = keys[kept:].copy(), slots[kept:].copy(), sums[kept:].copy()
        return found[earlier:].T.take(cells.which, axis=1)


@inner
def _probe(index: np.ndarray, keys: np.ndarray, key: Any, salt: int) -> int:
    """Where the index has, or would have, this key's group. The index is never full."""
    last = len(index) - 1
    at = int(np.int64(mix(key, salt))) & last
    while index[at] != _NO_GROUP and keys[index[at]] != key:
        at = at + 1 & last
    return at


@kernel
def _find(keys: np.ndarray, salt: int, index: np.ndarray, table: np.ndarray, places: np.ndarray) -> None:
    for row in range(len(keys)):
        places[row] = index[_probe(index, table, keys[row], salt)]


@kernel
def _group(
    keys: np.ndarray, salt: int, index: np.ndarray, which: np.ndarray, first: np.ndarray, found: np.ndarray
) -> int:
    count = 0
    for row in range(len(keys)):
        key = keys[row]
        if row and key == keys[row - 1]:  # as throughout a flood
            which[row] = which[row - 1]
            continue
        at = _probe(index, found, key, salt)
        if index[at] == _NO_GROUP:
            index[at], first[count], found[count] = count, row, key
            count += 1
        which[row] = index[at]
    return count


@kernel
def _slide(
    groups: np.ndarray, slots: np.ndarray, values: np.ndarray, span: int, totals: np.ndarray, found: np.ndarray
) -> None:
    oldest = 0
    for cell in range(len(groups)):
        while oldest < cell and slots[oldest] <= slots[cell] - span:
            for column in range(values.shape[1]):
                totals[groups[oldest], column] -= values[oldest, column]
            oldest += 1
        for column in range(values.shape[1]):
            totals[groups[cell], column] += values[cell, column]
            found[cell, column] = totals[groups[cell], column]
