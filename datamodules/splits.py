"""Which samples train, validate and test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from fedlightning.dataset import Dataset, Split
from fedlightning.errors import require
from fedlightning.seeds import Purpose, generator, key_of_name

_HASHED_AT_ONCE = 16_000  # values, which stay in the processor's cache for the passes over them
_ROUNDING = 1e-12  # so that the 81st of 100 samples lies beyond a cut at 1 − 0.1 − 0.1


@dataclass(frozen=True)
class SplitSettings:
    """How samples are split, by client and label, with a flow's windows together. A source's own split stands.

    Args:
        global_test: The share set aside first. With 0, the clients' test samples together are the global test set.
        validation: The share of the rest that validates.
        test: The share of the rest that is the clients' own test samples.
        drop_duplicates: Train on one of each set of identical samples. Validation and test keep theirs.
        max_per_class: Train on at most this many samples of a label at each of the source's clients.
        independent: Each flow or row draws its side by itself, so the shares are not exact. Privacy always does so.
        by: With `time`, the earliest samples of each label train, and the latest test. With `strict_time`, a client's
            samples are cut in time whatever their labels. A table needs a time column.
        benign_only: Train on no attack, for an `Autoencoder`. The classes are `benign` and `attack`.
    """

    global_test: float = 0.05
    validation: float = 0.1
    test: float = 0.1
    drop_duplicates: bool = False
    max_per_class: int | None = None
    independent: bool = False
    by: Literal["random", "time", "strict_time"] = "random"
    benign_only: bool = False

    def __post_init__(self) -> None:
        for name in ("global_test", "validation", "test"):
            require(0 <= getattr(self, name) < 1, f"split.{name} is {getattr(self, name)}; it must be a share below 1.")
        require(self.validation + self.test < 1, "split.validation and split.test leave nothing to train on.")
        require(self.max_per_class is None or self.max_per_class > 0, "split.max_per_class must be 1 or more, or null.")
        require(
            self.by in ("random", "time", "strict_time"), f"split.by is {self.by}; give random, time or strict_time."
        )
        require(self.by == "random" or not self.independent, f"split.by {self.by} does not go with split.independent.")


def draw_split(
    strata: np.ndarray, groups: np.ndarray, settings: SplitSettings, has_global_test: bool, rng: np.random.Generator
) -> np.ndarray:
    """A `Split` for each sample. The groups of a stratum are lined up at random, and the line is cut."""
    group_of_sample = pd.factorize(groups)[0]
    sizes = np.bincount(group_of_sample)
    stratum = np.zeros(len(sizes), np.int64)
    np.maximum.at(stratum, group_of_sample, strata)
    shuffled, inside = rng.permutation(len(sizes)), rng.random(len(sizes))
    order = np.argsort(stratum[shuffled], kind="stable")
    line, totals = shuffled[order], np.bincount(stratum, sizes)
    before = sizes[line].cumsum() - sizes[line] - (totals.cumsum() - totals)[stratum[line]]
    # A random point inside each group, so that few or large groups still get every share on average.
    # Every stratum's first group trains.
    place = np.empty(len(sizes))
    place[line] = np.where(before > 0, (before + inside[order] * sizes[line]) / totals[stratum[line]], 0)

    return _sides(place, settings, has_global_test)[group_of_sample]


def time_split(
    strata: np.ndarray, groups: np.ndarray, times: np.ndarray, settings: SplitSettings, has_global_test: bool
) -> np.ndarray:
    """A `Split` for each sample. A stratum's samples are lined up by time, and the line is cut.

    Samples of one instant stay together. A flow stays on the side of its first window, and its windows beyond the cut
    are `Split.UNDECIDED`.
    """
    by_stratum = pd.Series(times).groupby(strata)
    places = (by_stratum.rank(method="min") - 1) / by_stratum.transform("size")
    sides = _sides(places.to_numpy() + _ROUNDING, settings, has_global_test)
    return np.where(sides == pd.Series(sides).groupby(groups).transform("min"), sides, Split.UNDECIDED)


def independent_split(dataset: Dataset, settings: SplitSettings, has_global_test: bool, seed: int) -> np.ndarray:
    """A `Split` for each sample, by a hash of its flow or its row. Taking one sample away moves no other."""
    keys = np.asarray(dataset.group).astype(np.uint64) if dataset.windows else _row_keys(dataset)
    hashed = pd.util.hash_array(keys ^ generator(seed, Purpose.SPLIT).integers(2**64, dtype=np.uint64))
    return _sides((hashed >> 11) / 2**53, settings, has_global_test)


def _sides(places: np.ndarray, settings: SplitSettings, has_global_test: bool) -> np.ndarray:
    """For places between 0 and 1."""
    rest = 1 - (0 if has_global_test else settings.global_test)
    cuts = rest * np.array([1 - settings.validation - settings.test, 1 - settings.test, 1])
    return np.searchsorted(cuts, places, side="right")


def _row_keys(dataset: Dataset) -> np.ndarray:
    """From names and not codes, which depend on the other rows. Equal rows are told apart by counting them."""

    def of_names(names: Sequence[str]) -> np.ndarray:
        return np.array([*map(key_of_name, names), 0], np.uint64) >> 11  # which float64 holds

    x = np.array(dataset.x)
    for column, feature in enumerate(dataset.features):
        if feature.kind == "category":
            x[:, column] = of_names(feature.categories)[np.nan_to_num(x[:, column], nan=-1).astype(np.int64)]
    label, client = (of_names(each.names)[each.codes] for each in (dataset.label, dataset.client))
    keys = sample_hashes(replace(dataset, x=x)) + label + pd.util.hash_array(client)
    return pd.util.hash_array(keys) + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)


def split_additions(
    added_groups: np.ndarray, groups: np.ndarray, split: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """A `Split` for simulated samples, of whose groups this share validates.

    One that is made from a real flow follows that flow, and is left out if the flow is tested.
    """
    validates = rng.random(len(added_groups))[pd.factorize(added_groups)[0]] < share
    sides = np.where(validates, Split.VALIDATION, Split.TRAIN)
    for side in (Split.TRAIN, Split.VALIDATION):
        sides[np.isin(added_groups, groups[split == side])] = side
    sides[np.isin(added_groups, groups[split >= Split.TEST])] = Split.UNDECIDED
    return sides


def thin_training(
    labels: np.ndarray, hashes: np.ndarray, settings: SplitSettings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The training samples to leave out: as duplicates, and as beyond the most of their label."""
    order = rng.permutation(len(labels))
    samples = pd.DataFrame({"label": labels[order], "hash": hashes[order]}, index=order)
    repeated = samples.duplicated().to_numpy() & settings.drop_duplicates
    place = samples[~repeated].groupby("label").cumcount()
    return order[repeated], place.index[place >= (settings.max_per_class or len(labels))].to_numpy()


def sample_hashes(dataset: Dataset) -> np.ndarray:
    """64 bits for each sample, equal for samples whose features are all equal."""
    flat = np.asarray(dataset.x).reshape(len(dataset), -1)
    odd = np.random.default_rng(0).integers(2**63, size=flat.shape[1], dtype=np.uint64) * 2 + 1
    rows = max(1, _HASHED_AT_ONCE // max(1, flat.shape[1]))
    parts = (flat[start : start + rows] + 0.0 for start in range(0, len(flat), rows))  # −0 becomes 0
    return np.concatenate(
        [pd.util.hash_array(part.ravel(), categorize=False).reshape(part.shape) @ odd for part in parts]
    )
