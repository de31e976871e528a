"""Rows → bounded float32 vectors, by rules fitted from the clients' merged training summaries."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from fedlightning.dataset import Dataset, Feature
from fedlightning.errors import UserError
from fedlightning.moments import signed_log
from fedlightning.runs.formats import from_stored
from fedlightning.tables.cells import number_name, read_number
from fedlightning.tables.names import find_columns
from fedlightning.tables.summary import MISSING_CATEGORY, NumberSummary, count_categories

BOUND = 10.0
MAX_WIDTH = 4_096
_BLOCK_ROWS = 16_384  # rows are transposed a block at a time, which spares memory and the processor's cache


@dataclass(frozen=True)
class TableEncoding:
    """How a table's cells become a model's inputs.

    Args:
        scaling: `log` takes a number's signed logarithm and standardises it; `rank` gives its place among the
            training values.
        categories: `one_hot` gives each category an input; `code` gives each column one standardised number.
        max_categories: How many of a column's most frequent categories are told apart; rarer ones count as unseen.
            By default 16 for `one_hot` and 1,000 for `code`.
    """

    scaling: Literal["log", "rank"] = "log"
    categories: Literal["one_hot", "code"] = "one_hot"
    max_categories: int | None = None

    def __post_init__(self) -> None:
        if self.scaling not in ("log", "rank") or self.categories not in ("one_hot", "code"):
            raise UserError("Set the encoding's scaling to log or rank, and its categories to one_hot or code.")
        if self.max_categories is not None and self.max_categories < 1:
            raise UserError(f"The encoding's max_categories is {self.max_categories}. Set it to 1 or more.")


@dataclass(frozen=True)
class _NumberRule:
    """Gives the scaled number if it varied in training, then a flag for "missing" if that varied.

    With `knots` (signed logs) and their `ranks` it scales by rank, otherwise by `mean` and `scale`.
    """

    name: str
    varies: bool
    flags_missing: bool
    mean: float
    scale: float
    knots: list[float]
    ranks: list[float]

    @classmethod
    def fit(cls, name: str, summary: NumberSummary) -> "_NumberRule":
        deviation = float(summary.moments.deviation)
        quantiles = summary.quantiles
        return cls(
            name,
            varies=deviation > 0 or summary.infinite > 0,
            flags_missing=summary.missing > 0 and int(summary.moments.count) + summary.infinite > 0,
            mean=float(summary.moments.mean),
            scale=deviation or 1.0,
            knots=quantiles.values.tolist() if quantiles else [],
            ranks=quantiles.mid_ranks().tolist() if quantiles else [],
        )

    @property
    def width(self) -> int:
        return self.varies + self.flags_missing

    def encode(self, cells: np.ndarray, feature: Feature, out: np.ndarray) -> None:
        if feature.kind == "category":
            cells = np.array([*map(read_number, feature.categories), np.nan])[_category_codes(cells)]
        missing = np.isnan(cells)
        if self.varies:
            logs = signed_log(cells)
            if self.knots:  # a uniform rank has variance 1/12
                scaled = (np.interp(logs, self.knots, self.ranks, left=0, right=1) - 0.5) * math.sqrt(12)
            else:
                scaled = (logs - self.mean) / self.scale
            out[0] = np.where(missing, 0, np.clip(scaled, -BOUND, BOUND))
        if self.flags_missing:
            out[-1] = missing


@dataclass(frozen=True)
class _CategoryRule:
    """`categories` run from the most frequent down. A category's code is its place; the unseen bucket comes last."""

    name: str
    categories: list[str]
    one_hot: bool
    width: int
    mean: float
    scale: float

    @classmethod
    def fit(cls, name: str, counts: Counter[str], settings: TableEncoding) -> "_CategoryRule":
        one_hot = settings.categories == "one_hot"
        limit = settings.max_categories or (16 if one_hot else 1_000)
        ordered = sorted(counts, key=lambda category: (-counts[category], category))
        codes, rows = np.minimum(np.arange(len(ordered)), limit), [counts[category] for category in ordered]
        mean = float(np.average(codes, weights=rows))
        deviation = math.sqrt(np.average(np.square(codes - mean), weights=rows))
        kept = ordered[:limit]
        # Clipping would merge the rare codes, so the scale widens until all of them lie within the bound.
        scale = max(deviation, mean / BOUND, (len(kept) - mean) / BOUND)
        width = 0 if len(ordered) == 1 else len(kept) if one_hot else 1
        return cls(name, kept, one_hot, width, mean, scale)

    def encode(self, cells: np.ndarray, feature: Feature, out: np.ndarray) -> None:
        if feature.kind == "category":
            found, which = np.unique(_category_codes(cells), return_inverse=True)
            names = [feature.categories[code] if code >= 0 else MISSING_CATEGORY for code in found]
        else:
            found, which = np.unique(cells, return_inverse=True)
            names = [MISSING_CATEGORY if np.isnan(number) else number_name(number) for number in found]
        known = {category: code for code, category in enumerate(self.categories)}
        codes = np.array([known.get(name, len(known)) for name in names], np.int32)[which]
        out[:] = codes == np.arange(self.width)[:, None] if self.one_hot else (codes - self.mean) / self.scale


