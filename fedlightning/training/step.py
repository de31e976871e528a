"""The one training step, as a pure function. Stacking, compiling and CUDA graphs only wrap it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fedlightning.models import Batch, Classifier
from fedlightning.strategies import ModelState

Optimizer = Literal["adam", "adamw", "sgd"]
Precision = Literal["float32", "bfloat16"]
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults


class Carry(NamedTuple):
    """What one step hands to the next."""

    state: ModelState
    extras: dict[str, Tensor]  # see `make_extras`
    momentum: Tensor  # under SGD, the last gradient
    variance: Tensor
    steps: Tensor
    loss_sums: Tensor  # each of the model's losses, summed over the samples seen

    @classmethod
    def start(cls, state: ModelState, losses: int, extras: Mapping[str, Tensor] | None = None) -> "Carry":
        """A fresh optimiser."""
        zeros = state.weights.new_zeros
        moved = {name: value.to(state.weights) for name, value in (extras or {}).items()}
        return cls(state, moved, zeros(len(state.weights)), zeros(len(state.weights)), zeros(()), zeros(losses))

    def flat(self) -> list[Tensor]:
        return [self.state.weights, *self.state.buffers.values(), *self.extras.values(), *self[2:]]

    def stacked(self, clients: int) -> "Carry":
        return self.like([torch.stack([value] * clients) for value in self.flat()])

    def like(self, values: Sequence[Tensor]) -> "Carry":
        """Other values, in the order of `flat`."""
        rest = iter(values)
        weights, buffers = next(rest), dict(zip(self.state.buffers, rest, strict=False))
        return Carry(ModelState(weights, buffers), dict(zip(self.extras, rest, strict=False)), *rest)


class Rates(NamedTuple):
    """The optimiser's settings. As tensors, new values need no new compiled step."""

    learning: Tensor
    weight_decay: Tensor


Step = Callable[[Carry, Any, Rates], Carry]  # it takes the kind of batch that its gradient does
Gradient = Callable[[ModelState, Any], tuple[Tensor, Tensor, dict[str, Tensor]]]  # with the losses and the next buffers


def read_state(model: nn.Module) -> ModelState:
    """A copy of the model's values."""
    stored = model.state_dict()
    buffers = {name: value.clone() for name, value in model.named_buffers() if name in stored}
    return ModelState(nn.utils.parameters_to_vector(model.parameters()).detach(), buffers)


def state_dict_of(model: nn.Module, state: ModelState) -> dict[str, Tensor]:
    """The state under the names that `model.load_state_dict` takes."""
    values = unflatten(state.weights, parameter_shapes(model)) | state.buffers
    first: dict[int, str] = {}  # a tied value is stored once, under the first of its names
    for name, value in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if (stored := first.setdefault(id(value), name)) in values:
            values[name] = values[stored]
    return values


def make_extras(
    start: Tensor, proximal: float | None, clip_norm: float | None, correction: Tensor | None
) -> dict[str, Tensor]:
    """What `with_extras` needs for a client whose weights begin at `start`. A run that needs none pays for none."""
    extras: dict[str, Tensor] = {}
    if proximal is not None:
        extras |= {"anchor": start, "proximal": start.new_tensor(proximal)}
    if clip_norm is not None:
        extras |= {"clip_norm": start.new_tensor(clip_norm)}
    if correction is not None:
        extras |= {"correction": correction.to(start), "gradient_sum": torch.zeros_like(start)}
    return extras


