"""What the federation asks of a client's data, and keeping that data on the device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fedlightning.dataset import Split

CPU_BUDGET_BYTES = 2**29

Samples = tuple[Tensor, Tensor]


class Shard(Protocol):
    """One client's samples."""

    name: str

    def size(self, split: Split) -> int: ...

    def tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        """Encoded samples and their class indices, on the CPU."""


class ResidentShards:
    """Moves samples to the device on first use, and keeps them if their whole split fits in what is left of the budget.

    A larger split is encoded anew at each use: clients drawn at random would seldom be found in a part of it.
    `together` gives several shards' samples at once.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        device: torch.device,
        budget_bytes: int | None = None,
        together: Callable[[Any, Split], Samples] | None = None,
    ) -> None:
        if budget_bytes is None:
            budget_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else CPU_BUDGET_BYTES
        self.shards, self.device, self.free_bytes, self.together = shards, device, budget_bytes, together
        splits = [Split.TRAIN, Split.VALIDATION, Split.TEST, Split.GLOBAL_TEST]
        self.sizes = {split: [shard.size(split) for shard in shards] for split in splits}
        self.kept: dict[Split, bool] = {}
        self.held: dict[tuple[int, Split], Samples] = {}

    def get(self, clients: Sequence[int], split: Split) -> tuple[Tensor, Tensor]:
        """The samples of these clients, one after another."""
        missing = [client for client in clients if (client, split) not in self.held]
        loaded = self._load(missing, split) if missing else {}
        xs, ys = zip(*(loaded.get(client) or self.held[client, split] for client in clients), strict=True)
        return (torch.cat(xs), torch.cat(ys)) if len(clients) > 1 else (xs[0], ys[0])

    def _load(self, clients: list[int], split: Split) -> dict[int, Samples]:
        shards, sizes = [self.shards[client] for client in clients], [self.sizes[split][client] for client in clients]
        if self.together and len(shards) > 1:
            xs, ys = (part.to(self.device).split(sizes) for part in self.together(shards, split))
            # As copies, aligned in memory as a lone client's are: the rounding of MKL's products can depend on that.
            parts = [(x.clone(), y.clone()) for x, y in zip(xs, ys, strict=True)]
        else:
            parts = [(x.to(self.device), y.to(self.device)) for x, y in (shard.tensors(split) for shard in shards)]
        if sum(sizes) and split not in self.kept:
            needed = sum(x.nbytes + y.nbytes for x, y in parts) // sum(sizes) * sum(self.sizes[split])
            self.kept[split] = needed <= self.free_bytes
            self.free_bytes -= needed * self.kept[split]
        loaded = dict(zip(clients, parts, strict=True))
        if self.kept.get(split):
            self.held |= {(client, split): samples for client, samples in loaded.items()}
        return loaded
