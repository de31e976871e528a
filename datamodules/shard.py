"""A client's samples, as a LightningDataModule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from fedlightning.dataset import Dataset, Names, Split

_ROWS_AT_ONCE = 16_384


def in_parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Some thousands of rows at a time, which bounds the memory that working on them takes."""
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


class Encoder(Protocol):
    """Turns samples as read into model inputs. It is stored with the model."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __call__(self, samples: Dataset, /) -> np.ndarray: ...

    def state(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Pool:
    """What all shards draw on. `y` is each sample's class, and `copied` whether an identical one trains."""

    dataset: Dataset
    encoder: Encoder
    y: np.ndarray
    copied: np.ndarray


class ClientShard(LightningDataModule):
    """One client's rows of the pool, by split. They are encoded when asked for, so an idle client costs no memory."""

    name: str

    def __init__(self, name: str, pool: Pool, rows: dict[Split, np.ndarray], batch_size: int) -> None:
        super().__init__()
        self.name, self.pool, self.rows, self.batch_size = name, pool, rows, batch_size

    def size(self, split: Split) -> int:
        return len(self.rows[split])

    def parts(self, split: Split) -> Iterator[tuple[Tensor, Tensor]]:
        """Encoded samples and their class indices, some thousands at a time."""
        for rows in in_parts(self.rows[split]):
            yield torch.from_numpy(self.pool.encoder(self.pool.dataset[rows])), torch.from_numpy(self.pool.y[rows])

    def tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        x = torch.empty(self.size(split), *self.pool.encoder.shape, dtype=torch.float32)
        for place, (part, _) in zip(x.split(_ROWS_AT_ONCE), self.parts(split), strict=False):
            place.copy_(part)
        return x, torch.from_numpy(self.pool.y[self.rows[split]])

    def copied(self, split: Split) -> Tensor:
        return torch.from_numpy(self.pool.copied[self.rows[split]])

    def labels(self, split: Split) -> Names:
        return self.pool.dataset.label[self.rows[split]]

    def train_dataloader(self) -> DataLoader:
        return self._loader(Split.TRAIN)

    def val_dataloader(self) -> DataLoader:
        return self._loader(Split.VALIDATION)

    def test_dataloader(self) -> DataLoader:
        return self._loader(Split.TEST)

    def _loader(self, split: Split) -> DataLoader:
        return DataLoader(TensorDataset(*self.tensors(split)), self.batch_size, shuffle=split == Split.TRAIN)
