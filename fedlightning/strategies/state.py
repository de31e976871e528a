"""A strategy's state as tensors and plain values, which a checkpoint can hold without code."""

import hashlib
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlightning.errors import require
from fedlightning.strategies.strategy import ModelState, Strategy

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SEQUENCES["ModelState"] = ModelState._make
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict, Counter)}


class _NotData(Exception):
    pass


def stored_state(strategy: Strategy) -> dict[str, Any]:
    """A copy of `state_dict`. For a strategy of your own that does not define one, of all its attributes."""
    state, kind = strategy.state_dict(), type(strategy)
    if "state_dict" not in vars(kind) and not kind.__module__.startswith(f"{__package__}."):
        state = vars(strategy) | state
    stored = {}
    for name, value in state.items():
        try:
            stored[name] = _packed(value)
        except _NotData:
            stored[name] = ["fingerprint", _fingerprint(value)]
    return stored


def restore_state(strategy: Strategy, stored: dict[str, Any]) -> None:
    """What could not be stored must still be as `prepare` leaves it."""
    state = {}
    for name, value in stored.items():
        present = getattr(strategy, name, None)
        if isinstance(value, list) and value[0] == "fingerprint":
            require(
                value[1] == _fingerprint(present),
                f"The run cannot go on from its checkpoint: {type(strategy).__name__}.{name} has changed during the "
                "run, and is of a kind that a checkpoint cannot hold. Give the strategy a state_dict and a "
                "load_state_dict of tensors and plain values, and start a new run.",
            )
        else:
            state[name] = unpacked(value, present)
    if stored:
        strategy.load_state_dict(state)


def _packed(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["numpy", torch.tensor(np.array(value))]
    if kind.__name__ in _SEQUENCES:
        return [kind.__name__, list(map(_packed, value))]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [[_packed(key), _packed(inner)] for key, inner in value.items()]]
    if kind is defaultdict:
        return ["defaultdict", _packed((getattr(value.default_factory, "__name__", None), dict(value)))]
    if kind is deque:
        return ["deque", _packed((list(value), value.maxlen))]
    if kind is np.random.Generator:
        return ["numpy generator", _packed(value.bit_generator.state)]
    if kind is torch.Generator:
        return ["torch generator", value.get_state()]
    if kind is random.Random:
        return ["generator", _packed(value.getstate())]
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return ["state_dict", _packed(value.state_dict())]
    if (is_dataclass(kind) and hasattr(value, "__dict__")) or hasattr(kind, "_fields"):
        fields = vars(value) if is_dataclass(kind) else value._asdict()
        return ["record", _packed((kind.__module__, kind.__qualname__, fields))]
    raise _NotData


def unpacked(value: Any, present: Any = None) -> Any:
    """`present` is what a new strategy has in this place. Networks, optimisers and parameters are filled in place."""
    if isinstance(value, Tensor) and isinstance(present, Tensor) and present.requires_grad:
        present.detach().copy_(value)
        return present
    if not isinstance(value, list):
        return value.clone() if isinstance(value, Tensor) else value
    kind, content = value
    if kind == "numpy":
        return content.numpy().copy()[()]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(unpacked, content))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({unpacked(key): unpacked(inner) for key, inner in content})
    return _object(kind, unpacked(content), present)


def _object(kind: str, content: Any, present: Any) -> Any:
    if kind == "deque":
        return deque(*content)
    if kind == "numpy generator":
        made: Any = np.random.default_rng() if present is None else present
        made.bit_generator.state = content
    elif kind == "torch generator":
        made = torch.Generator().set_state(content)
    elif kind == "generator":
        made = random.Random()
        made.setstate(content)
    elif kind == "defaultdict":
        default = getattr(present, "default_factory", _DEFAULTS.get(content[0]))
        made = defaultdict(default, content[1]) if default or not content[0] else None
    elif kind == "state_dict":
        made = present
        if hasattr(made, "load_state_dict"):
            made.load_state_dict(content)
    else:
        made = _record(type(present), *content)
    require(
        made is not None,
        f"The run cannot go on from its checkpoint: the strategy held a {kind} that it does not make in `prepare`. "
        "Give it a state_dict and a load_state_dict of tensors and plain values, and start a new run.",
    )
    return made


def _record(present: Any, module: str, name: str, fields: dict[str, Any]) -> Any:
    """A dataclass or named tuple of a module that is loaded already. None of its code runs."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    kind = present if present.__qualname__ == name else kind
    if isinstance(kind, type) and issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return None
    record = object.__new__(kind)
    vars(record).update(fields)
    return record


def _fingerprint(value: Any) -> str:
    try:
        return hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
    except (pickle.PicklingError, TypeError, AttributeError):  # a lambda, a lock or an open file
        return type(value).__name__
