"""A site's answers as vectors that add up over the sites, and the sums as answers again. Masking needs this form."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from fedlightning.dataset import Feature
from fedlightning.federation.backend import Evaluation, ranking_scores
from fedlightning.federation.messages import Summarise, Summary, Train
from fedlightning.models.metrics import BINS, Tally
from fedlightning.moments import Moments
from fedlightning.strategies import ModelState, Update
from fedlightning.strategies.strategy import merge
from fedlightning.tables.quantiles import Quantiles
from fedlightning.tables.summary import MISSING_CATEGORY, NumberSummary

# Ranks come from counts in these bins of the signed logarithm: 0.004 wide near 0, and reaching the largest float.
_RANK_EDGES = np.sinh(np.linspace(-7.3, 7.3, 4097))
_CONSTANT = 1e-13  # a variance below this share of the mean square is rounding
_RANKING = ("balanced_accuracy", "f1", "loss")


class Sums(NamedTuple):
    """`narrow` holds counts and changes of weights. `wide` holds the few values that may be huge or tiny."""

    narrow: np.ndarray
    wide: np.ndarray

    @classmethod
    def of(cls, narrow: Sequence[Any], wide: Sequence[Any] = ()) -> "Sums":
        return cls(*(np.concatenate([np.zeros(0), *map(np.ravel, parts)]) for parts in (narrow, wide)))


class _Reader:
    def __init__(self, values: np.ndarray) -> None:
        self.rest = values

    def take(self, *shape: int) -> np.ndarray:
        size = int(np.prod(shape))
        taken, self.rest = self.rest[:size].reshape(shape), self.rest[size:]
        return taken

    def counts(self, *shape: int) -> np.ndarray:
        return np.rint(self.take(*shape)).astype(np.int64)


def of_summary(summary: Summary, request: Summarise) -> Sums:
    narrow, wide = [summary.class_counts, summary.global_test_samples], list[Any]()
    if request.description.kind == "windows":
        wide = _powers(reduce(Moments.merge, summary.statistics))
    elif request.description.kind == "rows":
        for feature, parts in zip(request.description.features, zip(*summary.statistics, strict=True), strict=True):
            if feature.kind == "category":
                narrow.append([sum(part[name] for part in parts) for name in _categories(feature)])
                continue
            column = NumberSummary.merge(parts)
            narrow.append([column.missing, column.infinite])
            wide += _powers(column.moments)
            if column.quantiles:
                narrow.append(np.histogram(column.quantiles.values, _RANK_EDGES, weights=column.quantiles.counts)[0])
    return Sums.of(narrow, wide)


def as_summary(sums: Sums, request: Summarise) -> Summary:
    (narrow, wide), (kind, _, features, classes) = map(_Reader, sums), request.description
    class_counts, global_test_samples = narrow.counts(len(classes)), int(narrow.counts())

    def columns() -> Iterator[Any]:
        for feature in features:
            if feature.kind == "category":
                names = _categories(feature)
                yield +Counter(dict(zip(names, narrow.counts(len(names)).tolist(), strict=True)))
            else:
                missing, infinite = narrow.counts(2).tolist()
                ranked = request.encoding.scaling == "rank"
                quantiles = _quantiles(narrow.counts(len(_RANK_EDGES) - 1)) if ranked else None
                yield NumberSummary(missing, infinite, _moments(*wide.take(3)), quantiles)

    if kind == "windows":
        return Summary(class_counts, global_test_samples, [_moments(*wide.take(3, len(features)))])
    return Summary(class_counts, global_test_samples, [list(columns()) if kind == "rows" else None])


def of_tally(tally: Tally, classes: Sequence[str]) -> Sums:
    scores = tally.scores(classes)
    ranking = [1, *map(ranking_scores(scores).get, _RANKING)] if scores["samples"] else [0] * (1 + len(_RANKING))
    return Sums.of([tally.confusion, tally.histograms], [tally.loss_sum, ranking])


def as_tally(sums: Sums, classes: Sequence[str]) -> tuple[Tally, Evaluation]:
    narrow, size = _Reader(sums.narrow), len(classes)
    loss_sum, sites, *ranking = sums.wide.tolist()
    tally = Tally(narrow.counts(size, size), loss_sum, narrow.counts(size, 2, BINS))
    means = {key: total / sites for key, total in zip(_RANKING, ranking, strict=True) if sites}
    return tally, Evaluation(tally.scores(classes), {}, means)


def of_update(update: Update | None, weight: float, request: Train, loss_names: Sequence[str]) -> Sums:
    """Zeros for a site that did not train, or whose update is not finite."""
    start = request.model
    gradient = [] if request.correction is None else [np.zeros(len(start.weights))]
    if update is None:
        return Sums.of([np.zeros_like(_values(start)), *gradient], [np.zeros(5 + len(loss_names))])
    if update.gradient is not None:
        gradient = [update.gradient.numpy()]
    scored = update.samples if update.losses else 0  # a private site sends no losses
    losses = [scored * update.losses.get(name, 0) for name in loss_names]
    change = weight * (_values(update.state) - _values(start))
    return Sums.of([change, *gradient], [1, weight, update.samples, update.steps, scored, losses])


def as_updates(sums: Sums, requests: Mapping[int, Train], loss_names: Sequence[str]) -> tuple[dict[int, Update], int]:
    """The weighted mean stands for each trainer's update, so any weighted mean of these is the one that was summed.

    Also gives the number of updates that were not finite.
    """
    request, count, narrow = next(iter(requests.values())), len(requests), _Reader(sums.narrow)
    finite, weight, samples, steps, scored, *losses = sums.wide.tolist()
    with np.errstate(all="ignore"):  # without any finite update, the mean is not finite either
        changes = [narrow.take(*value.shape) / np.float64(weight) for value in _tensors(request.model)]
        means = dict(zip(loss_names, (np.array(losses) / scored).tolist(), strict=True)) if scored else {}
    weights, *buffers = (torch.tensor(change) for change in changes)
    change = ModelState(weights, dict(zip(request.model.buffers, buffers, strict=True)))
    mean = merge(request.model, [change], lambda start, values: start + values[0])
    gradient = None if request.correction is None else torch.tensor(narrow.take(len(weights))) / count
    updates = {
        client: Update(
            mean, max(1, round(samples / count)), means, len(range(i, round(steps), count)), client, gradient
        )
        for i, client in enumerate(requests)
    }
    return updates, count - round(finite)


def _tensors(state: ModelState) -> list[torch.Tensor]:
    return [state.weights, *state.buffers.values()]


def _values(state: ModelState) -> np.ndarray:
    return torch.cat([value.flatten().double() for value in _tensors(state)]).numpy()


def _categories(feature: Feature) -> list[str]:
    return list(dict.fromkeys([*feature.categories, MISSING_CATEGORY]))


def _powers(moments: Moments) -> list[Any]:
    return [moments.count, moments.count * moments.mean, moments.squares + moments.count * moments.mean**2]


def _moments(count: np.ndarray, total: np.ndarray, total_squares: np.ndarray) -> Moments:
    mean = total / np.maximum(count, 1)
    squares = total_squares - total * mean
    return Moments(count, mean, np.where(squares > _CONSTANT * total_squares, squares, 0.0))


def _quantiles(counts: np.ndarray) -> Quantiles:
    """Each bin's rows stand half at each of its edges."""
    at_edges = np.convolve(counts, [0.5, 0.5])
    return Quantiles(_RANK_EDGES[at_edges > 0], at_edges[at_edges > 0])
