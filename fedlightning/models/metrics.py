"""Scores of a model's predictions, from counts that clients can add up. An undefined score is None."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fedlightning.dataset import WINDOW_CLASSES, benign_class

Scores = dict[str, Any]
BINS = 1024
BIN_EDGES = np.sinh(np.linspace(-8, 8, BINS + 1))  # of log-odds: 0.016 apart near 0, and reaching ±1,490
_PER_CLASS = ("precision", "recall", "f1", "auc")
_NO_SAMPLES: Scores = {"samples": 0} | dict.fromkeys(("accuracy", *_PER_CLASS, "balanced_accuracy", "loss"))
_FALSE_POSITIVE_RATES = np.geomspace(0.001, 1, 46).round(5)
_RECALLS = np.arange(2, 101, 2) / 100


class Tally(NamedTuple):
    """Counts of predictions.

    Attributes:
        confusion: [true class, predicted class].
        loss_sum: The cross-entropy, summed over the samples.
        histograms: For each class [2, bins]: the other classes' samples and its own, by rising log-odds for it.
            Without them there is no AUC.
    """

    confusion: np.ndarray
    loss_sum: float
    histograms: Sequence[np.ndarray] | np.ndarray = ()

    @classmethod
    def of(cls, logits: Tensor, y: Tensor, exact: bool = True) -> "Tally":
        """With `exact`, every distinct log-odds has a bin. Otherwise the bins are fixed, so that tallies add up."""
        return cls.of_each(logits, y, [len(y)])[0]._replace(histograms=_histograms(logits, y, exact))

    @classmethod
    def of_each(cls, logits: Tensor, y: Tensor, sizes: Sequence[int], with_auc: bool = False) -> list["Tally"]:
        """Of consecutive parts of these sizes, counted all at once. `with_auc` gives each exact histograms."""
        logits, classes = logits.nan_to_num().double(), logits.shape[1]
        part = torch.repeat_interleave(torch.tensor(sizes))
        cells = (part * classes + y) * classes + logits.argmax(1)
        confusions = cells.bincount(minlength=len(sizes) * classes**2).view(-1, classes, classes).numpy()
        loss_sums = part.bincount(nn.functional.cross_entropy(logits, y, reduction="none"), len(sizes))
        if not with_auc:
            return list(map(cls, confusions, loss_sums.tolist()))
        by_class = [
            _histogram_of_each(odds, y.numpy() == index, part.numpy(), len(sizes))
            for index, odds in enumerate(log_odds(logits).T.numpy())
        ]
        return list(map(cls, confusions, loss_sums.tolist(), zip(*by_class, strict=True)))

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        confusion, loss_sum, histograms = (np.sum(values, 0) for values in zip(*tallies, strict=True))
        return cls(confusion, float(loss_sum), histograms)

    def scores(self, classes: Sequence[str]) -> Scores:
        """For `benign` against `attack`, precision, recall, F1 and AUC are those of the attack class.

        For other classes they are macro means over the classes that occur or are predicted, and `weighted` holds the
        means by support. The false-positive rate is the share of the benign class that is taken for any other.
        """
        confusion = self.confusion.tolist()
        supports, predictions = list(map(sum, confusion)), list(map(sum, zip(*confusion, strict=True)))
        samples, hits = sum(supports), [row[index] for index, row in enumerate(confusion)]
        if not samples:
            return dict(_NO_SAMPLES)
        aucs = [_auc(histogram) for histogram in self.histograms] or [None] * len(classes)
        per_class = {
            name: {
                "support": support,
                "precision": right / predicted if predicted else None,
                "recall": right / support if support else None,
                "f1": 2 * right / (support + predicted) if support + predicted else None,
                "auc": auc,
            }
            for name, support, predicted, right, auc in zip(classes, supports, predictions, hits, aucs, strict=True)
        }
        recalls = [right / support for right, support in zip(hits, supports, strict=True) if support]
        return {
            "samples": samples,
            "accuracy": sum(hits) / samples,
            **_overall(per_class),
            "balanced_accuracy": sum(recalls) / len(recalls),
            "loss": self.loss_sum / samples,
            "classes": per_class,
            "confusion": confusion,
        }

    def percentiles(self, index: int) -> list[float]:
        """The percentiles 0 to 100 of a class's probability among its own samples, from fixed bins."""
        reached = self.histograms[index][1].cumsum()
        bins = np.searchsorted(reached, np.linspace(1, reached[-1], 101))
        return torch.tensor(BIN_EDGES[bins]).sigmoid().tolist() if reached[-1] else []

    def curves(self, classes: Sequence[str]) -> dict[str, list[list[float]]]:
        """The ROC and the precision-recall curve as [x, y], on fixed x so that runs can be averaged.

        They are the attack class's, or the mean of each class against the rest. Empty where only one class occurs.
        """
        roc, precision = [], []
        for histogram in self.histograms[1:] if tuple(classes) == WINDOW_CLASSES else self.histograms:
            if histogram.any(1).all():
                alarms, hits = np.pad(histogram[:, ::-1].cumsum(1), ((0, 0), (1, 0)))  # as the threshold falls
                roc.append(np.interp(_FALSE_POSITIVE_RATES, alarms / alarms[-1], hits / hits[-1]))
                first = np.searchsorted(hits / hits[-1], _RECALLS)  # the strictest threshold that reaches each recall
                precision.append(hits[first] / (hits + alarms)[first])
        found = {"roc": (_FALSE_POSITIVE_RATES, roc), "precision_recall": (_RECALLS, precision)}
        return {name: [x.tolist(), np.mean(ys, 0, float).round(4).tolist()] for name, (x, ys) in found.items() if ys}


