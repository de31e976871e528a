"""The arithmetic that scaling windows and encoding tables share."""

from dataclasses import dataclass

import numpy as np


def signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


@dataclass(frozen=True)
class Moments:
    """What a client discloses for standardising: count, mean and sum of squared deviations, for each feature."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, present: np.ndarray) -> "Moments":
        """Of the present values, along the first axis."""
        count = present.sum(0)
        # Measuring from one of the values makes a constant's mean exact, and its squares zero.
        origin = np.where(count, values.max(0, where=present, initial=-np.inf), 0).astype(np.float64)
        mean = origin + (values - origin).sum(0, where=present) / np.maximum(count, 1)
        return cls(count, mean, np.square(values - mean).sum(0, where=present))

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap**2 * self.count * share)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.count, 1))
