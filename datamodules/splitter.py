"""A dataset's split, client by client, and the samples that it leaves out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedlightning.dataset import Dataset, Names, Split
from fedlightning.errors import UserError
from fedlightning.seeds import Purpose, generator, key_of_name
from fedlightning.tables.names import listed

from .splits import (
    SplitSettings,
    draw_split,
    independent_split,
    split_additions,
    thin_training,
    time_split,
)

Draws = Literal["by_name", "by_position"]


@dataclass(frozen=True)
class Splitter:
    """Each of the source's clients splits its own samples, by its own random numbers. `by_position`, all do as one."""

    dataset: Dataset
    settings: SplitSettings
    seed: int
    draws: Draws

    def split(self) -> np.ndarray:
        data, split = self.dataset, np.array(self.dataset.split)
        has_global_test, groups = bool((split == Split.GLOBAL_TEST).any()), np.asarray(data.group)
        if self.settings.independent:
            drawn = independent_split(data, self.settings, has_global_test, self.seed)
            return np.where(split == Split.UNDECIDED, drawn, split).astype(split.dtype)
        if self.draws == "by_name":  # the labels' codes depend on the other clients, but their order by name does not
            strata = np.argsort(np.argsort(data.label.names))[data.label.codes]
        else:
            strata = data.client.codes.astype(np.int64) * len(data.label.names) + data.label.codes
        undecided = split == Split.UNDECIDED
        if self.settings.by != "random":
            rows = np.flatnonzero(undecided & np.isfinite(times := self._times()))
            labels = data.label.codes[rows] * (self.settings.by == "time")
            client = data.client.codes[rows].astype(np.int64)
            flows = pd.factorize(groups[rows])[0] * len(data.client.names) + client
            strata = client * len(data.label.names) + labels
            split[rows] = time_split(strata, flows, times[rows], self.settings, has_global_test)
            return split
        # Drawn apart, the benign samples have the same sides whatever attacks there are.
        for part in (~data.is_attack, data.is_attack) if self.settings.benign_only else (undecided,):
            for key, rows in self._each(data.client, undecided & part):
                rng = generator(self.seed, Purpose.SPLIT, client=key)
                split[rows] = draw_split(strata[rows], groups[rows], self.settings, has_global_test, rng)
        return split

    def notes_on_time(self, split: np.ndarray) -> list[str]:
        """What a split in time order has left out of `split`, and the labels that it leaves untrained or untested."""
        if self.settings.by == "random":
            return []
        left_out, timeless, label = split == Split.UNDECIDED, np.isnan(self._times()), self.dataset.label
        counts = {"have no time": left_out & timeless, "are of flows that began before a cut": left_out & ~timeless}
        notes = [
            f"{rows.sum():,} samples {why}, and are left out (split.by)." for why, rows in counts.items() if rows.any()
        ]
        trained, tested = (label.codes[rows] for rows in (split == Split.TRAIN, split >= Split.TEST))
        apart = label.codes[split == Split.GLOBAL_TEST]
        for fault, codes in {
            "trains": np.setdiff1d(tested, trained),
            "is tested": np.setdiff1d(trained, tested),
            "is in the global test set": np.setdiff1d(tested, apart) if len(apart) else (),
        }.items():
            if len(codes):
                notes.append(f"No sample of {listed([label.names[code] for code in codes])} {fault} (split.by).")
        return notes

    def withdraw_attacks(self, split: np.ndarray) -> list[str]:
        """With `benign_only`, the attacks that would train leave `split`, in place."""
        if not self.settings.benign_only:
            return []
        attacks = self.dataset.is_attack & (split == Split.TRAIN)
        split[attacks] = Split.UNDECIDED
        return (
            [f"{attacks.sum():,} attack samples are left out of training (split.benign_only)."] if attacks.any() else []
        )

    def withdraw_shared_flows(self, split: np.ndarray) -> list[str]:
        """Test samples of a flow that trains at another client leave `split`, in place."""
        groups, drawn = self.dataset.group, (self.dataset.split == Split.UNDECIDED) & (split >= Split.TEST)
        if self.settings.benign_only:  # no attack trains, whatever its flow's benign windows do
            drawn &= ~self.dataset.is_attack
        shared = drawn & pd.Series(groups).isin(groups[split == Split.TRAIN]).to_numpy()
        split[shared & (self.draws == "by_name")] = Split.UNDECIDED
        note = f"{shared.sum():,} test samples are left out, as another client trains on the same flow."
        return [note] if shared.any() and self.draws == "by_name" else []

    def thin(self, split: np.ndarray, hashes: np.ndarray) -> list[str]:
        """The training samples that the settings leave out leave `split`, in place. Says how many, and why."""
        settings, duplicates, surplus = self.settings, 0, 0
        if not settings.drop_duplicates and settings.max_per_class is None:
            return []
        for key, rows in self._each(self.dataset.client, split == Split.TRAIN):
            rng = generator(self.seed, Purpose.TRAINING_SAMPLE, client=key)
            repeated, beyond = thin_training(self.dataset.label.codes[rows], hashes[rows], settings, rng)
            split[rows[repeated]] = split[rows[beyond]] = Split.UNDECIDED
            duplicates, surplus = duplicates + len(repeated), surplus + len(beyond)
        notes = []
        if settings.drop_duplicates:
            notes.append(f"{duplicates:,} duplicate training samples are left out (split.drop_duplicates).")
        if settings.max_per_class is not None:
            notes.append(f"{surplus:,} training samples of common classes are left out (split.max_per_class).")
        return notes

    def split_additions(self, added: Dataset, split: np.ndarray) -> np.ndarray:
        real, sides = dict(self._each(self.dataset.client, np.ones(len(split), bool))), np.array(added.split)
        for key, rows in self._each(added.client, np.ones(len(added), bool)):
            rng, theirs = generator(self.seed, Purpose.ADDITIONS, client=key), real.get(key, rows[:0])
            groups, share = self.dataset.group[theirs], self.settings.validation
            sides[rows] = split_additions(added.group[rows], groups, split[theirs], share, rng)
        return sides

    def _times(self) -> np.ndarray:
        if self.dataset.time is None:
            raise UserError(
                f"split.by is {self.settings.by}, but these samples have no times. Captures have them, and tables with "
                "a time column; ready-made windows and data modules do not. Set split.by to random."
            )
        return np.asarray(self.dataset.time)

    def _each(self, client: Names, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each client's key, and its rows among the chosen."""
        rows = np.flatnonzero(chosen)
        if self.draws == "by_position":
            return iter([(0, rows)] if len(rows) else [])
        places = pd.Series(rows).groupby(client.codes[rows]).indices
        return ((key_of_name(client.names[code]), rows[found]) for code, found in places.items())  # type: ignore[call-overload]