def with_extras(gradient: Tensor, weights: Tensor, extras: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss's gradient with FedProx's term, then clipped as `clip_grad_norm_` does, then with SCAFFOLD's."""
    if "anchor" in extras:
        gradient = gradient + extras["proximal"] * (weights - extras["anchor"])
    if "clip_norm" in extras:
        gradient = gradient * (extras["clip_norm"] / (gradient.norm() + 1e-6)).clamp(max=1)
    if "correction" in extras:
        return gradient + extras["correction"], extras | {"gradient_sum": extras["gradient_sum"] + gradient}
    return gradient, extras


def mean_gradient(extras: dict[str, Tensor], steps: int) -> Tensor | None:
    return extras["gradient_sum"].cpu() / max(steps, 1) if "gradient_sum" in extras else None


def mean_loss_gradient(model: Classifier, precision: Precision) -> Gradient:
    objective, shapes = Objective(model, precision), parameter_shapes(model)

    def gradient(state: ModelState, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        def loss(weights: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
            buffers = {name: value.clone() for name, value in state.buffers.items()}  # batch norm writes to them
            values = {f"model.{name}": value for name, value in (unflatten(weights, shapes) | buffers).items()}
            losses = torch.func.functional_call(objective, values, (batch,))
            buffers = {name: values[f"model.{name}"] for name in buffers}  # the model may have assigned new ones
            return losses[0], (torch.stack(losses), buffers)

        # Unlike `torch.func.grad`, `vjp` under `no_grad` builds no graph of the backward pass.
        total, pull_back, (losses, buffers) = torch.func.vjp(loss, state.weights, has_aux=True)  # type: ignore[misc]
        return pull_back(torch.ones_like(total))[0], losses, buffers

    return gradient


def make_step(
    model: Classifier,
    optimizer: Optimizer = "adam",
    precision: Precision = "float32",
    gradient_of: Gradient | None = None,
) -> Step:
    """One step on the model's first loss. The model gives the structure; its own weights are not read."""
    gradient_of = gradient_of or mean_loss_gradient(model, precision)
    trainable = torch.cat([torch.full_like(value, value.requires_grad).flatten() for value in model.parameters()])
    any_frozen = not all(value.requires_grad for value in model.parameters())

    def step(carry: Carry, batch: Batch, rates: Rates) -> Carry:
        gradient, losses, buffers = gradient_of(carry.state, batch)
        decay = rates.weight_decay * carry.state.weights
        if any_frozen:
            gradient, decay = gradient * trainable, decay * trainable
        gradient, extras = with_extras(gradient, carry.state.weights, carry.extras)
        if optimizer != "adamw":
            gradient = gradient + decay

        steps, momentum, variance = carry.steps + 1, gradient, carry.variance
        if optimizer != "sgd":
            momentum = carry.momentum.lerp(gradient, 1 - _BETA1)
            variance = carry.variance.lerp(gradient.square(), 1 - _BETA2)
            spread = (variance / _bias(_BETA2, steps)).sqrt() + _EPSILON
            change = rates.learning / _bias(_BETA1, steps) * momentum / spread
        else:
            change = rates.learning * gradient
        if optimizer == "adamw":
            change = change + rates.learning * decay
        state = ModelState(carry.state.weights - change, buffers)
        return Carry(state, extras, momentum, variance, steps, carry.loss_sums + losses * batch.mask.sum())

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

    def steps(carry: Carry, batches: Any, rates: Rates) -> Carry:
        for batch in map(batches._make, zip(*(part.unbind() for part in batches), strict=True)):
            carry = step(carry, batch, rates)
        return carry

    return steps


class Objective(nn.Module):
    """`functional_call` calls `forward`, and the step needs `loss`."""

    def __init__(self, model: Classifier, precision: Precision) -> None:
        super().__init__()
        self.model, self.halved = model, precision == "bfloat16"

    def forward(self, batch: Batch) -> list[Tensor]:
        with torch.autocast(batch.x.device.type, torch.bfloat16, enabled=self.halved, cache_enabled=False):
            return [loss.to(batch.x.dtype) for loss in self.model.loss(batch)]


def _bias(beta: float, steps: Tensor) -> Tensor:
    return -torch.expm1(steps * math.log(beta))  # 1 − β^steps, without losing digits in float32


def parameter_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def unflatten(weights: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = weights.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
