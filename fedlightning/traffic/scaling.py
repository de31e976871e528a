"""Scaling of windows: a signed log where a feature asks for it, then the clients' merged training moments."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np

from fedlightning.dataset import Dataset
from fedlightning.errors import require


@dataclass(frozen=True)
class Moments:
    """What a client discloses for scaling: its packet count, and each feature's mean and sum of squared deviations."""

    count: int
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        mean = values.mean(0, dtype=np.float64)
        return cls(len(values), mean, np.square(values - mean).sum(0))

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * self.count * other.count / count
        return Moments(count, self.mean + gap * other.count / count, squares)


@dataclass(frozen=True)
class WindowScaler:
    """Turns raw windows into model inputs. Padding stays zero, and a feature that never varied is only centred."""

    packets: int
    columns: list[str]
    mean: list[float]
    deviation: list[float]

    @classmethod
    def fit(cls, clients: Iterable[Dataset]) -> "WindowScaler":
        """Merge the moments of each client's real training packets."""
        summaries = []
        for windows in clients:
            if windows.length.any():
                summaries.append(Moments.of(_logged(windows)[_real(windows)]))
        require(bool(summaries), "The training windows hold no packets. Check the files under data.path.")
        merged = reduce(Moments.merge, summaries)
        deviation = np.sqrt(merged.squares / merged.count)
        deviation[deviation <= 1e-7 * np.abs(merged.mean)] = 1.0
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
        x[~_real(windows)] = 0
        return x

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "WindowScaler":
        return cls(**state)


def _logged(windows: Dataset) -> np.ndarray:
    x = np.array(windows.x, np.float32)
    logged = np.array([feature.kind == "log" for feature in windows.features])
    return np.where(logged, np.copysign(np.log1p(np.abs(x)), x), x)


def _real(windows: Dataset) -> np.ndarray:
    return np.arange(windows.x.shape[1]) < windows.length[:, None]
