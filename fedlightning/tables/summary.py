"""What a client tells the server about its training rows, and how the server adds it up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fedlightning.moments import Moments, signed_log
from fedlightning.tables.quantiles import Quantiles

MISSING_CATEGORY = ""


@dataclass(frozen=True)
class NumberSummary:
    """A column of numbers. `moments` and, where rank scaling needs them, `quantiles` are of the finite signed logs."""

    missing: int
    infinite: int
    moments: Moments
    quantiles: Quantiles | None

    @classmethod
    def of(cls, numbers: np.ndarray, ranked: bool) -> "NumberSummary":
        logs, finite = signed_log(numbers), np.isfinite(numbers)
        missing, infinite = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())
        return cls(missing, infinite, Moments.of(logs, finite), Quantiles.of(logs[finite]) if ranked else None)

    @classmethod
    def merge(cls, parts: Sequence["NumberSummary"]) -> "NumberSummary":
        quantiles = [part.quantiles for part in parts if part.quantiles]
        return cls(
            missing=sum(part.missing for part in parts),
            infinite=sum(part.infinite for part in parts),
            moments=reduce(Moments.merge, (part.moments for part in parts)),
            quantiles=Quantiles.merge(quantiles) if quantiles else None,
        )


ColumnSummary = NumberSummary | Counter[str]


def count_categories(codes: np.ndarray, categories: Sequence[str]) -> Counter[str]:
    """The rows of each category that occurs. `codes` are floats, with NaN for `MISSING_CATEGORY`."""
    found, counts = np.unique(codes, return_counts=True)
    names = [MISSING_CATEGORY if np.isnan(code) else categories[int(code)] for code in found]
    return Counter(dict(zip(names, counts.tolist(), strict=True)))
