"""From a source's samples to the clients' shards."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlightning.dataset import HARMLESS_LABELS, WINDOW_CLASSES, Dataset, Names, Split
from fedlightning.errors import require

from .controls import Control
from .partitioners import Partitioner
from .shard import ClientShard, Encoder, Pool, in_parts
from .splits import SplitSettings, draw_split, sample_hashes, split_additions, thin_training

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

    @classmethod
    def deal(
        cls,
        dataset: Dataset,
        settings: SplitSettings,
        partitioner: Partitioner | None,
        seed: int,
        control: Control = _NO_CONTROL,
        added: Dataset | None = None,
    ) -> "Clients":
        """Split, then partition: the test samples are the same whichever way the clients are cut."""
        require(len(dataset) > 0, "The data hold no samples. Check data.path.")
        split, hashes = draw_split(dataset, settings, seed), sample_hashes(dataset)
        client = _assign(dataset, partitioner, seed)
        require(
            len(client.names) <= MAX_CLIENTS, f"A run takes {MAX_CLIENTS:,} clients at most, not {len(client.names):,}."
        )
        control.hold_out(dataset, client, split)
        notes = thin_training(dataset, split, hashes, settings, seed)
        digest = digest_of(dataset, hashes)
        if added:
            require(not partitioner, "Simulated episodes belong to the sites. Set partition to null, or them to 0.")
            own = split_additions(added, dataset, split, settings.validation, seed)
            if control.unseen_client in added.client.names:
                own[added.client.codes == added.client.names.index(control.unseen_client)] = Split.UNDECIDED
            added = replace(added, split=own)[np.flatnonzero(own != Split.UNDECIDED)]
            notes.append(f"{len(added):,} simulated windows are added to training and validation. None is tested.")
            dataset = Dataset.concatenate([replace(dataset, split=split), added])
            split, client, hashes = dataset.split, dataset.client, np.concatenate([hashes, sample_hashes(added)])
        client = control.regroup(client, split)
        require(bool((split == Split.TRAIN).any()), "The data hold no training samples. Check data.path.")
        idle = np.setdiff1d(client.codes[split != Split.GLOBAL_TEST], client.codes[split == Split.TRAIN])
        if len(idle) and control == _NO_CONTROL:
            notes.append(f"{len(idle):,} client(s) have no training samples, such as {client.names[idle[0]]!r}.")
        dealt = replace(dataset, split=split, client=client, warnings=(*dataset.warnings, *notes))
        return cls(dealt, hashes, digest, len(added or ()))

    @classmethod
    def for_testing(cls, dataset: Dataset) -> "Clients":
        """Every sample is a test sample of the client that the source gives it."""
        return cls(replace(dataset, split=np.full(len(dataset), Split.TEST, np.int8)), np.zeros(len(dataset)), "")

    @property
    def classes(self) -> tuple[str, ...]:
        return WINDOW_CLASSES if self.dataset.windows else self.dataset.label.names

    @property
    def test_split(self) -> Split:
        """Where no global test set is set aside, the clients' test samples together are it."""
        return Split.GLOBAL_TEST if (self.dataset.split == Split.GLOBAL_TEST).any() else Split.TEST

    def training_sets(self) -> Iterator[Dataset]:
        """Each client's training samples as read, a large client's in parts, for the summaries that it discloses."""
        return (self.dataset[part] for rows in self._rows for part in in_parts(rows[Split.TRAIN]))

    def shards(self, encoder: Encoder, classes: Sequence[str], batch_size: int) -> list[ClientShard]:
        copied = pd.Series(self.hashes).isin(self.hashes[self.dataset.split == Split.TRAIN]).to_numpy()
        pool = Pool(self.dataset, encoder, self.targets(classes), copied)
        names = self.dataset.client.names
        return [ClientShard(name, pool, rows, batch_size) for name, rows in zip(names, self._rows, strict=True)]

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

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """Each sample's index among a model's classes."""
        label = self.dataset.label
        if self.dataset.windows:
            return np.array([name not in HARMLESS_LABELS for name in label.names], np.int64)[label.codes]
        index = {name.casefold(): position for position, name in enumerate(classes)}
        unknown = [label.names[code] for code in np.unique(label.codes) if label.names[code].casefold() not in index]
        require(
            not unknown,
            f"The model does not know the classes {', '.join(unknown)}; it knows {', '.join(classes)}. "
            "Leave them out with --data.drop_classes.",
        )
        return np.array([index.get(name.casefold(), -1) for name in label.names])[label.codes]


def _assign(dataset: Dataset, partitioner: Partitioner | None, seed: int) -> Names:
    """Each sample's client. A global test set that the source brings along belongs to none, and is listed apart."""
    apart = dataset.split == Split.GLOBAL_TEST
    if not apart.any():
        return partitioner.assign(dataset, seed) if partitioner else dataset.client
    client = _assign(dataset[~apart], partitioner, seed)
    codes = np.full(len(dataset), len(client.names), np.int32)
    codes[~apart] = client.codes
    return Names(codes, (*client.names, "(test file)"))


def digest_of(dataset: Dataset, hashes: np.ndarray) -> str:
    """Changes with any sample, its label, its client, its flow or its split."""
    digest = hashlib.sha256(repr((dataset.features, dataset.label.names, dataset.client.names)).encode())
    for array in (hashes, dataset.label.codes, dataset.client.codes, pd.factorize(dataset.group)[0], dataset.split):
        digest.update(array.astype(np.int64).data)
    return digest.hexdigest()
