"""What the federation asks of a client's data, and keeping that data on the device."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedlightning.dataset import Split

CPU_BUDGET_BYTES = 2**29


class Shard(Protocol):
    """One client's samples."""

    name: str

    def size(self, split: Split) -> int: ...

    def tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        """Encoded samples and their class indices, on the CPU."""


class ResidentShards:
    """Moves samples to the device on first use, and keeps them if their whole split fits in what is left of the budget.

    A larger split is encoded anew at each use: clients drawn at random would seldom be found in a part of it.
    """

    def __init__(self, shards: Sequence[Shard], device: torch.device, budget_bytes: int | None = None) -> None:
        if budget_bytes is None:
            budget_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else CPU_BUDGET_BYTES
        self.shards, self.device, self.free_bytes = shards, device, budget_bytes
        splits = [Split.TRAIN, Split.VALIDATION, Split.TEST, Split.GLOBAL_TEST]
        self.sizes = {split: [shard.size(split) for shard in shards] for split in splits}
        self.kept: dict[Split, bool] = {}
        self.held: dict[tuple[int, Split], tuple[Tensor, Tensor]] = {}

    def get(self, clients: Sequence[int], split: Split) -> tuple[Tensor, Tensor]:
        """The samples of these clients, one after another."""
        xs, ys = zip(*(self.held.get((client, split)) or self._load(client, split) for client in clients), strict=True)
        return (torch.cat(xs), torch.cat(ys)) if len(clients) > 1 else (xs[0], ys[0])

    def _load(self, client: int, split: Split) -> tuple[Tensor, Tensor]:
        x, y = (part.to(self.device) for part in self.shards[client].tensors(split))
        if len(y) and split not in self.kept:
            needed = (x.nbytes + y.nbytes) // len(y) * sum(self.sizes[split])
            self.kept[split] = needed <= self.free_bytes
            self.free_bytes -= needed * self.kept[split]
        if self.kept.get(split):
            self.held[client, split] = x, y
        return x, y
