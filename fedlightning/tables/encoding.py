"""Rows → bounded float32 vectors, by rules fitted from the clients' merged training summaries."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fedlightning.dataset import Dataset, Feature
from fedlightning.errors import UserError
from fedlightning.moments import Moments, signed_log
from fedlightning.runs.formats import from_stored
from fedlightning.tables.cells import number_name, read_number
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.summary import MISSING_CATEGORY, ColumnSummary, NumberSummary, count_categories

BOUND = 10.0
MAX_WIDTH = 4_096
_DEFAULT_CATEGORIES = {"one_hot": 16, "code": 1_000}
_UNSEEN = -1
_MOST_HASHED = 16
_UNFITTED_SCALE = 2.0  # so that numbers of up to 5 · 10⁸ lie within the bound
_BLOCK_ROWS = 16_384  # rows are transposed a block at a time, which spares memory and the processor's cache


@dataclass(frozen=True)
class TableEncoding:
    """How a table's cells become a model's inputs.

    Args:
        scaling: `log` takes a number's signed logarithm and standardises it; `rank` gives its place among the
            training values.
        categories: `one_hot` gives each category an input; `code` gives each column one standardised number.
        max_categories: How many of a column's most frequent categories are told apart; rarer ones count as one.
            By default 16 for `one_hot` and 1,000 for `code`.
        novelties: Keep the columns that never vary in training, and let an unseen category stand out, in place of
            being neutral. Training on benign rows alone always does so.
    """

    scaling: Literal["log", "rank"] = "log"
    categories: Literal["one_hot", "code"] = "one_hot"
    max_categories: int | None = None
    novelties: bool = False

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
    def fit(cls, name: str, summary: NumberSummary, keeps_constant: bool = False) -> "_NumberRule":
        deviation = float(summary.moments.deviation)
        quantiles = summary.quantiles
        return cls(
            name,
            varies=deviation > 0 or summary.infinite > 0 or keeps_constant,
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
    """`categories` run from the most frequent down. A category's code is its place, and rarer ones share the next.

    A category that training never saw is neutral: it gets the mean of the training rows' inputs.

    Attributes:
        shares: each category's share of the training rows. Empty in an encoder that was stored without them.
        rare: checksums of the rarer categories, whose texts an exported model should not take along.
        hashed: no client has told any category, so a checksum picks each one's input.
        marks_unseen: an unseen category is not neutral, but sets the last input to the bound.
    """

    name: str
    categories: list[str]
    one_hot: bool
    width: int
    mean: float
    scale: float
    shares: list[float] = field(default_factory=list)
    rare: list[int] = field(default_factory=list)
    hashed: bool = False
    marks_unseen: bool = False

    @classmethod
    def fit(cls, name: str, counts: Counter[str], settings: TableEncoding) -> "_CategoryRule":
        if not counts:
            width = min(settings.max_categories or _MOST_HASHED, _MOST_HASHED)
            return cls(name, [], True, width, 0.0, 1.0, [1 / width] * width, hashed=True)
        one_hot = settings.categories == "one_hot"
        limit = settings.max_categories or _DEFAULT_CATEGORIES[settings.categories]
        ordered = sorted(counts, key=lambda category: (-counts[category], category))
        codes, rows = np.minimum(np.arange(len(ordered)), limit), [counts[category] for category in ordered]
        mean = float(np.average(codes, weights=rows))
        deviation = math.sqrt(np.average(np.square(codes - mean), weights=rows))
        kept = ordered[:limit]
        # Clipping would merge the rare codes, so the scale widens until all of them lie within the bound.
        scale = max(deviation, mean / BOUND, (len(kept) - mean) / BOUND)
        width = 0 if len(ordered) == 1 else len(kept) if one_hot else 1
        shares, rare = (np.array(rows[:limit]) / sum(rows)).tolist(), sorted(map(_checksum, ordered[limit:]))
        return cls(
            name, kept, one_hot, width + settings.novelties, mean, scale, shares, rare, False, settings.novelties
        )

    def encode(self, cells: np.ndarray, feature: Feature, out: np.ndarray) -> None:
        names, which = _distinct_categories(cells, feature)
        codes = np.array(list(map(self.code, names)), np.int32)
        unseen, width = codes == _UNSEEN, self.width - self.marks_unseen
        if self.one_hot:
            inputs = np.where(unseen, self._shares[:width, None], codes == np.arange(width)[:, None])
        else:
            inputs = np.where(unseen, 0, (codes - self.mean) / self.scale)[None][:width]
        if self.marks_unseen:
            inputs = np.concatenate([inputs, BOUND * unseen[None]])
        out[:] = inputs.astype(np.float32)[:, which]

    def code(self, category: str) -> int:
        if self.hashed:
            return _checksum(category) % self.width
        if category in self._codes:
            return self._codes[category]
        if self.shares:
            is_rare = _checksum(category) in self._rare
        else:  # there may have been rarer ones if the list is full
            is_rare = len(self.categories) >= _DEFAULT_CATEGORIES["one_hot" if self.one_hot else "code"]
        return len(self.categories) if is_rare else _UNSEEN

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _rare(self) -> frozenset[int]:
        return frozenset(self.rare)

    @cached_property
    def _shares(self) -> np.ndarray:
        """Where none were stored, the geometric series that has the stored mean code."""
        if self.shares:
            return np.array(self.shares)
        codes = np.arange(len(self.categories))
        series = np.linspace(0, 1, 1001)[:, None] ** codes
        series /= series.sum(1, keepdims=True)
        return series[np.abs(series @ codes - self.mean).argmin()]


@dataclass(frozen=True)
class TableEncoder:
    """One rule for each column. Columns and categories go by name, so it also encodes another file's rows."""

    rules: tuple[_NumberRule | _CategoryRule, ...]

    @staticmethod
    def summarise(samples: Dataset, features: Sequence[Feature], settings: TableEncoding) -> list[ColumnSummary]:
        """What a client discloses of some training rows, for each of these columns."""
        columns = list(zip(samples.features, np.asarray(samples.x).T.copy(), strict=True))
        if features is not samples.features:
            by_key = {name_key(feature.name): (feature, cells) for feature, cells in columns}
            columns = [by_key[name_key(feature.name)] for feature in features]
        return [
            count_categories(cells, feature.categories)
            if feature.kind == "category"
            else NumberSummary.of(cells, ranked=settings.scaling == "rank")
            for feature, cells in columns
        ]

    @classmethod
    def merge(
        cls, summaries: Sequence[Any], shape: Sequence[int], features: Sequence[Feature], settings: TableEncoding
    ) -> "TableEncoder":
        if not summaries:
            raise UserError("No client has a training row. Give more rows, or fewer clients.")
        encoder = cls(
            tuple(
                _CategoryRule.fit(feature.name, _total(parts), settings)
                if feature.kind == "category"
                else _NumberRule.fit(feature.name, NumberSummary.merge(parts), settings.novelties)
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
        sources, ends = self._sources(dataset), np.cumsum([rule.width for rule in self.rules])
        encoded = np.empty((len(dataset), *self.shape), np.float32)
        for start in range(0, len(dataset), _BLOCK_ROWS):
            cells = np.asarray(dataset.x[start : start + _BLOCK_ROWS]).T.copy()
            block = np.empty((*self.shape, cells.shape[1]), np.float32)
            for rule, source, end in zip(self.rules, sources, ends, strict=True):
                rule.encode(cells[source], dataset.features[source], block[end - rule.width : end])
            encoded[start : start + _BLOCK_ROWS] = block.T
        return encoded

    def has_seen(self, column: str, category: str) -> bool:
        return any(
            isinstance(r, _CategoryRule) and r.name == column and r.code(category) != _UNSEEN for r in self.rules
        )

    def unseen_warnings(self, dataset: Dataset) -> list[str]:
        """A line for each column that the model uses and that has categories which it does not know."""
        warnings = []
        for rule, source in zip(self.rules, self._sources(dataset), strict=True):
            if not isinstance(rule, _CategoryRule) or not rule.width:
                continue
            names, which = _distinct_categories(np.asarray(dataset.x[:, source]), dataset.features[source])
            rows = Counter(dict(zip(names, np.bincount(which).tolist(), strict=True)))
            unseen = [name for name, _ in rows.most_common() if rule.code(name) == _UNSEEN]
            effect = f"is unseen in training, and counts as {'unusual' if rule.marks_unseen else 'neutral'}"
            if not unseen and not rule.shares:
                unseen = [name for name, _ in rows.most_common() if rule.code(name) == len(rule.categories)]
                effect = "was rare or unseen in training, and counts as rare. Train again to make unseen ones neutral"
            if unseen:
                count, shown = sum(rows[name] for name in unseen), listed((name or "(empty)" for name in unseen), 5)
                warnings.append(
                    f"In {count:,} of {len(dataset):,} rows, the category of column {rule.name!r} ({shown}) {effect}"
                )
        return warnings

    def _sources(self, dataset: Dataset) -> list[int]:
        """The position of each rule's column among the features."""
        positions = {feature.name: position for position, feature in enumerate(dataset.features)}
        return [positions[name] for name in find_columns(self.columns, positions, "The trained model")]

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


def unfitted_summary(feature: Feature, settings: TableEncoding) -> ColumnSummary:
    """A summary that tells of no row. Numbers get a fixed scale from it, and categories are hashed."""
    if feature.kind == "category":
        return Counter()
    moments = Moments(np.array(1), np.array(0.0), np.array(_UNFITTED_SCALE**2))
    return replace(NumberSummary.of(np.zeros(0), ranked=settings.scaling == "rank"), moments=moments)


def _total(parts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total


def _distinct_categories(cells: np.ndarray, feature: Feature) -> tuple[list[str], np.ndarray]:
    """The categories that occur, and each row's index into them."""
    if feature.kind == "category":
        found, which = np.unique(_category_codes(cells), return_inverse=True)
        return [feature.categories[code] if code >= 0 else MISSING_CATEGORY for code in found], which
    found, which = np.unique(cells, return_inverse=True)
    return [MISSING_CATEGORY if np.isnan(number) else number_name(number) for number in found], which


def _checksum(category: str) -> int:
    return zlib.crc32(category.encode())


def _category_codes(cells: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(cells), -1, cells).astype(np.int32)
