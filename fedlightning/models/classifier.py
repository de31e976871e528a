"""What the federation asks of a model."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.metrics import Scorer

_OPTIMIZERS: dict[str, Any] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


class Batch(NamedTuple):
    """The inputs of one training step. Randomness is an input, so that the step is a pure function."""

    x: Tensor  # [batch, *shape]
    y: Tensor  # [batch], class indices
    mask: Tensor  # [batch], 1 for samples, then 0 for the padding of a short batch
    noise: Tensor  # [batch, noise_width], uniform on [0, 1)


class Classifier(LightningModule):
    """A model for the federation, which also trains under a stock Lightning `Trainer`.

    A subclass takes `shape` and `classes` first, then its settings; calls `save_hyperparameters`; and defines
    `forward` (logits [batch, classes]), and `loss` if that is more than the cross-entropy.

    Args:
        shape: The shape of one sample.
        classes: The names of the classes.
    """

    loss_names: tuple[str, ...] = ("total", "cross_entropy")
    noise_width = 0
    class_balance = 0.0  # a model's own default for `local.class_balance`
    optimizer_settings = ("adam", 0.005, 0.0)  # name, learning rate and weight decay; a federation sets `local`'s
    class_weights: Tensor | None

    def __init__(self, shape: Sequence[int], classes: Sequence[str]) -> None:
        super().__init__()
        self.shape, self.classes = tuple(shape), tuple(classes)
        self.scorer = Scorer(self.classes)
        self.register_buffer("class_weights", None, persistent=False)

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        """The means over the unmasked samples that `loss_names` names. Training minimises the first."""
        return self.mean_errors(nn.functional.cross_entropy(self(batch.x), batch.y, reduction="none"), batch)

    def mean_errors(self, errors: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean of the unmasked samples' errors: with the class weights, and without."""
        plain = masked_mean(errors, batch.mask)
        if self.class_weights is None:
            return plain, plain
        return masked_mean(errors * self.class_weights[batch.y], batch.mask), plain

    def weigh_classes(self, counts: Tensor, balance: float) -> None:
        """By their samples to the power of minus `balance`, so that the weights are 1 on average over the samples."""
        weights = counts.double().clamp(min=1) ** -balance
        self.class_weights = (weights * counts.sum() / (weights * counts).sum()).to(self.dtype)

    def takes_class_weights(self) -> bool:
        """Whether the loss draws on them."""
        probe, x = deepcopy(self).eval(), torch.zeros(2, *self.shape)
        probe.class_weights = torch.full([len(self.classes)], math.nan)
        return bool(probe.loss(Batch(x, torch.arange(2), torch.ones(2), torch.ones(2, self.noise_width)))[0].isnan())

    def require_sizes(self, *names: str) -> None:
        for name in names:
            require(self.hparams[name] >= 1, f"model.{name} is {self.hparams[name]}; it must be 1 or more.")

    def require_windows(self, kernel: int) -> None:
        name, packets = type(self).__name__, self.shape[0]
        require(len(self.shape) == 2, f"{name} takes flow windows, not table rows. For a table, use --model RBTNet.")
        require(1 <= kernel <= packets, f"model.kernel is {kernel}; it must lie between 1 and a window's {packets}.")

    def summarise(self, x: Tensor, y: Tensor) -> Tensor:
        """Counts that a client discloses once, before the first round. The server adds them up for `absorb`."""
        return torch.zeros(0)

    def absorb(self, counts: Tensor) -> None:
        """Set buffers from the sum of all clients' summaries."""

    def heat_maps(self) -> dict[str, Tensor]:
        """Features × features matrices worth showing, by title."""
        return {}

    def training_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        x, y = batch
        noise = torch.rand(len(x), self.noise_width, device=x.device, dtype=x.dtype)
        losses = self.loss(Batch(x, y, x.new_ones(len(x)), noise))
        self.log_dict({f"loss/{name}": value for name, value in zip(self.loss_names, losses, strict=False)})
        return losses[0]

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> None:
        self.scorer.update(self(batch[0]), batch[1])

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._log_scores("validation")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        name, rate, decay = self.optimizer_settings
        return _OPTIMIZERS[name](self.parameters(), lr=rate, weight_decay=decay)

    def _log_scores(self, stage: str) -> None:
        if self.scorer.update_called:
            scores = self.scorer.compute()
            self.log_dict({f"{stage}/{name}": value for name, value in scores.items() if isinstance(value, float)})
        self.scorer.reset()


def batch_norm_layers(model: nn.Module) -> list[nn.Module]:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def square_side(shape: Sequence[int]) -> int:
    """At least 2: batch norm needs more than one value a channel, also from a batch of one."""
    return max(2, math.ceil(math.sqrt(math.prod(shape))))


def as_squares(x: Tensor, side: int) -> Tensor:
    """Each sample flattened and zero-padded to [side, side]."""
    rows = x.flatten(1)
    return nn.functional.pad(rows, (0, side**2 - rows.shape[1])).unflatten(1, (side, side))


def packet_spans(windows: Tensor, kernel: int) -> Tensor:
    """Each `kernel` packets side by side. A linear layer on them is a convolution that needs no change of layout."""
    steps = windows.shape[1] - kernel + 1
    return torch.cat([windows[:, start : start + steps] for start in range(kernel)], -1)


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


def with_zero_logit(logits: Tensor) -> Tensor:
    """Give the first class the logit 0. The softmax of two classes is then the sigmoid of the network's one logit."""
    return nn.functional.pad(logits, (1, 0))


def cross_entropies(logits: Tensor, y: Tensor) -> Tensor:
    """Of each sample, from the logits [batch, classes − 1] that `with_zero_logit` would complete."""
    if logits.shape[1] == 1:
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], y.to(logits.dtype), reduction="none")
    return nn.functional.cross_entropy(with_zero_logit(logits), y, reduction="none")


def drop_out(x: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    """Dropout by the given uniform noise; none without it."""
    return x if noise is None else x * (noise >= rate) / (1 - rate)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()
