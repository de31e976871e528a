"""How a model does on validation samples, which decides whether it is worth exporting. Test data never do."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlightning.dataset import HARMLESS_LABELS, WINDOW_CLASSES
from fedlightning.detection.detector import LEAST_THRESHOLD, Manifest
from fedlightning.display import best_validation

_USELESS_GAP, _WEAK_GAP = 0.2, 0.5  # recall less the false-positive rate, which is 0 for any guess


@dataclass(frozen=True)
class Validation:
    """A score that could not be measured is None.

    Attributes:
        recall: the share of the attacks that are flagged.
        guesses: whether the model is known to be no better than a guess, although its recall is unknown.
        attack_scores: the percentiles 0 to 100 of the attacks' scores.
        note: why something is unknown.
    """

    recall: float | None = None
    false_positive_rate: float | None = None
    guesses: bool = False
    attack_scores: list[float] = field(default_factory=list)
    note: str = ""

    @classmethod
    def of_scores(cls, scores: np.ndarray, is_attack: np.ndarray) -> "Validation":
        attacks, benign = scores[is_attack], scores[~is_attack]
        recall, false_positive_rate = (
            float(np.mean(part >= LEAST_THRESHOLD)) if len(part) else None for part in (attacks, benign)
        )
        percentiles = np.percentile(attacks, range(101)).tolist() if len(attacks) else []
        return cls(recall, false_positive_rate, attack_scores=percentiles)

    @classmethod
    def of_metrics(cls, metrics: dict[str, Any], manifest: Manifest, benign_only: bool = False) -> "Validation":
        """From what the run stored about its global model. For a table's classes, that is means over them alone."""
        stored = best_validation(metrics)
        false_positive_rate = stored.get("false_positive_rate")
        two_classes = tuple(manifest.classes) == WINDOW_CLASSES
        if manifest.table is None or two_classes:
            labels = {label for counts in metrics["training"].values() for label in counts if counts[label]}
            scores = metrics.get("validation_attack_scores", [])
            flagged = float(np.mean(np.array(scores) >= LEAST_THRESHOLD)) if scores else None  # to the nearest 1%
            recall = stored.get("recall") if two_classes else flagged
            return cls(recall, false_positive_rate, labels <= set(HARMLESS_LABELS) and not benign_only, scores)
        if not stored:
            return cls()
        mean_recall = stored["balanced_accuracy"]
        # A model that always names one class has that class's share as its accuracy and its only precision.
        constant = mean_recall <= 0.5 and math.isclose(stored["precision"], stored["accuracy"] * mean_recall)
        times_chance = mean_recall * len(manifest.classes)
        guesses = constant or times_chance <= 1.1 or (times_chance <= 1.5 and stored.get("auc", 1) < 0.6)
        return cls(None, false_positive_rate, guesses, note=f"The mean recall of its classes is {mean_recall:.4f}.")

    @property
    def useless(self) -> bool:
        return self.guesses or self._best_gap < _USELESS_GAP

    @property
    def doubtful(self) -> bool:
        return self.recall is None or self._best_gap < _WEAK_GAP

    @property
    def _best_gap(self) -> float:
        return (1 if self.recall is None else self.recall) - (self.false_positive_rate or 0)

    def __str__(self) -> str:
        recall, false_positives = (
            "unknown" if share is None else f"{share:.4f}" for share in (self.recall, self.false_positive_rate)
        )
        return f"Validation recall of attacks: {recall}; false positives: {false_positives}. {self.note}".rstrip()
