"""All that passes between the server and a client: records of plain values and tensors, and their bytes."""

import json
import math
from collections import Counter
from dataclasses import fields, is_dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlightning.dataset import Feature, Split
from fedlightning.federation.uploads import CompressedUpdate, Packed
from fedlightning.models.metrics import Tally
from fedlightning.moments import Moments
from fedlightning.strategies import ModelState, Update
from fedlightning.tables.encoding import TableEncoding
from fedlightning.tables.quantiles import Quantiles
from fedlightning.tables.summary import NumberSummary
from fedlightning.training.settings import LocalSettings

SampleKind = Literal["windows", "rows", "inputs"]


class Describe(NamedTuple):
    """Asks for a `Description`."""


class Description(NamedTuple):
    """What a client's samples look like, as read. The server merges all clients' into one."""

    kind: SampleKind
    shape: tuple[int, ...]
    features: tuple[Feature, ...]
    classes: tuple[str, ...]


class Summarise(NamedTuple):
    """Asks for a `Summary` of the training samples, in the features and classes of the merged description."""

    description: Description
    encoding: TableEncoding


class Summary(NamedTuple):
    """`statistics` are what the encoder is fitted to, with an entry for each few thousand samples."""

    class_counts: np.ndarray
    global_test_samples: int
    statistics: list[Any]


class Setup(NamedTuple):
    """What clients need in order to encode their samples and build the model. It asks for no answer."""

    classes: tuple[str, ...]
    encoder: dict[str, Any]
    class_counts: np.ndarray
    model_counts: Tensor | None = None


class SummariseEncoded(NamedTuple):
    """Asks for the tensor that the model's `summarise` gives for the encoded training samples."""


class Train(NamedTuple):
    """Asks for an `Update`. In round 0 a client fine-tunes instead, and the result is its own model.

    Attributes:
        best_round: The best so far. A client keeps what its own model was then.
        proximal: FedProx's μ.
        correction: What is added to each gradient.
    """

    round: int
    best_round: int
    model: ModelState
    local: LocalSettings
    learning_rate: float
    proximal: float | None = None
    correction: Tensor | None = None


class Evaluate(NamedTuple):
    """Asks for a `Tally` of one split: by the model as it is or, given a round, by the client's own of that round."""

    split: Split
    model: ModelState
    personal_round: int | None = None


Request = Describe | Summarise | Setup | SummariseEncoded | Train | Evaluate
RECORDS: tuple[type, ...] = (
    *(Describe, Description, Summarise, Summary, Setup, SummariseEncoded, Train, Update, Evaluate, Tally),
    *(Feature, LocalSettings, ModelState, Moments, NumberSummary, Quantiles, TableEncoding),
    *(CompressedUpdate, Packed),
)
_CONTAINERS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "Counter": lambda pairs: Counter(dict(pairs)),
}
_HEADER_BYTES = 8


def to_bytes(value: object) -> bytes:
    """The length of a JSON text, that text, and the contents of the arrays that it lists."""
    arrays = []

    def packed(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor | np.ndarray):
            array = value.numpy(force=True) if isinstance(value, Tensor) else value
            arrays.append(array.tobytes())
            return ["tensor" if isinstance(value, Tensor) else "array", array.dtype.str, array.shape]
        if isinstance(value, dict):
            return [type(value).__name__, *map(packed, value.items())]
        parts = [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else value
        return [type(value).__name__, *map(packed, parts)]

    text = json.dumps(packed(value), separators=(",", ":")).encode()
    content = b"".join([len(text).to_bytes(_HEADER_BYTES), text, *arrays])
    arrays.clear()  # `packed` refers to itself, and would hold them until the garbage collector comes
    return content


def from_bytes(content: bytes | memoryview, records: tuple[type, ...] = RECORDS) -> Any:
    """Only arrays, plain values and these records arise, so a message cannot run code. Raises `ValueError`."""
    known, offset = {record.__name__: record for record in records}, int.from_bytes(content[:_HEADER_BYTES])
    offset += _HEADER_BYTES

    def unpacked(value: Any) -> Any:
        nonlocal offset
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind in ("tensor", "array"):
            dtype, shape = np.dtype(parts[0]), parts[1]
            if dtype.kind not in "biuf" or min(shape, default=0) < 0:
                raise ValueError(f"an array of {dtype} and the shape {shape}")
            array = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            return torch.tensor(array) if kind == "tensor" else array.copy()
        return _CONTAINERS[kind](map(unpacked, parts)) if kind in _CONTAINERS else known[kind](*map(unpacked, parts))

    try:
        return unpacked(json.loads(bytes(content[_HEADER_BYTES:offset])))
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    finally:
        content = b""  # as in `to_bytes`
