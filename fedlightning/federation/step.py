"""The one training step, as a pure function. Stacking, compiling and CUDA graphs only wrap it."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState

Optimizer = Literal["adam", "sgd"]
Precision = Literal["float32", "bfloat16"]
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults


class Carry(NamedTuple):
    """What one step hands to the next."""

    state: ModelState
    momentum: Tensor  # under SGD, the last gradient
    variance: Tensor
    steps: Tensor
    loss_sums: Tensor  # each of the model's losses, summed over the samples seen

    @classmethod
    def start(cls, state: ModelState, losses: int) -> "Carry":
        """A fresh optimiser."""
        zeros = state.weights.new_zeros
        return cls(state, zeros(len(state.weights)), zeros(len(state.weights)), zeros(()), zeros(losses))

    def flat(self) -> list[Tensor]:
        return [self.state.weights, *self.state.buffers.values(), *self[1:]]

    def stacked(self, clients: int) -> "Carry":
        return self.like([torch.stack([value] * clients) for value in self.flat()])

    def like(self, values: Sequence[Tensor]) -> "Carry":
        """Other values, in the order of `flat`."""
        buffers = dict(zip(self.state.buffers, values[1:], strict=False))
        return Carry(ModelState(values[0], buffers), *values[1 + len(buffers) :])


class Rates(NamedTuple):
    """The optimiser's settings. As tensors, new values need no new compiled step."""

    learning: Tensor
    weight_decay: Tensor


Step = Callable[[Carry, Batch, Rates], Carry]


def read_state(model: nn.Module) -> ModelState:
    """A copy of the model's values."""
    stored = model.state_dict()
    buffers = {name: value.clone() for name, value in model.named_buffers() if name in stored}
    return ModelState(nn.utils.parameters_to_vector(model.parameters()).detach(), buffers)


def state_dict_of(model: nn.Module, state: ModelState) -> dict[str, Tensor]:
    """The state under the names that `model.load_state_dict` takes."""
    return _unflatten(state.weights, _shapes(model)) | state.buffers


def make_step(model: Classifier, optimizer: Optimizer = "adam", precision: Precision = "float32") -> Step:
    """One step on the model's first loss. The model gives the structure; its own weights are not read."""
    objective, shapes = _Objective(model, precision), _shapes(model)

    def step(carry: Carry, batch: Batch, rates: Rates) -> Carry:
        def loss(weights: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
            buffers = {name: value.clone() for name, value in carry.state.buffers.items()}  # batch norm writes to them
            values = {f"model.{name}": value for name, value in (_unflatten(weights, shapes) | buffers).items()}
            losses = torch.func.functional_call(objective, values, (batch,))
            return losses[0], (torch.stack(losses), buffers)

        # Unlike `torch.func.grad`, `vjp` under `no_grad` builds no graph of the backward pass.
        total, pull_back, (losses, buffers) = torch.func.vjp(loss, carry.state.weights, has_aux=True)  # type: ignore[misc]
        gradient = pull_back(torch.ones_like(total))[0] + rates.weight_decay * carry.state.weights

        steps, momentum, variance = carry.steps + 1, gradient, carry.variance
        if optimizer == "adam":
            momentum = carry.momentum.lerp(gradient, 1 - _BETA1)
            variance = carry.variance.lerp(gradient.square(), 1 - _BETA2)
            spread = (variance / _bias(_BETA2, steps)).sqrt() + _EPSILON
            change = rates.learning / _bias(_BETA1, steps) * momentum / spread
        else:
            change = rates.learning * gradient
        state = ModelState(carry.state.weights - change, buffers)
        return Carry(state, momentum, variance, steps, carry.loss_sums + losses * batch.mask.sum())

    return step


def stack_step(step: Step) -> Step:
    """The step for several clients at once, along a first axis. A client whose batch is all padding stands still."""

    def held(carry: Carry, batch: Batch, rates: Rates) -> Carry:
        mask = torch.cat([torch.ones_like(batch.mask[:1]), batch.mask[1:]])  # no model need bear an empty batch
        pairs = zip(step(carry, batch._replace(mask=mask), rates).flat(), carry.flat(), strict=True)
        return carry.like([torch.where(batch.mask[0] > 0, new, old) for new, old in pairs])

    return torch.vmap(held, in_dims=(0, 0, None))


def repeat(step: Step) -> Step:
    """A step for each of several batches, which lie along a first axis."""

    def steps(carry: Carry, batches: Batch, rates: Rates) -> Carry:
        for batch in map(Batch._make, zip(*(part.unbind() for part in batches), strict=True)):
            carry = step(carry, batch, rates)
        return carry

    return steps


class _Objective(nn.Module):
    """`functional_call` calls `forward`, and the step needs `loss`."""

    def __init__(self, model: Classifier, precision: Precision) -> None:
        super().__init__()
        self.model, self.halved = model, precision == "bfloat16"

    def forward(self, batch: Batch) -> list[Tensor]:
        with torch.autocast(batch.x.device.type, torch.bfloat16, enabled=self.halved, cache_enabled=False):
            return [loss.to(batch.x.dtype) for loss in self.model.loss(batch)]


def _bias(beta: float, steps: Tensor) -> Tensor:
    return -torch.expm1(steps * math.log(beta))  # 1 − β^steps, without losing digits in float32


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _unflatten(weights: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = weights.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
