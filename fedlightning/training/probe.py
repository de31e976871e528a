"""Which ways of training leave a model's meaning as it is. A few steps on made-up batches find that out."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.core.hooks import DataHooks, ModelHooks
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models import Batch, Classifier
from fedlightning.models.classifier import batch_norm_layers
from fedlightning.models.lightning_module import WrappedModule
from fedlightning.training.step import Carry, Rates, make_step, read_state, state_dict_of
from fedlightning.training.torch_internals import OperatorWatch

_STEP_METHODS = ("training_step", "validation_step", "configure_optimizers", "configure_callbacks", "backward")
_OPTIMISER_METHODS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step")
_HOOKS = [name for name in (*vars(ModelHooks), *vars(DataHooks)) if not name.startswith("_")]
_TRAINER_ATTRIBUTES = {"log", "log_dict", "trainer", "logger", "current_epoch", "global_step", "optimizers"}
_SAMPLES, _PADDING = 5, 3


class Needs(NamedTuple):
    """Each is None, or says why, in words that follow "the model".

    Attributes:
        trainer: It needs a Lightning `Trainer`, in place of the step.
        eager: Its step cannot be stacked, compiled or replayed.
        whole_batches: A short batch cannot be padded for it.
    """

    trainer: str | None = None
    eager: str | None = None
    whole_batches: str | None = None


def needs_of(model: Classifier) -> Needs:
    if isinstance(model, WrappedModule):
        return _needs_trainer("is a LightningModule with its own training_step")
    if hooks := overridden(model, Classifier, *_STEP_METHODS, *_OPTIMISER_METHODS, *_HOOKS):
        return _needs_trainer(f"defines {', '.join(hooks)}")
    needs = Needs(whole_batches="has batch norm" if batch_norm_layers(model) else None)
    return needs if type(model).__module__.startswith("fedlightning.models.") else probe(model, needs)


def overridden(module: LightningModule, base: type, *methods: str) -> list[str]:
    return [name for name in methods if getattr(getattr(module, name), "__func__", None) is not getattr(base, name)]


def probe(model: Classifier, needs: Needs) -> Needs:
    """Compares the step with plain autograd, and with itself on a padded batch. The model stays as it is."""
    with torch.random.fork_rng(devices=[]):
        batch, generators = example_batch(model.train(), _SAMPLES, seed=0), _generator_states()
        expected, reason = _by_autograd(model, batch)
        if reason:
            return _needs_trainer(reason)
        try:
            with OperatorWatch() as watch:
                found = _by_step(model, batch)
        except Exception as error:  # whatever torch.func cannot do, a Trainer can
            first_line = str(error).strip().partition("\n")[0]
            return _needs_trainer(f"does not run under torch.func ({type(error).__name__}: {first_line})")
        if generators != _generator_states() or watch.draws:
            needs = needs._replace(eager="draws random numbers, in place of using its batch's noise")
        elif watch.reads_values:
            needs = needs._replace(eager="reads a tensor's values in Python, or selects by them")
        if generators == _generator_states() and not close(found, expected, 1e-3):
            return _needs_trainer("computes something else under torch.func")
        if not needs.eager and not needs.whole_batches and not _ignores_padding(model, batch, found):
            needs = needs._replace(whole_batches="lets masked samples count")
        return needs


def example_batch(model: Classifier, size: int, seed: int) -> Batch:
    new = next(model.parameters()).new_empty
    rng = torch.Generator(model.device).manual_seed(seed)
    x, noise = new(size, *model.shape).normal_(generator=rng), new(size, model.noise_width).uniform_(generator=rng)
    return Batch(
        x, (torch.arange(size, device=x.device) // (seed + 1) + seed) % len(model.classes), x.new_ones(size), noise
    )


def close(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    pairs = ((ours.double(), theirs.double().expand_as(ours)) for ours, theirs in zip(found, expected, strict=True))
    return all(bool((ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6) for ours, theirs in pairs)


def _needs_trainer(reason: str) -> Needs:
    return Needs(reason, reason, reason)


@torch.no_grad()
def _by_step(model: Classifier, batch: Batch) -> list[Tensor]:
    """The gradient, the first loss and the buffers."""
    torch.manual_seed(0)
    rates = Rates(batch.x.new_tensor(0.0), batch.x.new_tensor(0.0))
    carry = make_step(model, "sgd")(Carry.start(read_state(model), len(model.loss_names)), batch, rates)
    return [carry.momentum, carry.loss_sums[0] / batch.mask.sum(), *carry.state.buffers.values()]


@torch.enable_grad()
def _by_autograd(model: Classifier, batch: Batch) -> tuple[list[Tensor], str | None]:
    """The same by plain torch, and what the loss did that a pure function cannot."""
    torch.manual_seed(0)
    start, unstored = read_state(model), _unstored_values(model)
    with _attributes_read(model) as read:
        losses = model.loss(batch)
    require(
        isinstance(losses, tuple | list) and len(losses) in (1, len(model.loss_names)),
        f"{type(model).__name__}.loss must give a tuple with a value for each of its loss_names, {model.loss_names}.",
    )
    losses[0].backward()
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
    end, now = read_state(model), _unstored_values(model)
    model.zero_grad()
    for module in model.modules():  # a reassigned buffer may be part of the graph
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.detach())
    model.load_state_dict(state_dict_of(model, start))

    reason = None
    if used := sorted(read & _TRAINER_ATTRIBUTES):
        reason = f"uses self.{used[0]}"
    elif not torch.equal(start.weights, end.weights):
        reason = "changes its weights in its loss"
    elif changed := [name for name in now if now[name] != unstored.get(name)]:
        reason = f"keeps state in {changed[0]}, which is not in its state_dict"
    return [gradient, losses[0].detach(), *(value.detach() for value in end.buffers.values())], reason


def _ignores_padding(model: Classifier, batch: Batch, unpadded: list[Tensor]) -> bool:
    """Two paddings must give the same bits, and the short batch's result but for rounding."""
    results = []
    for seed, scale in ((1, 1), (2, 10)):
        padding = example_batch(model, _PADDING, seed)
        padding = padding._replace(x=padding.x * scale, mask=padding.mask * 0)
        results.append(_by_step(model, Batch(*map(torch.cat, zip(batch, padding, strict=True)))))
    return all(map(torch.equal, *results)) and close(results[0], unpadded, 1e-4)


def _unstored_values(model: nn.Module) -> dict[str, Any]:
    """Something that changes with each public attribute and each buffer that no checkpoint holds."""

    def sign(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value.detach().nan_to_num().tolist()
        return (id(value), len(value)) if isinstance(value, list | dict) else value if np.isscalar(value) else id(value)

    stored = model.state_dict()
    values = {name: value for name, value in model.named_buffers() if name not in stored}
    for prefix, module in model.named_modules():
        attributes = vars(module).items()
        values |= {f"{prefix}.{name}".lstrip("."): value for name, value in attributes}
    return {name: sign(value) for name, value in values.items()}


@contextmanager
def _attributes_read(model: Classifier) -> Iterator[set[str]]:
    read: set[str] = set()
    kind: Any = type(model)

    def note(self: Classifier, name: str) -> Any:
        read.add(name)
        return (lambda *_, **__: None) if name in ("log", "log_dict") else kind.__getattribute__(self, name)

    model.__class__ = type(kind.__name__, (kind,), {"__getattribute__": note})
    try:
        yield read
    finally:
        model.__class__ = kind


def _generator_states() -> tuple[Any, ...]:
    """Of Python's and numpy's global generators."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
