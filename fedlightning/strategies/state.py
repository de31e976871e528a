"""A strategy's attributes as tensors and plain values, which a checkpoint can hold without code."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlightning.strategies.strategy import ModelState, Strategy

_KINDS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "ModelState": ModelState._make}


class _NotData(Exception):
    pass


def state_of(strategy: Strategy) -> dict[str, Any]:
    """A copy. Attributes of other kinds, such as functions, are left to the constructor."""
    state = {}
    for name, value in vars(strategy).items():
        with suppress(_NotData):
            state[name] = _packed(value)
    return state


def restore_state(strategy: Strategy, state: dict[str, Any]) -> None:
    vars(strategy).update({name: _unpacked(value) for name, value in state.items()})


def _packed(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "bif":
        return ["numpy", torch.tensor(np.array(value))]
    if type(value) is dict:
        return ["dict", [[_packed(key), _packed(inner)] for key, inner in value.items()]]
    if type(value).__name__ in _KINDS:
        return [type(value).__name__, list(map(_packed, value))]
    raise _NotData


def _unpacked(value: Any) -> Any:
    if not isinstance(value, list):
        return value.clone() if isinstance(value, Tensor) else value
    kind, content = value
    if kind == "numpy":
        return content.numpy().copy()[()]
    if kind == "dict":
        return {_unpacked(key): _unpacked(inner) for key, inner in content}
    return _KINDS[kind](map(_unpacked, content))
