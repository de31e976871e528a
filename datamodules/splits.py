"""Which samples train, validate and test."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlightning.dataset import Dataset, Split
from fedlightning.errors import require
from fedlightning.seeds import Purpose, generator

_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class SplitSettings:
    """How samples are split, by client and label, with a flow's windows together. A source's own split stands.

    Args:
        global_test: The share set aside first. With 0, the clients' test samples together are the global test set.
        validation: The share of the rest that validates.
        test: The share of the rest that is the clients' own test samples.
        drop_duplicates: Train on one of each set of identical samples. Validation and test keep theirs.
        max_per_class: Train on at most this many samples of a label, drawn by the seed.
    """

    global_test: float = 0.05
    validation: float = 0.1
    test: float = 0.1
    drop_duplicates: bool = False
    max_per_class: int | None = None

    def __post_init__(self) -> None:
        for name in ("global_test", "validation", "test"):
            require(0 <= getattr(self, name) < 1, f"split.{name} is {getattr(self, name)}; it must be a share below 1.")
        require(self.validation + self.test < 1, "split.validation and split.test leave nothing to train on.")
        require(self.max_per_class is None or self.max_per_class > 0, "split.max_per_class must be 1 or more, or null.")


def draw_split(dataset: Dataset, settings: SplitSettings, seed: int) -> np.ndarray:
    """A `Split` for each sample. The groups of a client and label are lined up at random and the line is cut."""
    split = np.array(dataset.split)
    rows = np.flatnonzero(split == Split.UNDECIDED)
    if not len(rows):
        return split
    rng = generator(seed, Purpose.SPLIT)
    strata = dataset.client.codes[rows].astype(np.int64) * len(dataset.label.names) + dataset.label.codes[rows]
    group_of_row = pd.factorize(dataset.group[rows])[0]
    groups = pd.Series(strata).groupby(group_of_row).agg(["max", "size"]).iloc[rng.permutation(group_of_row.max() + 1)]
    sizes = groups.groupby("max")["size"]
    before = sizes.cumsum() - groups["size"]
    # A random point inside each group, so that few or large groups still get every share on average.
    place = (before + rng.random(len(groups)) * groups["size"]) / sizes.transform("sum")
    place[before == 0] = 0  # every label of every client has a group to train on

    rest = 1 - (0 if (split == Split.GLOBAL_TEST).any() else settings.global_test)
    cuts = rest * np.array([1 - settings.validation - settings.test, 1 - settings.test, 1])
    split[rows] = np.searchsorted(cuts, place.sort_index().to_numpy(), side="right")[group_of_row]
    return split


def split_additions(added: Dataset, dataset: Dataset, split: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A `Split` for simulated samples, of whose groups this share validates.

    One that is made from a flow of `dataset` follows that flow, and is left out if the flow is tested.
    """
    groups = pd.factorize(added.group)[0]
    own = np.where(generator(seed, Purpose.ADDITIONS).random(len(added))[groups] < share, Split.VALIDATION, Split.TRAIN)
    for side in (Split.TRAIN, Split.VALIDATION):
        own[np.isin(added.group, dataset.group[split == side])] = side
    own[np.isin(added.group, dataset.group[split >= Split.TEST])] = Split.UNDECIDED
    return own.astype(np.int8)


def thin_training(
    dataset: Dataset, split: np.ndarray, hashes: np.ndarray, settings: SplitSettings, seed: int
) -> list[str]:
    """Make the training samples that the settings leave out `UNDECIDED` again, in place. Says how many, and why."""
    if not settings.drop_duplicates and settings.max_per_class is None:
        return []
    rows = generator(seed, Purpose.TRAINING_SAMPLE).permutation(np.flatnonzero(split == Split.TRAIN))
    kept = pd.DataFrame({"label": dataset.label.codes[rows], "hash": hashes[rows]}, index=rows)
    notes = []
    if settings.drop_duplicates:
        kept = kept.drop_duplicates()
        notes.append(f"{len(rows) - len(kept):,} duplicate training samples are left out (split.drop_duplicates).")
    if settings.max_per_class is not None:
        before, kept = len(kept), kept.groupby("label").head(settings.max_per_class)
        notes.append(f"{before - len(kept):,} training samples of common classes are left out (split.max_per_class).")
    split[rows] = Split.UNDECIDED
    split[kept.index] = Split.TRAIN
    return notes


def sample_hashes(dataset: Dataset) -> np.ndarray:
    """64 bits for each sample, equal for samples whose features are all equal."""
    flat = dataset.x.reshape(len(dataset), -1)
    odd = np.random.default_rng(0).integers(2**63, size=flat.shape[1], dtype=np.uint64) * 2 + 1
    parts = (flat[start : start + _ROWS_AT_ONCE] + 0.0 for start in range(0, len(flat), _ROWS_AT_ONCE))  # −0 becomes 0
    return np.concatenate(
        [pd.util.hash_array(part.ravel(), categorize=False).reshape(part.shape) @ odd for part in parts]
    )
