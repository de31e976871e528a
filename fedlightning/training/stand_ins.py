"""What a traced step takes in place of torch's attention and batch norm. NotImplemented leaves torch's in place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_FEW_TOKENS = 16  # for more, the flash kernel pays
_aten = torch.ops.aten


def _attention(query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any) -> Any:
    if not _is_plain_attention(query, key, options, named):
        return NotImplemented
    scores = query.to(_working_type(query)) @ key.to(_working_type(key)).mT * query.shape[-1] ** -0.5
    log_sums = scores.logsumexp(-1)
    return ((scores - log_sums[..., None]).exp() @ value.to(scores)).to(query), log_sums


def _attention_backward(*values: Any, **named: Any) -> Any:
    if not _is_plain_attention(values[1], values[2], values[6:], named):
        return NotImplemented
    gradient, query, key, value, out, log_sums = (each.to(_working_type(each)) for each in values[:6])
    scale = query.shape[-1] ** -0.5
    weights = (query @ key.mT * scale - log_sums[..., None]).exp()
    to_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    return tuple(each.to(values[1]) for each in (to_scores @ key, to_scores.mT @ query, weights.mT @ gradient))


def _is_plain_attention(query: Tensor, key: Tensor, options: Sequence[Any], named: dict[str, Any]) -> bool:
    """Over a few tokens, without dropout, a mask, a scale of its own or shared heads."""
    has_options = any(options) or any(value is not None for value in named.values())
    return not has_options and query.shape == key.shape and key.shape[-2] <= _FEW_TOKENS


def _working_type(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


PLAIN_ATTENTION = {
    _aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}


def masked_batch_norm(mask: Tensor) -> dict[Any, Callable[..., Any]]:
    """Over the unmasked samples alone, so that a short batch can be padded. The batch must be the first axis."""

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

    return {_aten.native_batch_norm.default: forward, _aten.native_batch_norm_backward.default: backward}
