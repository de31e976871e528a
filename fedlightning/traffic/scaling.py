"""Scaling of windows: a signed log where a feature asks for it, then the clients' merged training moments."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np

from fedlightning.dataset import Dataset
from fedlightning.errors import require
from fedlightning.moments import Moments, signed_log
from fedlightning.traffic.features import FEATURES, carried_fields

# The IP protocol tells which other headers a packet has. Nothing would tell an average Modbus header from none, so its
# protocol id, which is always 0, marks it.
_MODBUS_PROTOCOL = [feature.name for feature in FEATURES].index("modbus_protocol")
_MODBUS_MARK = 2.0


@dataclass(frozen=True)
class WindowScaler:
    """Turns raw windows into model inputs. Padding and absent fields are zero; what never varied is only centred."""

    packets: int
    columns: list[str]
    mean: list[float]
    deviation: list[float]

    @classmethod
    def fit(cls, clients: Iterable[Dataset]) -> "WindowScaler":
        """Merge the moments of each client's training windows, given whole or in parts."""
        summaries = []
        for windows in clients:
            as_packets = -1, len(windows.features)
            summaries.append(Moments.of(_logged(windows).reshape(as_packets), _present(windows).reshape(as_packets)))
        merged = reduce(Moments.merge, summaries)
        deviation = np.where(merged.deviation > 0, merged.deviation, 1.0)
        columns = [feature.name for feature in windows.features]
        return cls(windows.x.shape[1], columns, merged.mean.tolist(), deviation.tolist())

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
        x = _logged(windows)
        x -= np.array(self.mean, np.float32)
        x /= np.array(self.deviation, np.float32)
        present = _present(windows)
        x[~present] = 0
        if windows.features == FEATURES:
            x[..., _MODBUS_PROTOCOL] += _MODBUS_MARK * present[..., _MODBUS_PROTOCOL]
        return x

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "WindowScaler":
        return cls(**state)


def _logged(windows: Dataset) -> np.ndarray:
    x = np.array(windows.x, np.float32)
    logged = np.array([feature.kind == "log" for feature in windows.features])
    return np.where(logged, signed_log(x), x)


def _present(windows: Dataset) -> np.ndarray:
    """False for padding, and for the fields of a header that a packet lacks.

    Counted as zeros, absent fields would set each protocol so far from the others that sizes within one hardly differ.
    """
    real = (np.arange(windows.x.shape[1]) < windows.length[:, None])[..., None]
    return real & carried_fields(windows.x) if windows.features == FEATURES else np.broadcast_to(real, windows.x.shape)
