"""DP-SGD's gradient (Abadi et al. 2016): each sample's is clipped, they are summed, and noise is added.

Under `vmap` each sample is a batch of its own, so no model can let one sample change another's gradient. A linear
layer's gradients are never formed sample by sample: their lengths and their sum follow from the layer's inputs and the
gradients of its outputs (Goodfellow 2015; Li et al. 2022).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState
from fedlightning.training.step import Gradient, Objective, parameter_shapes, unflatten


class PrivateBatch(NamedTuple):
    """A `Batch` for `clipped_gradient`."""

    x: Tensor
    y: Tensor
    mask: Tensor  # [batch], each sample's weight in the sum; 0 for padding
    noise: Tensor
    clip_norm: Tensor  # [batch], infinite for a public sample
    gradient_noise: Tensor  # [weights]


def clipped_gradient(model: Classifier) -> Gradient:
    """It gives no losses and changes no buffers, as they would tell of the samples. One that is not finite counts 0."""
    objective, shapes, calls = Objective(model, "float32"), parameter_shapes(model), _linear_calls(model)
    linear = {name for name, _ in calls}
    others = [name for name, value in model.named_parameters() if value.requires_grad and name not in linear]

    def gradient(state: ModelState, batch: PrivateBatch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        weights = unflatten(state.weights, shapes)

        def of_sample(x: Tensor, y: Tensor, noise: Tensor) -> Any:
            def loss(varied: dict[str, Tensor], offsets: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
                buffers = {name: value.clone() for name, value in state.buffers.items()}
                values = {f"model.{name}": value for name, value in (weights | varied | buffers).items()}
                with _LinearTap({name: weights[name] for name in linear}, offsets) as tap:
                    sample = Batch(x[None], y[None], x.new_ones(1), noise[None])
                    return torch.func.functional_call(objective, values, (sample,))[0], tap.inputs

            varied, offsets = {name: weights[name] for name in others}, [x.new_zeros(shape) for _, shape in calls]
            total, pull_back, inputs = torch.func.vjp(loss, varied, offsets, has_aux=True)  # type: ignore[misc]
            return *pull_back(torch.ones_like(total)), inputs

        with sdpa_kernel(SDPBackend.MATH):  # vmap would loop over the others
            whole, outputs, inputs = torch.vmap(of_sample)(batch.x, batch.y, batch.noise)
        whole = {name: _finite(each.reshape(len(each), -1)) for name, each in whole.items()}
        factors = {name: (_of_layer(name, calls, outputs), _of_layer(name, calls, inputs)) for name in sorted(linear)}
        squares = [each.square().sum(1) for each in whole.values()]
        lengths = torch.stack([*squares, *(_squared_lengths(*pair) for pair in factors.values())]).sum(0).sqrt()
        scales = batch.mask * _finite((batch.clip_norm / (lengths + 1e-6)).clamp(max=1))
        sums = {name: scales @ each for name, each in whole.items()}
        for name, (rows, columns) in factors.items():
            sums[name] = ((rows * scales[:, None, None]).flatten(0, 1).T @ columns.flatten(0, 1)).flatten()
        parts = [sums[name] if name in sums else value.new_zeros(value.numel()) for name, value in weights.items()]
        return torch.cat(parts) + batch.gradient_noise, state.weights.new_zeros(len(model.loss_names)), state.buffers

    return gradient


class _LinearTap(TorchFunctionMode):
    """Notes each use of these weights as a linear layer's, and adds the next of `offsets` to its output.

    The gradient of an offset is that of the output. The weights themselves get none from such a use.
    """

    def __init__(self, weights: Mapping[str, Tensor], offsets: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.names, self.offsets = {id(value): name for name, value in weights.items()}, offsets
        self.inputs: list[Tensor] = []
        self.calls: list[tuple[str, torch.Size]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or len(args) < 2 or id(args[1]) not in self.names:
            return func(*args, **kwargs or {})
        output = func(args[0], args[1].detach(), *args[2:], **kwargs or {})
        self.calls.append((self.names[id(args[1])], output.shape))
        self.inputs.append(args[0])
        return output + self.offsets[len(self.calls) - 1] if self.offsets else output


@torch.enable_grad()
def _linear_calls(model: Classifier) -> list[tuple[str, torch.Size]]:
    """Weight and output shape of a sample's linear calls, for the weights that have no other use and gain by this."""
    weights = {name: value for name, value in model.named_parameters() if value.requires_grad and value.ndim == 2}
    new = next(model.parameters()).new_ones
    with _LinearTap(weights) as tap:
        loss = model.loss(Batch(new(1, *model.shape), new(1).long(), new(1), new(1, model.noise_width) / 2))[0]
    if weights and loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        weights = {name: weights[name] for name, found in zip(weights, gradients, strict=True) if found is None}
    uses = {name: sum(math.prod(shape[:-1]) for called, shape in tap.calls if called == name) for name in weights}
    return [(name, shape) for name, shape in tap.calls if name in weights and uses[name] ** 2 < weights[name].numel()]


def _of_layer(name: str, calls: Sequence[tuple[str, torch.Size]], values: Sequence[Tensor]) -> Tensor:
    """[batch, uses, width], from a value for each call."""
    parts = (value for (called, _), value in zip(calls, values, strict=True) if called == name)
    return _finite(torch.cat([part.reshape(len(part), -1, part.shape[-1]) for part in parts], 1))


def _squared_lengths(rows: Tensor, columns: Tensor) -> Tensor:
    """Of each sample's `rows.T @ columns`. Where its uses cancel, a margin keeps rounding from hiding its length."""
    each_use = (rows.square().sum(2) * columns.square().sum(2)).sum(1)
    if rows.shape[1] == 1:
        return each_use
    margin = rows.shape[1] * torch.finfo(rows.dtype).eps * each_use
    return ((rows @ rows.mT) * (columns @ columns.mT)).sum((1, 2)).clamp(min=0) + margin


def _finite(values: Tensor) -> Tensor:
    return torch.where(values.abs() < math.inf, values, 0)
