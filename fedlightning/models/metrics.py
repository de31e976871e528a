"""Scores of a model's predictions, from torchmetrics. An undefined score is None."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAUROC, MulticlassConfusionMatrix
from torchmetrics.functional.classification import binary_roc, multiclass_auroc

from fedlightning.dataset import BENIGN, WINDOW_CLASSES

Scores = dict[str, Any]
_PER_CLASS = ("precision", "recall", "f1", "auc")
_NO_SAMPLES: Scores = {"samples": 0} | dict.fromkeys(("accuracy", *_PER_CLASS, "balanced_accuracy", "loss"))
_HARMLESS = (BENIGN, "normal")
_FALSE_POSITIVE_RATES = np.geomspace(0.001, 1, 46).round(5)
_RECALLS = np.arange(2, 101, 2) / 100


class Scorer(nn.Module):
    """Collects predictions and scores them.

    For `benign` against `attack`, precision, recall, F1 and AUC are those of the attack class. For other classes they
    are macro means over the classes that occur or are predicted, and `weighted` holds the means by support. The
    false-positive rate is the share of the class `benign` or `normal` that is taken for any other.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)
        # Predictions are pooled before they get here, so computing must not be a collective.
        common: dict[str, Any] = {"num_classes": len(classes), "sync_on_compute": False, "validate_args": False}
        self.confusion, self.auc = MulticlassConfusionMatrix(**common), MulticlassAUROC(average=None, **common)
        self.mean_loss = MeanMetric(sync_on_compute=False).set_dtype(torch.float64)

    def update(self, logits: Tensor, y: Tensor) -> None:
        probabilities, losses = _judged(logits, y)
        self.confusion.update(probabilities, y)
        self.auc.update(probabilities, y)
        self.mean_loss.update(losses)

    def finish(self) -> Scores:
        """The scores of all updates since the last call."""
        with _any_classes():
            found = [metric.compute().tolist() for metric in (self.confusion, self.mean_loss, self.auc)]
        for metric in (self.confusion, self.mean_loss, self.auc):
            metric.reset()
        return self._scores(*found)

    def score(self, logits: Tensor, y: Tensor) -> Scores:
        if len(y) == 0:
            return dict(_NO_SAMPLES)
        self.update(logits, y)
        return self.finish()

    def score_each(self, logits: Tensor, y: Tensor, sizes: Sequence[int], auc: bool) -> list[Scores]:
        """The scores of consecutive parts of these sizes. All but the AUC are counted for all parts at once."""
        (probabilities, losses), classes = _judged(logits, y), len(self.classes)
        part = torch.repeat_interleave(torch.tensor(sizes))
        cells = (part * classes + y) * classes + probabilities.argmax(1)
        confusions = cells.bincount(minlength=len(sizes) * classes**2).view(-1, classes, classes).tolist()
        sums, aucs = part.bincount(losses, len(sizes)).tolist(), [[None] * classes] * len(sizes)
        if auc:
            with _any_classes():
                aucs = [
                    multiclass_auroc(own, truth, classes, average=None, validate_args=False).tolist()
                    if len(own)
                    else []
                    for own, truth in zip(probabilities.split(list(sizes)), y.split(list(sizes)), strict=True)
                ]
        return [
            self._scores(confusion, total / size, own) if size else dict(_NO_SAMPLES)
            for size, confusion, total, own in zip(sizes, confusions, sums, aucs, strict=True)
        ]

    def _scores(self, confusion: list[list[int]], loss: float, aucs: Sequence[float | None]) -> Scores:
        supports, predictions = list(map(sum, confusion)), list(map(sum, zip(*confusion, strict=True)))
        samples, hits = sum(supports), [row[index] for index, row in enumerate(confusion)]
        per_class = {
            name: {
                "support": support,
                "precision": right / predicted if predicted else None,
                "recall": right / support if support else None,
                "f1": 2 * right / (support + predicted) if support + predicted else None,
                "auc": auc if 0 < support < samples else None,
            }
            for name, support, predicted, right, auc in zip(
                self.classes, supports, predictions, hits, aucs, strict=True
            )
        }
        recalls = [right / support for right, support in zip(hits, supports, strict=True) if support]
        return {
            "samples": samples,
            "accuracy": sum(hits) / samples,
            **self._overall(per_class),
            "balanced_accuracy": sum(recalls) / len(recalls),
            "loss": loss,
            "classes": per_class,
            "confusion": confusion,
        }

    def _overall(self, per_class: dict[str, Scores]) -> Scores:
        recalls = [scores["recall"] for name, scores in per_class.items() if name.casefold() in _HARMLESS]
        alarms = {"false_positive_rate": None if recalls[0] is None else 1 - recalls[0]} if recalls else {}
        if self.classes == WINDOW_CLASSES:
            return {key: per_class[self.classes[1]][key] for key in _PER_CLASS} | alarms
        seen = [scores for scores in per_class.values() if scores["f1"] is not None]
        weighted = _means(seen, [scores["support"] for scores in seen])
        return _means(seen, [1] * len(seen)) | alarms | {"weighted": weighted}


def _judged(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's probabilities and loss. Given logits, torchmetrics would guess for each batch what they are."""
    log_probabilities = logits.nan_to_num().double().log_softmax(1)
    return log_probabilities.exp(), nn.functional.nll_loss(log_probabilities, y, reduction="none")


@contextmanager
def _any_classes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No (positive|negative) samples")  # such an AUC becomes None
        yield


def curves(logits: Tensor, y: Tensor, classes: Sequence[str]) -> dict[str, list[list[float]]]:
    """The ROC and the precision-recall curve as [x, y], on fixed x so that runs can be averaged.

    They are the attack class's, or the mean of each class against the rest. Empty where only one class occurs.
    """
    probabilities, roc, precision = logits.nan_to_num().double().softmax(1), [], []
    for index in [1] if tuple(classes) == WINDOW_CLASSES else range(len(classes)):
        positives = int((y == index).sum())
        if 0 < positives < len(y):
            negatives, rates = len(y) - positives, binary_roc(probabilities[:, index], y == index)
            # Back to counts, as float32 rates would fall beside the grid.
            alarms, hits = np.rint(np.array([rates[0] * negatives, rates[1] * positives], float))
            roc.append(np.interp(_FALSE_POSITIVE_RATES, alarms / negatives, hits / positives))
            first = np.searchsorted(hits / positives, _RECALLS)  # the strictest threshold that reaches each recall
            precision.append(hits[first] / (hits + alarms)[first])
    found = {"roc": (_FALSE_POSITIVE_RATES, roc), "precision_recall": (_RECALLS, precision)}
    return {name: [x.tolist(), np.mean(ys, 0, float).round(4).tolist()] for name, (x, ys) in found.items() if ys}


def _means(classes: list[Scores], weights: list[int]) -> Scores:
    """A class that was missed or wrongly predicted counts as 0; one without an AUC is left out of that mean."""
    means: Scores = {}
    for key in _PER_CLASS:
        terms = [
            (c[key] or 0.0, w) for c, w in zip(classes, weights, strict=True) if key != "auc" or c[key] is not None
        ]
        means[key] = sum(value * w for value, w in terms) / sum(w for _, w in terms) if terms else None
    return means
