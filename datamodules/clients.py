"""From a source's samples to the clients' shards."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlightning.dataset import WINDOW_CLASSES, Dataset, Names, Split, benign_class
from fedlightning.errors import require
from fedlightning.seeds import key_of_name
from fedlightning.tables.labels import without_unused
from fedlightning.tables.names import listed, natural_order

from .controls import Control
from .partitioners import Partitioner
from .shard import ClientShard, classes_of, targets
from .splits import (
    SplitSettings,
    sample_hashes,
)
from .splitter import Draws, Splitter

_SPLITS = (Split.TRAIN, Split.VALIDATION, Split.TEST, Split.GLOBAL_TEST)
_NO_CONTROL = Control()
MAX_CLIENTS = 100_000


@dataclass(frozen=True)
class Clients:
    """A dataset in which every sample has its client and its split, and each sample's hash."""

    dataset: Dataset
    hashes: np.ndarray
    digest: str  # of the samples as the source gave them
    added: int = 0  # simulated samples, at the dataset's end
    draws: Draws = "by_name"
    time_notes: tuple[str, ...] = ()  # what a split in time order has left out

    @classmethod
    def deal(
        cls,
        dataset: Dataset,
        settings: SplitSettings,
        partitioner: Partitioner | None,
        seed: int,
        control: Control = _NO_CONTROL,
        added: Dataset | None = None,
        draws: Draws = "by_name",
    ) -> "Clients":
        """Split, then partition: the test samples are the same whichever way the clients are cut."""
        require(len(dataset) > 0, "The data hold no samples. Check data.path.")
        if settings.benign_only or control.unseen_attack is not None:
            dataset = _as_two_classes(dataset, "split.benign_only" if settings.benign_only else "control.unseen_attack")
        client = _assign(
            dataset, _BenignApart(partitioner) if partitioner and settings.benign_only else partitioner, seed, draws
        )
        require(
            len(client.names) <= MAX_CLIENTS, f"A run takes {MAX_CLIENTS:,} clients at most, not {len(client.names):,}."
        )
        splitter, hashes = Splitter(dataset, settings, seed, draws), sample_hashes(dataset)
        split, digest = splitter.split(), digest_of(dataset, hashes)
        time_notes = splitter.notes_on_time(split)
        notes = time_notes + splitter.withdraw_attacks(split) + splitter.withdraw_shared_flows(split)
        control.hold_out(dataset, client, split)
        notes += splitter.thin(split, hashes)
        if added:
            require(not partitioner, "Simulated episodes belong to the sites. Set partition to null, or them to 0.")
            sides = splitter.split_additions(added, split)
            if control.unseen_client in added.client.names:
                sides[added.client.codes == added.client.names.index(control.unseen_client)] = Split.UNDECIDED
            added = replace(added, split=sides)[np.flatnonzero(sides != Split.UNDECIDED)]
            notes.append(f"{len(added):,} simulated windows are added to training and validation. None is tested.")
            dataset = Dataset.concatenate([replace(dataset, split=split, client=client), added])
            dataset = dataset.with_attack_types() if added.classes else dataset
            split, client, hashes = dataset.split, dataset.client, np.concatenate([hashes, sample_hashes(added)])
        client = control.regroup(client, split)
        require(bool((split == Split.TRAIN).any()), "The data hold no training samples. Check data.path.")
        idle = np.setdiff1d(client.codes[split != Split.GLOBAL_TEST], client.codes[split == Split.TRAIN])
        if len(idle) and control == _NO_CONTROL:
            notes.append(f"{len(idle):,} client(s) have no training samples, such as {client.names[idle[0]]!r}.")
        dealt = replace(dataset, split=split, client=client, warnings=(*dataset.warnings, *notes))
        return cls(dealt, hashes, digest, len(added or ()), draws, tuple(time_notes))

    @classmethod
    def for_testing(cls, dataset: Dataset) -> "Clients":
        """Every sample is a test sample of the client that the source gives it."""
        return cls(replace(dataset, split=np.full(len(dataset), Split.TEST, np.int8)), np.zeros(len(dataset)), "")

    @property
    def classes(self) -> tuple[str, ...]:
        return classes_of(self.dataset)

    @property
    def targets(self) -> np.ndarray:
        """Each sample's index among the classes."""
        return targets(self.dataset.label, self.classes, self.dataset.windows)

    @property
    def test_split(self) -> Split:
        """Where no global test set is set aside, the clients' test samples together are it."""
        return Split.GLOBAL_TEST if (self.dataset.split == Split.GLOBAL_TEST).any() else Split.TEST

    def shards(self, batch_size: int) -> list[ClientShard]:
        names = self.dataset.client.names
        keys = map(key_of_name, names) if self.draws == "by_name" else range(len(names))
        parts = zip(names, keys, self._rows, strict=True)
        return [ClientShard(name, key, self.dataset, rows, batch_size) for name, key, rows in parts]

    def rows_of(self, split: Split) -> np.ndarray:
        """The samples of a split, one client's after another's."""
        return np.concatenate([rows[split] for rows in self._rows])

    def copied_in_training(self, rows: np.ndarray) -> np.ndarray:
        """For each of these samples, whether some client trains on an identical one."""
        return pd.Series(self.hashes[rows]).isin(self.hashes[self.dataset.split == Split.TRAIN]).to_numpy()

    def label_counts(self, split: Split | None = None) -> pd.DataFrame:
        """The samples of one split, or all in use: clients × labels."""
        client, label = self.dataset.client, self.dataset.label
        used = self.dataset.split != Split.UNDECIDED if split is None else self.dataset.split == split
        counts = np.zeros((len(client.names), len(label.names)), np.int64)
        np.add.at(counts, (client.codes[used], label.codes[used]), 1)
        return pd.DataFrame(counts, list(client.names), list(label.names))

    def split_counts(self) -> pd.DataFrame:
        """Samples, clients × splits."""
        counts = [[len(rows[split]) for split in _SPLITS] for rows in self._rows]
        return pd.DataFrame(counts, list(self.dataset.client.names), [split.name.lower() for split in _SPLITS])

    @cached_property
    def _rows(self) -> list[dict[Split, np.ndarray]]:
        data, none = self.dataset, np.zeros(0, np.int64)
        found = pd.DataFrame({"client": data.client.codes, "split": data.split}).groupby(["client", "split"]).indices
        return [{s: np.asarray(found.get((c, s), none)) for s in _SPLITS} for c in range(len(data.client.names))]


