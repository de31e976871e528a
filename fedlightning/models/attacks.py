"""Any model as a detector: attack against benign, and its recall at a fixed share of false positives."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.models.metrics import BIN_EDGES, Scores, Tally, log_odds

FALSE_POSITIVE_TARGETS = (0.001, 0.01)


def attack_against_benign(logits: Tensor, is_attack: Tensor, benign: int) -> Scores:
    """A sample is flagged if its predicted class is any but the benign one. AUC and loss go by that one's odds."""
    odds, flagged = -log_odds(logits)[:, benign], logits.nan_to_num().argmax(1) != benign
    tally = Tally.of(torch.stack([torch.zeros_like(odds), odds], 1), is_attack.long())
    confusion = (2 * is_attack + flagged).bincount(minlength=4).view(2, 2).numpy()
    return tally._replace(confusion=confusion).scores(WINDOW_CLASSES)


class AttackOdds(NamedTuple):
    """Log-odds of an attack, and how many benign samples and attacks have each."""

    odds: np.ndarray
    benign: np.ndarray
    attacks: np.ndarray

    @classmethod
    def of(cls, logits: Tensor, is_attack: Tensor, benign: int) -> "AttackOdds":
        return cls(-log_odds(logits)[:, benign].numpy(), ~is_attack.numpy(), is_attack.numpy())

    @classmethod
    def of_bins(cls, tally: Tally, benign: int) -> "AttackOdds":
        """From a tally with fixed bins, as real sites send it. A bin stands at its highest odds."""
        attacks, harmless = tally.histograms[benign]
        return cls(-BIN_EDGES[:-1], harmless, attacks)

    def thresholds(self) -> list[Scores]:
        """For each target, the lowest odds that no more than that share of the benign samples exceed.

        None if one false positive would already be more than that share.
        """
        falling, count, found = np.argsort(-self.odds), int(self.benign.sum()), []
        passed = self.benign[falling].cumsum()
        for target in FALSE_POSITIVE_TARGETS:
            allowed = math.floor(count * target + 1e-9)
            threshold = float(self.odds[falling[np.searchsorted(passed, allowed + 1)]]) if allowed else None
            found.append({"target": target, "validation_benign": count, "threshold": threshold})
        return found

    def reached(self, point: Mapping[str, float | None]) -> Scores:
        """One of the validation samples' `thresholds`, with the shares of these samples that exceed it."""

        def share(counts: np.ndarray) -> float | None:
            defined = point["threshold"] is not None and counts.any()
            return float(counts[self.odds > point["threshold"]].sum() / counts.sum()) if defined else None

        return {**point, "recall": share(self.attacks), "false_positive_rate": share(self.benign)}
