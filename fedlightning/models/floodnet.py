"""The network of `plant.yaml`, for windows with context."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.classifier import Batch, Classifier, perceptron, with_zero_logit

PACKET_FEATURES = 20  # the context follows them
_SILENT = -20.0
_SMOOTHING = 1e-4  # keeps the scores off 0 and 1, so that a threshold can still part them


class FloodNet(Classifier):
    """Two opinions, of which the more alarmed counts.

    The volume branch sees the context, protocol and flags alone, so that it carries over to other networks. It is
    silent unless the context's last bit says `busy`. The packet branch sees everything, and learns only what the
    other misses: attacks that are too slow to show in counts.

    Args:
        shape: Packets and features of a window.
        classes: `benign`, then `attack` or the attack types, which share the probability of an attack.
        hidden: The width of the volume branch's two hidden layers.
        filters: The width of the packet branch.
    """

    loss_names = ("total", "cross_entropy", "volume")

    def __init__(self, shape: Sequence[int], classes: Sequence[str], hidden: int = 96, filters: int = 32) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_windows(kernel=1)
        self.require_sizes("hidden", "filters")
        require(shape[1] > PACKET_FEATURES, "FloodNet needs windows with context. Set data.window.context to true.")
        self.volume = perceptron(shape[1] - PACKET_FEATURES, hidden, 1)
        self.each_packet, self.packets = nn.Linear(shape[1], filters), perceptron(filters + shape[1], filters, 1)
        self.types = perceptron(filters + shape[1], filters, len(classes) - 1) if len(classes) > 2 else None

    def forward(self, windows: Tensor) -> Tensor:
        volume, packets, types = self._opinions(windows)
        attack = torch.maximum(volume, packets)[:, None]
        return with_zero_logit(attack if types is None else attack + types)

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        volume, packets, types = self._opinions(batch.x)
        target = (batch.y > 0).to(volume.dtype) * (1 - 2 * _SMOOTHING) + _SMOOTHING
        alone, together = (
            self.mean_errors(nn.functional.binary_cross_entropy_with_logits(logits, target, reduction="none"), batch)
            for logits in (volume, torch.logaddexp(volume.detach(), packets))
        )
        total = alone[0] + together[0]
        if types is not None:
            errors = -types.gather(1, (batch.y - 1).clamp(min=0)[:, None])[:, 0] * (batch.y > 0)
            total = total + self.mean_errors(errors, batch)[0]
        return total, together[1], alone[1]

    def _opinions(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each branch's logit of an attack [batch], and the log-probabilities of its types [batch, types]."""
        first, strongest = windows[:, 0], self.each_packet(windows).amax(1).relu()
        busy = first[:, -1] >= 0  # a standardised bit
        volume = torch.where(busy, self.volume(first[:, PACKET_FEATURES:])[:, 0], _SILENT)
        seen = torch.cat([strongest, first], 1)
        return volume, self.packets(seen)[:, 0], None if self.types is None else self.types(seen).log_softmax(1)