@dataclass(frozen=True)
class TableEncoder:
    """One rule for each column. Columns and categories go by name, so it also encodes another file's rows."""

    rules: tuple[_NumberRule | _CategoryRule, ...]

    @classmethod
    def fit(cls, clients: Iterable[Dataset], settings: TableEncoding) -> "TableEncoder":
        """Fit to each client's training rows, which all have the same features. Only their summaries are merged."""
        features: tuple[Feature, ...] = ()
        summaries = []
        for client in filter(len, clients):
            features = client.features
            summaries.append(_summarise(client, ranked=settings.scaling == "rank"))
        if not summaries:
            raise UserError("No client has a training row. Give more rows, or fewer clients.")
        encoder = cls(
            tuple(
                _CategoryRule.fit(feature.name, _total(parts), settings)
                if feature.kind == "category"
                else _NumberRule.fit(feature.name, NumberSummary.merge(parts))
                for feature, parts in zip(features, zip(*summaries, strict=True), strict=True)
            )
        )
        if encoder.shape == (0,):
            raise UserError("Every column is constant in the training rows. Check data.path, data.drop and data.keep.")
        if encoder.shape[0] > MAX_WIDTH:
            raise UserError(
                f"A row would become {encoder.shape[0]:,} inputs; the limit is {MAX_WIDTH:,}. Lower the encoding's "
                "max_categories, set its categories to code, or leave columns out with data.drop."
            )
        return encoder

    @property
    def shape(self) -> tuple[int]:
        return (sum(rule.width for rule in self.rules),)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(rule.name for rule in self.rules)

    @property
    def categorical(self) -> tuple[str, ...]:
        return tuple(rule.name for rule in self.rules if isinstance(rule, _CategoryRule))

    @property
    def always_filled(self) -> list[str]:
        """The columns that the model uses, and has not learnt to find empty."""
        return [
            rule.name
            for rule in self.rules
            if rule.width
            and not (rule.flags_missing if isinstance(rule, _NumberRule) else MISSING_CATEGORY in rule.categories)
        ]

    def __call__(self, dataset: Dataset) -> np.ndarray:
        """float32 [rows, width], within ±`BOUND`."""
        positions = {feature.name: position for position, feature in enumerate(dataset.features)}
        sources = [positions[name] for name in find_columns(self.columns, positions, "The trained model")]
        ends = np.cumsum([rule.width for rule in self.rules])
        encoded = np.empty((len(dataset), *self.shape), np.float32)
        for start in range(0, len(dataset), _BLOCK_ROWS):
            cells = np.asarray(dataset.x[start : start + _BLOCK_ROWS]).T.copy()
            block = np.empty((*self.shape, cells.shape[1]), np.float32)
            for rule, source, end in zip(self.rules, sources, ends, strict=True):
                rule.encode(cells[source], dataset.features[source], block[end - rule.width : end])
            encoded[start : start + _BLOCK_ROWS] = block.T
        return encoded

    def state(self) -> dict[str, Any]:
        """Plain JSON values, from which `from_state` makes an equal encoder."""
        return {"rules": [asdict(rule) for rule in self.rules]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TableEncoder":
        return cls(
            tuple(
                from_stored(_CategoryRule, rule) if "categories" in rule else from_stored(_NumberRule, rule)
                for rule in state["rules"]
            )
        )


def _summarise(client: Dataset, ranked: bool) -> list[NumberSummary | Counter[str]]:
    return [
        count_categories(cells, feature.categories) if feature.kind == "category" else NumberSummary.of(cells, ranked)
        for feature, cells in zip(client.features, np.asarray(client.x).T.copy(), strict=True)
    ]


def _total(parts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total


def _category_codes(cells: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(cells), -1, cells).astype(np.int32)
