"""What the federation asks of a client's data, and keeping that data on the device."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedlightning.dataset import Names, Split

BUDGET_BYTES = 2**30


class Shard(Protocol):
    """One client's samples."""

    name: str

    def size(self, split: Split) -> int: ...

    def tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        """Encoded samples and their class indices, on the CPU."""

    def copied(self, split: Split) -> Tensor:
        """For each sample, whether some client trains on an identical one."""

    def labels(self, split: Split) -> Names:
        """Each sample's label, which for an attack window is its type."""


class ResidentShards:
    """Moves a split of a shard to the device on first use. Past the budget, the longest unused ones leave."""

    def __init__(self, shards: Sequence[Shard], device: torch.device, budget_bytes: int = BUDGET_BYTES) -> None:
        self.shards, self.device, self.free_bytes = shards, device, budget_bytes
        self.held: OrderedDict[tuple[int, Split], tuple[Tensor, Tensor]] = OrderedDict()

    def get(self, client: int, split: Split) -> tuple[Tensor, Tensor]:
        key = client, split
        if key not in self.held:
            x, y = self.shards[client].tensors(split)
            self.free_bytes -= x.nbytes + y.nbytes
            while self.free_bytes < 0 and self.held:
                self.free_bytes += sum(tensor.nbytes for tensor in self.held.popitem(last=False)[1])
            self.held[key] = x.to(self.device), y.to(self.device)
        self.held.move_to_end(key)
        return self.held[key]
