"""Scaling of windows: a signed log where a feature asks for it, then the clients' merged training moments."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np

from fedlightning.dataset import Dataset, Feature
from fedlightning.errors import require
from fedlightning.moments import Moments, signed_log
from fedlightning.runs.formats import from_stored
from fedlightning.traffic.windows.features import FEATURES, WITH_CONTEXT, carried_fields

# The IP protocol tells which other headers a packet has. Nothing would tell an average Modbus header from none, so its
# protocol id, which is always 0, marks it.
_MODBUS_PROTOCOL = [feature.name for feature in FEATURES].index("modbus_protocol")
_MODBUS_MARK = 2.0
_OURS = (FEATURES, WITH_CONTEXT)


@dataclass(frozen=True)
class WindowScaler:
    """Turns raw windows into model inputs. Padding and absent fields are zero; what never varied is only centred."""

    packets: int
    columns: list[str]
    mean: list[float]
    deviation: list[float]

    @staticmethod
    def summarise(samples: Dataset, features: Sequence[Feature], settings: object) -> Moments:
        """What a client discloses of some training windows."""
        _, values, present = _packets(samples.x, samples.length, samples.features)
        return Moments.of(values.T.copy(), present.T.copy())

    @classmethod
    def merge(
        cls, statistics: Sequence[Moments], shape: Sequence[int], features: Sequence[Feature], settings: object
    ) -> "WindowScaler":
        merged = reduce(Moments.merge, statistics)
        deviation = np.where(merged.deviation > 0, merged.deviation, 1.0)
        return cls(shape[0], [feature.name for feature in features], merged.mean.tolist(), deviation.tolist())

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "WindowScaler":
        return from_stored(cls, state)

    @property
    def shape(self) -> tuple[int, int]:
        return self.packets, len(self.columns)

    def __call__(self, windows: Dataset) -> np.ndarray:
        """float32 [windows, packets, features]."""
        require(
            windows.x.shape[1:] == self.shape and [feature.name for feature in windows.features] == self.columns,
            f"The model takes windows of {self.packets} packets with the features {', '.join(self.columns)}, but "
            f"these samples have the shape {windows.x.shape[1:]} and other features. Give data of the kind it was "
            "trained on.",
        )
        return self.scale(windows.x, windows.length, windows.features)

    def scale(self, raw: np.ndarray, length: np.ndarray, features: tuple[Feature, ...]) -> np.ndarray:
        real, values, present = _packets(raw, length, features)
        values -= np.array(self.mean, np.float32)[:, None]
        values /= np.array(self.deviation, np.float32)[:, None]
        values = np.where(present, values, 0)
        if features in _OURS:
            values[_MODBUS_PROTOCOL] += _MODBUS_MARK * present[_MODBUS_PROTOCOL]
        x = np.zeros((len(raw) * self.packets, len(self.columns)), np.float32)
        x[real] = values.T
        return x.reshape(len(raw), *self.shape)

    def state(self) -> dict[str, Any]:
        return asdict(self)


def _packets(x: np.ndarray, length: np.ndarray, features: tuple[Feature, ...]) -> tuple[np.ndarray, ...]:
    """The places of the real packets, their logged values [features, packets], and which of those they have.

    Counted as zeros, absent fields would set each protocol so far from the others that sizes within one hardly differ.
    """
    real = np.flatnonzero(np.arange(x.shape[1]) < length[:, None])
    values = np.asarray(x).reshape(-1, len(features)).take(real, 0).T.astype(np.float32, order="C")
    present = carried_fields(values) if features in _OURS else np.ones(values.shape, bool)
    logged = [feature.kind == "log" for feature in features]
    values[logged] = signed_log(values[logged])
    return real, values, present