class Scorer(Metric):
    """The scores as a torchmetrics metric, for a model under a Lightning `Trainer`."""

    logits: list[Tensor]
    targets: list[Tensor]

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(sync_on_compute=False)  # ranks hold different clients
        self.classes = tuple(classes)
        self.add_state("logits", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, logits: Tensor, y: Tensor) -> None:
        self.logits.append(logits.detach())
        self.targets.append(y)

    def compute(self) -> Scores:
        return Tally.of(dim_zero_cat(self.logits).cpu(), dim_zero_cat(self.targets).cpu()).scores(self.classes)


def log_odds(logits: Tensor) -> Tensor:
    """Of each class against the rest. Probabilities would round to 1, and so lose the order of confident samples."""
    logits = logits.nan_to_num().double()
    logs, top = logits.log_softmax(1), logits.argmax(1, keepdim=True)
    of_top = logits.gather(1, top) - logits.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
    return (logs - torch.log1p(-logs.exp())).scatter(1, top, of_top)


def _histograms(logits: Tensor, y: Tensor, exact: bool) -> list[np.ndarray]:
    found = []
    for index, odds in enumerate(log_odds(logits).T.numpy()):
        places = np.unique(odds, return_inverse=True)[1] if exact else np.searchsorted(BIN_EDGES[1:-1], odds)
        bins = places.max(initial=0) + 1 if exact else BINS
        found.append(np.bincount((y.numpy() == index) * bins + places, minlength=2 * bins).reshape(2, bins))
    return found


def _histogram_of_each(odds: np.ndarray, is_member: np.ndarray, part: np.ndarray, parts: int) -> list[np.ndarray]:
    """One class's exact histogram in each part, from one sort."""
    distinct, ranks = np.unique(odds, return_inverse=True)
    bins, places = np.unique(part * len(distinct) + ranks, return_inverse=True)
    counts = np.bincount(is_member * len(bins) + places, minlength=2 * len(bins)).reshape(2, -1)
    starts = np.searchsorted(bins, np.arange(parts + 1) * len(distinct)).tolist()
    return [counts[:, start:end] for start, end in pairwise(starts)]


def _auc(histogram: np.ndarray) -> float | None:
    """The chance that a class's sample has higher odds than another's. Two in one bin count as half."""
    others, members = histogram.astype(np.float64)
    pairs = others.sum() * members.sum()
    return float((members * (others.cumsum() - others / 2)).sum() / pairs) if pairs else None


def _overall(per_class: dict[str, Scores]) -> Scores:
    classes, alarms = tuple(per_class), {}
    if (benign := benign_class(classes)) is not None:
        recall = per_class[benign]["recall"]
        alarms["false_positive_rate"] = None if recall is None else 1 - recall
    if classes == WINDOW_CLASSES:
        return {key: per_class[classes[1]][key] for key in _PER_CLASS} | alarms
    seen = [scores for scores in per_class.values() if scores["f1"] is not None]
    weighted = _means(seen, [scores["support"] for scores in seen])
    return _means(seen, [1] * len(seen)) | alarms | {"weighted": weighted}


def _means(classes: list[Scores], weights: list[int]) -> Scores:
    """A class that was missed or wrongly predicted counts as 0; one without an AUC is left out of that mean."""
    means: Scores = {}
    for key in _PER_CLASS:
        terms = [
            (c[key] or 0.0, w) for c, w in zip(classes, weights, strict=True) if key != "auc" or c[key] is not None
        ]
        means[key] = sum(value * w for value, w in terms) / sum(w for _, w in terms) if terms else None
    return means
