"""The network of `plant.yaml`, for windows with context."""

import math
from collections.abc import Sequence
from io import IOBase
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.classifier import Batch, Classifier, perceptron, with_zero_logit

EDITION = 2
PACKET_FEATURES = 20  # the context follows them
TCP_WINDOW, TCP_NUMBERS, TCP_FLAG_BITS = 9, slice(10, 12), slice(24, 30)
_FIRST_PACKETS, _LATER_PACKETS = 3, slice(8, 10)
_WAVES = (1.9, 5.1, 13.5)  # periods in each deviation of a TCP window
_USUAL = 3.0  # deviations; a network's answer to more would be an extrapolation
_OTHER_STACKS = 0.12  # the share of the training windows whose waves are shifted
_FALSE_ALARM_COST, _QUIET_MISS_COST = 2.0, 3.0
_SILENT, _SURELY_BENIGN = -20.0, -3.0
_SMOOTHING = 1e-4  # keeps the scores off 0 and 1, so that a threshold can still part them


class FloodNet(Classifier):
    """Two branches, between which the context's last bit, `busy`, chooses.

    The volume branch judges busy windows. It sees counts, protocol, and TCP flags and numbers, but no fingerprint, so
    that it carries over to other networks. The packet branch judges quiet windows by their first packets, and learns
    the sites' own attacks that are too slow to show in counts.

    Args:
        shape: Packets and features of a window.
        classes: `benign`, then `attack` or the attack types, which share the probability of an attack.
        hidden: The width of the volume branch's two hidden layers.
        filters: The width of the packet branch.
        edition: Runs that began with 1 keep it. There, both branches judge a busy window, with more false alarms.
    """

    def __init__(
        self, shape: Sequence[int], classes: Sequence[str], hidden: int = 96, filters: int = 32, edition: int = EDITION
    ) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_windows(kernel=1)
        self.require_sizes("hidden", "filters")
        require(shape[1] > PACKET_FEATURES, "FloodNet needs windows with context. Set data.window.context to true.")
        require(1 <= edition <= EDITION, f"model.edition is {edition}; give 1 to {EDITION}.")
        self.edition = edition
        self.loss_names = ("total", "cross_entropy", "volume" if edition == 1 else "extra_cost")
        self.noise_width = 0 if edition == 1 else 1 + len(_WAVES)
        features, window = shape[1], torch.zeros(1, *shape)
        counts, seen = features - PACKET_FEATURES, filters + features
        if edition > 1:
            counts, seen = _counts(window).shape[1], _fingerprint(window, None)[0].shape[1]
        self.volume = perceptron(counts, hidden, 1)
        if edition == 1:
            self.each_packet = nn.Linear(features, filters)
        self.packets = perceptron(seen, filters, 1)
        self.types = perceptron(seen, filters, len(classes) - 1) if len(classes) > 2 else None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **settings: Any) -> Self:
        """A checkpoint of the first edition may be older than the setting that names it."""
        stored = torch.load(checkpoint_path, map_location="meta", weights_only=True)
        if isinstance(checkpoint_path, IOBase):
            checkpoint_path.seek(0)
        edition = stored.get("hyper_parameters", {}).get("edition", 1)
        return super().load_from_checkpoint(checkpoint_path, *args, **{"edition": edition} | settings)

    def forward(self, windows: Tensor) -> Tensor:
        volume, packets, types = self._opinions(windows)
        attack = torch.maximum(volume, packets)[:, None]
        return with_zero_logit(attack if types is None else attack + types)

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        (volume, packets, types), attack = self._opinions(batch.x, batch.noise), batch.y > 0
        target = attack.to(volume.dtype) * (1 - 2 * _SMOOTHING) + _SMOOTHING

        def errors_of(logits: Tensor) -> Tensor:
            return nn.functional.binary_cross_entropy_with_logits(logits, target, reduction="none")

        if self.edition == 1:
            more, errors = errors_of(volume), errors_of(torch.logaddexp(volume.detach(), packets))
        else:
            # Quiet attacks are few, so they weigh more; the offset keeps that weight out of the scores.
            busy, packets = _is_busy(batch.x), packets + math.log(_QUIET_MISS_COST)
            # Clearly benign windows give no gradient, or each site would undo what another has learnt of an attack.
            packets = torch.where(attack, packets, packets.clamp(min=_SURELY_BENIGN))
            errors = errors_of(torch.where(busy, volume, packets))
            more = errors * ((busy & ~attack) * (_FALSE_ALARM_COST - 1) + (~busy & attack) * (_QUIET_MISS_COST - 1))
        added, plain = self.mean_errors(more, batch), self.mean_errors(errors, batch)
        total = added[0] + plain[0]
        if types is not None:
            errors = -types.gather(1, (batch.y - 1).clamp(min=0)[:, None])[:, 0] * attack
            total = total + self.mean_errors(errors, batch)[0]
        return total, plain[1], added[1]

    def _opinions(self, windows: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each branch's logit of an attack [batch], and the log-probabilities of its types [batch, types]."""
        first, busy = windows[:, 0], _is_busy(windows)
        if self.edition == 1:
            seen = torch.cat([self.each_packet(windows).amax(1).relu(), first], 1)
            counts, packets = first[:, PACKET_FEATURES:], self.packets(seen)[:, 0]
        else:
            counts, (seen, strangeness) = _counts(windows), _fingerprint(windows, noise)
            packets = torch.where(busy, _SILENT, self.packets(seen)[:, 0] - strangeness)
        volume = torch.where(busy, self.volume(counts)[:, 0], _SILENT)
        return volume, packets, None if self.types is None else self.types(seen).log_softmax(1)


def _is_busy(windows: Tensor) -> Tensor:
    return windows[:, 0, -1] >= 0  # a standardised bit


def _counts(windows: Tensor) -> Tensor:
    """[batch, inputs]: the context, and what tells a connection's later segments from crafted ones."""
    later = windows[:, _LATER_PACKETS]
    segments = torch.cat([later[..., TCP_NUMBERS], later[..., TCP_FLAG_BITS]], 2)
    return torch.cat([windows[:, 0, PACKET_FEATURES:], segments.flatten(1)], 1)


def _fingerprint(windows: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first packets and the context [batch, inputs], cut to their usual range; and how much was cut [batch].

    Waves of the TCP windows let a small network single out one stack's values. With `noise`, some windows get the waves
    of an unknown stack, so that the network also learns what holds for any.
    """
    packets = windows[:, :_FIRST_PACKETS, :PACKET_FEATURES]
    values = torch.cat([packets.flatten(1), windows[:, 0, PACKET_FEATURES:]], 1)
    usual = values.clamp(-_USUAL, _USUAL)
    phases = torch.stack([packets[..., TCP_WINDOW] * wave for wave in _WAVES], 2)
    if noise is not None:
        phases = phases + (noise[:, 1:] * (noise[:, :1] < _OTHER_STACKS))[:, None]
    phases = torch.cat([phases, phases + 0.25], 1).flatten(1)
    waves = (
        4 * (phases - phases.floor() - 0.5).abs() - 1
    )  # triangles: onnxruntime rounds a sine by its place in a batch
    return torch.cat([usual, waves], 1), (values - usual).abs().sum(1)
