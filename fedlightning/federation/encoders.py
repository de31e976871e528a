"""The encoder for each kind of sample. A client summarises its samples, and the server merges the summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedlightning.dataset import Dataset, Feature
from fedlightning.errors import require
from fedlightning.federation.messages import SampleKind
from fedlightning.tables.encoding import TableEncoder, TableEncoding
from fedlightning.traffic.windows.scaling import WindowScaler


class Encoder(Protocol):
    """Turns samples as read into model inputs. It is stored with the model."""

    @staticmethod
    def summarise(samples: Dataset, features: Sequence[Feature], settings: TableEncoding) -> Any: ...

    @classmethod
    def merge(
        cls, statistics: Sequence[Any], shape: Sequence[int], features: Sequence[Feature], settings: TableEncoding, /
    ) -> "Encoder": ...

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoder": ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __call__(self, samples: Dataset, /) -> np.ndarray: ...

    def state(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Unscaled:
    """The encoder of samples that are model inputs already."""

    shape: tuple[int, ...]

    @staticmethod
    def summarise(samples: Dataset, features: Sequence[Feature], settings: object) -> None:
        return None

    @classmethod
    def merge(cls, statistics: Sequence[Any], shape: Sequence[int], features: object, settings: object) -> "Unscaled":
        return cls(tuple(shape))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Unscaled":
        return cls(tuple(state["input_shape"]))

    def __call__(self, samples: Dataset) -> np.ndarray:
        found = list(samples.input_shape or ())
        require(found == list(self.shape), f"The model takes inputs of shape {list(self.shape)} from data modules.")
        return np.asarray(samples.x, np.float32).reshape(len(samples), *self.shape)

    def state(self) -> dict[str, Any]:
        return {"input_shape": list(self.shape)}


ENCODERS: dict[SampleKind, type[Encoder]] = {"windows": WindowScaler, "rows": TableEncoder, "inputs": Unscaled}


def encoder_from_state(state: dict[str, Any]) -> Encoder:
    kind: SampleKind = "inputs" if "input_shape" in state else "rows" if "rules" in state else "windows"
    return ENCODERS[kind].from_state(state)
