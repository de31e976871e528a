"""What ranks send each other. Only tensors, plain values and our own records arrive, so a message cannot run code."""

import io
import pickle
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from fedlightning.simulation import watchdog
from fedlightning.strategies import ModelState, Update

Value = TypeVar("Value")


def gather(fabric: Fabric, value: Value) -> list[Value]:
    """Every rank's value, in rank order."""
    if fabric.world_size == 1:
        return [value]
    mine = torch.frombuffer(bytearray(encode(value)), dtype=torch.uint8)
    sizes = _all_gather(fabric, torch.tensor([len(mine)]))
    messages = _all_gather(fabric, torch.nn.functional.pad(mine, (0, int(max(sizes)) - len(mine))))
    return [value if rank == fabric.global_rank else decode(m.numpy().data) for rank, m in enumerate(messages)]


def encode(value: object) -> bytes:
    content = io.BytesIO()
    pickler = pickle.Pickler(content, protocol=5)
    pickler.dispatch_table = {Tensor: _as_bytes}  # several times faster than torch's own way
    pickler.dump(value)
    return content.getvalue()


def decode(content: bytes | memoryview) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def _all_gather(fabric: Fabric, tensor: Tensor) -> list[Tensor]:
    tensors = [torch.empty_like(tensor) for _ in range(fabric.world_size)]
    with watchdog.waiting():
        torch.distributed.all_gather(tensors, tensor)
    return tensors


def _as_bytes(tensor: Tensor) -> Any:
    array = tensor.numpy(force=True)
    return _from_bytes, (array.tobytes(), array.dtype.str, array.shape)


def _from_bytes(content: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return torch.tensor(np.frombuffer(content, dtype).reshape(shape))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for known in (_from_bytes, ModelState, Update):
            if (known.__module__, known.__qualname__) == (module, name):
                return known
        raise pickle.UnpicklingError(f"A rank sent {module}.{name}, which ranks do not exchange.")
