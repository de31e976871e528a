"""An autoencoder that learns benign samples alone, and takes what it cannot rebuild for an attack."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.errors import require
from fedlightning.models.classifier import Batch, Classifier, masked_mean, perceptron, with_zero_logit
from fedlightning.models.metrics import BIN_EDGES, Tally

THRESHOLD = "log_threshold"  # the buffer that the server sets
_LEAST_ERROR = 1e-6  # below it, errors are rounding, which must not decide


class Autoencoder(Classifier):
    """An autoencoder for windows or table rows. It needs `split.benign_only`.

    A sample's score is error / (error + threshold), and so passes one half where its error passes the threshold.

    Args:
        shape: The shape of a sample.
        classes: `benign` and `attack`.
        hidden: The width of the two hidden layers on each side of the code.
        code: The width of the code.
        false_positive_rate: The share of the benign validation samples that the threshold may leave above it.
    """

    loss_names = ("total", "reconstruction")
    log_threshold: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        classes: Sequence[str],
        hidden: int = 64,
        code: int = 8,
        false_positive_rate: float = 0.01,
    ) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_sizes("hidden", "code")
        require(self.classes == WINDOW_CLASSES, "An Autoencoder learns benign samples. Set split.benign_only to true.")
        require(
            0 < false_positive_rate < 0.5,
            f"model.false_positive_rate is {false_positive_rate}; give a share above 0 and below 0.5.",
        )
        self.false_positive_rate, width = false_positive_rate, math.prod(shape)
        self.layers = nn.Sequential(perceptron(width, hidden, code), perceptron(code, hidden, width))
        self.register_buffer(THRESHOLD, torch.zeros(()))

    def errors(self, x: Tensor) -> Tensor:
        """Each sample's mean squared error."""
        return (self.layers(x.flatten(1)) - x.flatten(1)).square().mean(1)

    def forward(self, x: Tensor) -> Tensor:
        return with_zero_logit((self.errors(x) + _LEAST_ERROR).log()[:, None] - self.log_threshold)

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        error = masked_mean(self.errors(batch.x), batch.mask)
        return error, error


def threshold_shift(validation: Tally, false_positive_rate: float) -> float:
    """What to add to `log_threshold`, from the clients' summed counts in fixed bins. It reads the benign counts alone.

    Of n benign samples, the ⌈(n + 1)(1 − rate)⌉ lowest stay below the threshold, or all if there are too few. A new one
    from the same source then passes it with at most that chance.
    """
    reached = validation.histograms[1][0].cumsum()
    require(reached[-1] > 0, "No benign validation sample is left to set the threshold by. Raise split.validation.")
    rank = min(math.ceil((reached[-1] + 1) * (1 - false_positive_rate)), reached[-1])
    return float(BIN_EDGES[np.searchsorted(reached, rank) + 1])
