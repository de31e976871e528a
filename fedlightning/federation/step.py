"""The one training step, as a pure function. Compiling only wraps it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults


class Carry(NamedTuple):
    """What one step hands to the next."""

    state: ModelState
    momentum: Tensor
    variance: Tensor
    steps: Tensor
    loss_sums: Tensor  # each of the model's losses, summed over the samples seen

    @classmethod
    def start(cls, state: ModelState, losses: int) -> "Carry":
        """A fresh Adam."""
        zeros = state.weights.new_zeros
        return cls(state, zeros(len(state.weights)), zeros(len(state.weights)), zeros(()), zeros(losses))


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


def make_step(model: Classifier) -> Step:
    """One step of Adam on the model's first loss. The model gives the structure; its own values are not read."""
    objective, shapes = _Objective(model), _shapes(model)

    def step(carry: Carry, batch: Batch, rates: Rates) -> Carry:
        def loss(weights: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
            buffers = {name: value.clone() for name, value in carry.state.buffers.items()}  # batch norm writes to them
            values = {f"model.{name}": value for name, value in (_unflatten(weights, shapes) | buffers).items()}
            losses = torch.func.functional_call(objective, values, (batch,))
            return losses[0], (torch.stack(losses), buffers)

        # Unlike `torch.func.grad`, `vjp` under `no_grad` builds no graph of the backward pass.
        total, pull_back, (losses, buffers) = torch.func.vjp(loss, carry.state.weights, has_aux=True)  # type: ignore[misc]
        gradient = pull_back(torch.ones_like(total))[0] + rates.weight_decay * carry.state.weights

        steps = carry.steps + 1
        momentum = carry.momentum.lerp(gradient, 1 - _BETA1)
        variance = carry.variance.lerp(gradient.square(), 1 - _BETA2)
        spread = (variance / _bias(_BETA2, steps)).sqrt() + _EPSILON
        weights = carry.state.weights - rates.learning / _bias(_BETA1, steps) * momentum / spread
        return Carry(
            ModelState(weights, buffers), momentum, variance, steps, carry.loss_sums + losses * batch.mask.sum()
        )

    return step


def compile_step(step: Step, device: torch.device) -> Step:
    """The gradient and the optimiser as one compiled graph, built on the first call."""
    # Every step shares one code object, and with it a limit on recompiling that a process of many runs would reach.
    torch._dynamo.reset_code(step.__code__)
    return torch.compile(step, fullgraph=True, dynamic=False, options={"cpp_wrapper": device.type == "cpu"})


class _Objective(nn.Module):
    """`functional_call` calls `forward`, and the step needs `loss`."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        return self.model.loss(batch)


def _bias(beta: float, steps: Tensor) -> Tensor:
    return -torch.expm1(steps * math.log(beta))  # 1 − β^steps, without losing digits in float32


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _unflatten(weights: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = weights.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
