"""A client's samples, as a LightningDataModule."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import lru_cache

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from fedlightning.dataset import BENIGN, HARMLESS_LABELS, WINDOW_CLASSES, Dataset, Names, Split, attack_flags
from fedlightning.errors import require
from fedlightning.federation.encoders import ENCODERS, Encoder
from fedlightning.federation.messages import Description, SampleKind, Summarise, Summary
from fedlightning.tables.labels import class_key

_ROWS_AT_ONCE = 16_384  # which bounds the memory that working on them takes


class ClientShard(LightningDataModule):
    """One client's rows of a memory-mapped dataset, by split. They are read only when asked for.

    `key` stands for the client in its random draws.
    """

    name: str
    encoder: Encoder
    classes: Sequence[str]

    def __init__(self, name: str, key: int, dataset: Dataset, rows: dict[Split, np.ndarray], batch_size: int) -> None:
        super().__init__()
        self.name, self.key, self.batch_size = name, key, batch_size
        self._dataset, self._rows = dataset, rows

    def size(self, split: Split) -> int:
        return len(self._rows[split])

    def labels(self, split: Split) -> Names:
        """Each sample's label, which for an attack window is its type."""
        return self._dataset.label[self._rows[split]]

    def describe(self) -> Description:
        data = self._dataset
        kind: SampleKind = "inputs" if data.input_shape is not None else "windows" if data.windows else "rows"
        return Description(kind, tuple(data.input_shape or data.x.shape[1:]), data.features, classes_of(data))

    def summarise(self, request: Summarise) -> Summary:
        kind, _, features, classes = request.description
        statistics = [ENCODERS[kind].summarise(part, features, request.encoding) for part in self.parts(Split.TRAIN)]
        y = targets(self.labels(Split.TRAIN), classes, self._dataset.windows)
        return Summary(np.bincount(y, minlength=len(classes)), self.size(Split.GLOBAL_TEST), statistics)

    def use(self, encoder: Encoder, classes: Sequence[str]) -> None:
        """From here on, the shard gives its samples as this encoder makes them, with indices into these classes."""
        self.encoder, self.classes = encoder, classes

    def parts(self, split: Split) -> Iterator[Dataset]:
        """The samples as read, some thousands at a time."""
        rows = self._rows[split]
        return (self._dataset[rows[start : start + _ROWS_AT_ONCE]] for start in range(0, len(rows), _ROWS_AT_ONCE))

    def encoded_parts(self, split: Split) -> Iterator[tuple[Tensor, Tensor]]:
        for part in self.parts(split):
            yield (
                torch.from_numpy(self.encoder(part)),
                torch.from_numpy(targets(part.label, self.classes, part.windows)),
            )

    def tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        """Encoded samples and their class indices."""
        x = torch.empty(self.size(split), *self.encoder.shape, dtype=torch.float32)
        for place, part in zip(x.split(_ROWS_AT_ONCE), self.parts(split), strict=False):
            place.copy_(torch.from_numpy(self.encoder(part)))
        return x, torch.from_numpy(targets(self.labels(split), self.classes, self._dataset.windows))

    def train_dataloader(self) -> DataLoader:
        return self._loader(Split.TRAIN)

    def val_dataloader(self) -> DataLoader:
        return self._loader(Split.VALIDATION)

    def test_dataloader(self) -> DataLoader:
        return self._loader(Split.TEST)

    def _loader(self, split: Split) -> DataLoader:
        return DataLoader(TensorDataset(*self.tensors(split)), self.batch_size, shuffle=split == Split.TRAIN)


def tensors_together(shards: Sequence[ClientShard], split: Split) -> tuple[Tensor, Tensor]:
    """The `tensors` of shards of one dataset, one after another. For small shards this is several times as fast."""
    together = copy(shards[0])
    together._rows = {split: np.concatenate([shard._rows[split] for shard in shards])}
    return together.tensors(split)


def classes_of(dataset: Dataset) -> tuple[str, ...]:
    return dataset.classes or (WINDOW_CLASSES if dataset.windows else dataset.label.names)


def targets(labels: Names, classes: Sequence[str], windows: bool) -> np.ndarray:
    """Each sample's index among a model's classes."""
    found = class_indices(labels.names, tuple(classes), windows)[labels.codes]
    if (found < 0).any():
        unknown = [labels.names[code] for code in np.unique(labels.codes[found < 0])]
        require(
            not unknown,
            f"The model does not know the classes {', '.join(unknown)}; it knows {', '.join(classes)}. "
            f"Leave them out {'of the captures' if windows else 'with --data.drop_classes'}.",
        )
    return found


@lru_cache(16)
def class_indices(labels: tuple[str, ...], classes: tuple[str, ...], windows: bool) -> np.ndarray:
    """Each label's index among a model's classes, or -1 if it has none."""
    if classes == WINDOW_CLASSES:
        return np.where([not name for name in labels], -1, attack_flags(labels, windows)).astype(np.int64)
    labels = tuple(BENIGN if windows and name in HARMLESS_LABELS else name for name in labels)
    by_key = {class_key(name): index for index, name in enumerate(classes)}
    return np.array([classes.index(n) if n in classes else by_key.get(class_key(n), -1) for n in labels], np.int64)