def samples_of_site(dataset: Dataset, site: str) -> Dataset:
    """The samples of the client of this name or, if there is none, all of them under this name."""
    names, notes = dataset.client.names, []
    if site in names and len(names) > 1:
        dataset = dataset[np.flatnonzero(dataset.client.codes == names.index(site))]
    elif len(names) > 1:
        notes.append(f"The data have no client called {site!r}, so all of {listed(names)} count as this site's.")
    client, label = Names.repeat(site, len(dataset)), without_unused(dataset.label)
    return replace(dataset, client=client, label=label, warnings=(*dataset.warnings, *notes))


def _as_two_classes(dataset: Dataset, setting: str) -> Dataset:
    """With the classes `benign` and `attack`."""
    require(
        dataset.windows or benign_class(dataset.label.names) is not None,
        f"{setting} needs a class that is no attack, but none of {listed(dataset.label.names)} is named like one. "
        "Call it `benign` or `normal`, which a schema's classes can do.",
    )
    require(
        dataset.classes in ((), WINDOW_CLASSES),
        f"{setting} does not go with data.attack_types: a model cannot name a type that it has not learnt.",
    )
    return replace(dataset, classes=WINDOW_CLASSES)


@dataclass
class _BenignApart(Partitioner):
    """Deals the benign samples as if there were no attack."""

    partitioner: Partitioner

    def assign(self, dataset: Dataset, seed: int) -> Names:
        benign, whole = ~dataset.is_attack, self.partitioner.assign(dataset, seed)
        require(bool(benign.any()), "split.benign_only is set, but the data hold no benign sample.")
        both = Names.concatenate([whole, self.partitioner.assign(dataset[benign], seed)])
        codes = both.codes[: len(dataset)]
        codes[benign] = both.codes[len(dataset) :]
        return without_unused(Names(codes, both.names))


def _assign(dataset: Dataset, partitioner: Partitioner | None, seed: int, draws: Draws) -> Names:
    """Each sample's client. A global test set that the source brings along belongs to none, and is listed apart."""
    apart = dataset.split == Split.GLOBAL_TEST
    if not apart.any():
        client = partitioner.assign(dataset, seed) if partitioner else dataset.client
        return _in_order_of_names(client) if draws == "by_name" else client
    client = _assign(dataset[~apart], partitioner, seed, draws)
    codes = np.full(len(dataset), len(client.names), np.int32)
    codes[~apart] = client.codes
    return Names(codes, (*client.names, "(test file)"))


def _in_order_of_names(client: Names) -> Names:
    """The order of the clients decides who is drawn, and how sums round, so it must not be the order of a file."""
    order = sorted(range(len(client.names)), key=lambda code: natural_order(client.names[code]))
    return Names(np.argsort(order).astype(np.int32)[client.codes], tuple(client.names[code] for code in order))


def digest_of(dataset: Dataset, hashes: np.ndarray) -> str:
    """Changes with any sample, its label, its client, its flow or its split, and with a row's time."""
    digest = hashlib.sha256(repr((dataset.features, dataset.label.names, dataset.client.names)).encode())
    for array in (hashes, dataset.label.codes, dataset.client.codes, pd.factorize(dataset.group)[0], dataset.split):
        digest.update(array.astype(np.int64).data)
    if dataset.time is not None and not dataset.windows:  # a table has times only where they split it
        digest.update(np.asarray(dataset.time).data)
    return digest.hexdigest()
