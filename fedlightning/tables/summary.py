"""What a client tells the server about its training rows, and how the server adds it up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedlightning.tables.quantiles import Quantiles

MISSING_CATEGORY = ""


def signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


@dataclass(frozen=True)
class NumberSummary:
    """A column of numbers. All but the counts of missing and infinite cells are of the finite values' signed logs.

    Attributes:
        squares: the sum of squared distances from `mean`.
        quantiles: only where rank scaling needs them.
    """

    missing: int
    infinite: int
    finite: int
    mean: float
    squares: float
    quantiles: Quantiles | None

    @classmethod
    def of(cls, numbers: np.ndarray, ranked: bool) -> "NumberSummary":
        logs = signed_log(numbers[np.isfinite(numbers)])
        missing = int(np.count_nonzero(np.isnan(numbers)))
        # Measuring from the first value makes a constant column's mean exact, and its squares zero.
        mean = float(logs[0] + (logs - logs[0]).sum() / len(logs)) if len(logs) else 0.0
        squares = float(np.square(logs - mean).sum())
        quantiles = Quantiles.of(logs) if ranked else None
        return cls(missing, len(numbers) - len(logs) - missing, len(logs), mean, squares, quantiles)

    @classmethod
    def merge(cls, parts: Sequence["NumberSummary"]) -> "NumberSummary":
        counts, means = np.array([part.finite for part in parts]), np.array([part.mean for part in parts])
        first = means[counts.argmax()]
        mean = float(first + (counts * (means - first)).sum() / max(counts.sum(), 1))
        quantiles = [part.quantiles for part in parts if part.quantiles]
        return cls(
            missing=sum(part.missing for part in parts),
            infinite=sum(part.infinite for part in parts),
            finite=int(counts.sum()),
            mean=mean,
            squares=sum(part.squares for part in parts) + float((counts * np.square(means - mean)).sum()),
            quantiles=Quantiles.merge(quantiles) if quantiles else None,
        )


def count_categories(codes: np.ndarray, categories: Sequence[str]) -> Counter[str]:
    """The rows of each category that occurs. `codes` are floats, with NaN for `MISSING_CATEGORY`."""
    found, counts = np.unique(codes, return_counts=True)
    names = [MISSING_CATEGORY if np.isnan(code) else categories[int(code)] for code in found]
    return Counter(dict(zip(names, counts.tolist(), strict=True)))
