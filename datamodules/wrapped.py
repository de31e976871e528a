"""Clients that bring their own LightningDataModules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fedlightning.dataset import Dataset, Feature, Names, Source, Split
from fedlightning.errors import require
from fedlightning.seeds import Purpose, torch_seed
from fedlightning.tables.labels import MAX_CLASSES

_LOADERS = {Split.TRAIN: "train_dataloader", Split.VALIDATION: "val_dataloader", Split.TEST: "test_dataloader"}


@dataclass
class DataModules(Source):
    """A LightningDataModule for each client, whose loaders give batches of inputs and class indices.

    The samples are read once, as float32, and reach the model as they are. `split` divides those of a module that has
    only a training loader.

    Args:
        datamodules: The modules, by client name.
        classes: The classes' names, in the order of their indices. With null, the indices.
        simulated: Whether the samples are made up, which every output then says.
    """

    datamodules: dict[str, LightningDataModule]
    classes: list[str] | None = None
    simulated: bool = False

    def load(self, seed: int) -> Dataset:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch_seed(seed, Purpose.SPLIT))  # for `random_split` and the like
            batches = [
                (client, split, *_checked(batch, name))
                for client, (name, module) in enumerate(self.datamodules.items())
                for split, batch in _batches(module)
            ]
        require(bool(batches), "The clients' loaders give no samples.")
        clients, splits, xs, ys = zip(*batches, strict=True)
        shapes, y, sizes = {tuple(x.shape[1:]) for x in xs}, torch.cat(ys).numpy(), list(map(len, ys))
        require(len(shapes) == 1, f"All samples must have one shape, but the loaders give {sorted(shapes)}.")
        count, shape = len(self.classes) if self.classes else MAX_CLASSES, shapes.pop()
        require(
            0 <= y.min() <= y.max() < count, f"Labels must lie between 0 and {count - 1}, not {y.min()} and {y.max()}."
        )
        client = Names(np.repeat(clients, sizes).astype(np.int32), tuple(map(str, self.datamodules)))
        return Dataset(
            x=torch.cat(xs).reshape(len(y), -1).numpy(),
            features=tuple(Feature(f"input {index}") for index in range(math.prod(shape))),
            label=Names(y.astype(np.int32), tuple(self.classes or map(str, range(y.max() + 1)))),
            client=client,
            origin=client,
            length=np.ones(len(y), np.int16),
            group=np.arange(len(y)),
            split=np.repeat(splits, sizes).astype(np.int8),
            simulated=self.simulated,
            input_shape=shape,
        )


def _batches(module: LightningDataModule) -> Iterator[tuple[Split, Any]]:
    hooks = {split: hook for split, hook in _LOADERS.items() if is_overridden(hook, module, LightningDataModule)}
    module.prepare_data()
    module.setup("fit")
    for split, hook in hooks.items():
        if split == Split.TEST:
            module.setup("test")
        loader = getattr(module, hook)()
        if isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset):
            # In a fixed order and with the last batch: the federation shuffles and batches.
            loader = DataLoader(loader.dataset, 1024, sampler=sorted(loader.sampler), collate_fn=loader.collate_fn)
        yield from ((Split.UNDECIDED if list(hooks) == [Split.TRAIN] else split, batch) for batch in loader)


def _checked(batch: Any, client: str) -> tuple[Tensor, Tensor]:
    pair = isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)
    require(pair and batch[0].ndim > 1, f"The loaders of {client!r} must give two tensors a batch: inputs and labels.")
    x, y = batch[0].detach().cpu().float(), batch[1].cpu().flatten()
    require(
        len(y) == len(x) and bool((y == y.long()).all()), f"The labels of {client!r} must be a class index a sample."
    )
    require(
        bool(x.isfinite().all()), f"Some inputs of {client!r} are NaN or infinite. Replace them in its data module."
    )
    return x, y.long()
