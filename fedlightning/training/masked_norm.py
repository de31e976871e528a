"""Batch norm over a batch's unmasked samples, so that a compiled step can take a short batch with its padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def masked_batch_norm(mask: Tensor) -> dict[Any, Callable[..., Any]]:
    """For `make_fx`: stand-ins for torch's two operators, in training, on values whose first axis is the batch."""

    def suits(x: Tensor, training: bool) -> bool:
        return training and len(x) == len(mask)

    def layout(x: Tensor) -> tuple[list[int], list[int], Tensor, Tensor]:
        """The axes that are summed, the shape of a value for each channel, the mask's shape, and the count."""
        ones = [1] * (x.ndim - 2)
        return [0, *range(2, x.ndim)], [-1, *ones], mask.view(-1, 1, *ones), mask.sum() * x.shape[2:].numel()

    def forward(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        training: bool,
        momentum: float,
        epsilon: float,
    ) -> Any:
        if not suits(x, training):
            return NotImplemented
        axes, channels, counts, count = layout(x)
        mean = (x * counts).sum(axes) / count
        centred = x - mean.view(channels)
        squares = (centred.square() * counts).sum(axes)
        if running_mean is not None and running_variance is not None:
            running_mean.lerp_(mean, momentum)
            running_variance.lerp_(squares / (count - 1).clamp(min=1), momentum)
        scale = (squares / count + epsilon).rsqrt()
        out = centred * (scale if weight is None else scale * weight).view(channels)
        return (out if bias is None else out + bias.view(channels)).to(x.dtype), mean, scale

    def backward(
        gradient: Tensor,
        x: Tensor,
        weight: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        training: bool,
        epsilon: float,
        wanted: Sequence[bool],
    ) -> Any:
        if not suits(x, training):
            return NotImplemented
        axes, channels, counts, count = layout(x)
        normalised = (x - mean.view(channels)) * scale.view(channels)
        to_weight, to_bias = (gradient * normalised).sum(axes), gradient.sum(axes, dtype=mean.dtype)
        through_statistics = (to_bias / count).view(channels) + normalised * (to_weight / count).view(channels)
        to_x = (gradient - through_statistics * counts) * (scale if weight is None else scale * weight).view(channels)
        found = to_x.to(x.dtype), to_weight, to_bias
        return tuple(value if is_wanted else None for value, is_wanted in zip(found, wanted, strict=True))

    aten = torch.ops.aten
    return {aten.native_batch_norm.default: forward, aten.native_batch_norm_backward.default: backward}
