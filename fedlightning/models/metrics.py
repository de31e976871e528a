"""Scores of a model's predictions, from torchmetrics. An undefined score is None."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics import classification as tm
from torchmetrics.functional.classification import binary_roc

from fedlightning.dataset import BENIGN, WINDOW_CLASSES

Scores = dict[str, Any]
_PER_CLASS = ("precision", "recall", "f1", "auc")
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
        self.metrics = MetricCollection(
            {
                "accuracy": tm.MulticlassAccuracy(average="micro", **common),
                "precision": tm.MulticlassPrecision(average=None, **common),
                "recall": tm.MulticlassRecall(average=None, **common),
                "f1": tm.MulticlassF1Score(average=None, **common),
                "auc": tm.MulticlassAUROC(average=None, **common),
                "confusion": tm.MulticlassConfusionMatrix(**common),
            },
            compute_groups=False,
        )
        self.mean_loss = MeanMetric(sync_on_compute=False).set_dtype(torch.float64)

    def update(self, logits: Tensor, y: Tensor) -> None:
        # torchmetrics guesses for each batch whether it got logits, so it gets probabilities.
        log_probabilities = logits.nan_to_num().double().log_softmax(1)
        self.metrics.update(log_probabilities.exp(), y)
        self.mean_loss.update(nn.functional.nll_loss(log_probabilities, y, reduction="none"))

    def finish(self) -> Scores:
        """The scores of all updates since the last call."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No (positive|negative) samples")  # such an AUC becomes None below
            found = {name: metric.compute().tolist() for name, metric in self.metrics.items(copy_state=False)}
        loss = float(self.mean_loss.compute())
        self.metrics.reset()
        self.mean_loss.reset()

        confusion = found["confusion"]
        samples = sum(map(sum, confusion))
        per_class: dict[str, Scores] = {}
        for index, name in enumerate(self.classes):
            support, predicted = sum(confusion[index]), sum(row[index] for row in confusion)
            defined = (predicted > 0, support > 0, support + predicted > 0, 0 < support < samples)
            scores = {key: found[key][index] if ok else None for key, ok in zip(_PER_CLASS, defined, strict=True)}
            per_class[name] = {"support": support, **scores}

        recalls = [scores["recall"] for scores in per_class.values() if scores["support"]]
        return {
            "samples": samples,
            "accuracy": found["accuracy"],
            **self._overall(per_class),
            "balanced_accuracy": sum(recalls) / len(recalls),
            "loss": loss,
            "classes": per_class,
            "confusion": confusion,
        }

    def score(self, logits: Tensor, y: Tensor) -> Scores:
        if len(y) == 0:
            return {"samples": 0} | dict.fromkeys(("accuracy", *_PER_CLASS, "balanced_accuracy", "loss"))
        self.update(logits, y)
        return self.finish()

    def _overall(self, per_class: dict[str, Scores]) -> Scores:
        recalls = [scores["recall"] for name, scores in per_class.items() if name.casefold() in _HARMLESS]
        alarms = {"false_positive_rate": None if recalls[0] is None else 1 - recalls[0]} if recalls else {}
        if self.classes == WINDOW_CLASSES:
            return {key: per_class[self.classes[1]][key] for key in _PER_CLASS} | alarms
        seen = [scores for scores in per_class.values() if scores["f1"] is not None]
        weighted = _means(seen, [scores["support"] for scores in seen])
        return _means(seen, [1] * len(seen)) | alarms | {"weighted": weighted}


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
