"""A search's trials: every combination of the values in `vary`, or draws from them."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from fedlightning.display import CHOOSABLE_SCORES
from fedlightning.errors import require
from fedlightning.reports.search import SEARCH_KINDS
from fedlightning.reports.settings import SPLIT_KEYS
from fedlightning.seeds import Purpose, generator, key_of_name

MAX_TRIALS = 1000
Trial = tuple[dict[str, str], dict[str, Any]]  # each factor's value in words, and the settings that they come to
_DIGITS = 3  # of a drawn number, so that the report shows all of it
# These decide which samples validate, or what their classes are.
_FIXED = SPLIT_KEYS
_FIXED += ("control.alone", "control.unseen_client", "control.unseen_attack", "data", "data.path", "data.test_path")
_FIXED += ("data.label", "data.label_from", "data.classes", "data.drop_classes", "data.attack_types", "site")
_FIXED += ("data.time_column", "split.benign_only")


def is_range(values: Any) -> bool:
    """Such as `{uniform: [0, 1]}`. A named case has settings in place of the list."""
    return isinstance(values, dict) and any(isinstance(ends, list) for ends in values.values())


def check_search(kind: Any, vary: Mapping[str, Any], trials: Any, pick_by: Any, path: Path) -> None:
    """The keys of a study file that make it a search."""
    require(kind in (None, *SEARCH_KINDS), f"{path}: search is {kind!r}; choose from {', '.join(SEARCH_KINDS)}.")
    require(bool(vary) or not kind, f"{path}: a search needs vary, with the values to try.")
    require(
        pick_by is None or (bool(kind) and pick_by in list(CHOOSABLE_SCORES)),
        f"{path}: pick_by goes with search, and is one of {', '.join(CHOOSABLE_SCORES)}.",
    )
    require(
        type(trials) is int and 1 <= trials <= MAX_TRIALS if kind == "random" else trials is None,
        f"{path}: `search: random`, and no other study, needs trials: a number from 1 to {MAX_TRIALS:,}.",
    )
    for factor, values in vary.items():
        require(not kind or values != "*", f"{path}: a search cannot vary {factor}, as that changes the samples.")
        if is_range(values):
            require(kind == "random", f"{path}: {factor} has a range, which only `search: random` can draw from.")
            require(
                _bounds(values) is not None,
                f"{path}: give {factor} a range such as {{uniform: [0.1, 0.5]}}, {{log_uniform: [0.001, 0.1]}} above "
                "0, or {integers: [1, 5]}, with the lower end first.",
            )
    if kind == "grid":
        size = math.prod(len(values) for values in vary.values() if isinstance(values, list | dict))
        require(size <= MAX_TRIALS, f"{path}: the grid has {size:,} trials; the limit is {MAX_TRIALS:,}. Try random.")


def score_to_pick_by(pick_by: str | None, best_by: str) -> str:
    score = pick_by or best_by.removeprefix("client_")
    require(
        score in CHOOSABLE_SCORES,
        f"A search cannot pick by {best_by}. Give the study a pick_by: one of {', '.join(CHOOSABLE_SCORES)}.",
    )
    return score


def grid(vary: Mapping[str, Any]) -> Iterator[Trial]:
    return map(_joined, product(*(_choices(factor, values) for factor, values in vary.items())))


def drawn(vary: Mapping[str, Any], trials: int, seed: int) -> Iterator[Trial]:
    """Different trials, or all there are if those are fewer.

    A value follows from the seed, the draw's number and the factor's name, so more trials keep the earlier ones.
    """
    finite = not any(map(is_range, vary.values()))
    wanted = min(trials, math.prod(map(len, vary.values()))) if finite else trials
    found: dict[str, Trial] = {}
    for number in range(50 * trials):  # a narrow range may hold too few values
        trial = _joined(tuple(_draw(factor, values, seed, number) for factor, values in vary.items()))
        found.setdefault(repr(trial[0]), trial)
        if len(found) == wanted:
            break
    return iter(found.values())


def require_same_validation(first: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    """Of two trials' settings, by dotted key."""
    for key in _FIXED:
        require(
            first.get(key) == other.get(key),
            f"A search cannot vary {key}: its trials would be validated on different samples or classes. "
            "Set it in the base config, or give each value a method.",
        )


def _choices(factor: str, values: Any) -> list[Trial]:
    named = values.items() if isinstance(values, dict) else ((value, {factor: value}) for value in values)
    return [({factor: str(value)}, settings) for value, settings in named]


def _draw(factor: str, values: Any, seed: int, number: int) -> Trial:
    rng = generator(seed, Purpose.SEARCH, number, key_of_name(factor))
    if not (bounds := is_range(values) and _bounds(values)):
        return _choices(factor, values)[rng.integers(len(values))]
    kind, low, high = bounds
    if kind == "integers":
        return _choices(factor, [int(rng.integers(int(low), int(high) + 1))])[0]
    value = rng.uniform(low, high) if kind == "uniform" else math.exp(rng.uniform(math.log(low), math.log(high)))
    digits = _DIGITS + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return _choices(factor, [min(max(float(f"{value:.{digits}g}"), low), high)])[0]


def _bounds(values: dict[str, Any]) -> tuple[str, float, float] | None:
    """A range's kind and ends, or None if it is malformed. YAML leaves a number such as 1e-3 as text."""
    try:
        ((kind, ends),) = values.items()
        low, high = map(float, ends)
    except (TypeError, ValueError):
        return None
    suits = {"uniform": True, "log_uniform": low > 0, "integers": low.is_integer() and high.is_integer()}
    return (kind, low, high) if suits.get(kind) and -(2**53) < low < high < 2**53 else None


def _joined(parts: tuple[Trial, ...]) -> Trial:
    words, settings = (
        {key: value for part in side for key, value in part.items()} for side in zip(*parts, strict=True)
    )
    return words, settings
