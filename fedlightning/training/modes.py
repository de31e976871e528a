"""The ways to run the one training step: stacked, compiled, replayed. Each is taken only if it equals the eager one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fedlightning.models import Batch, Classifier
from fedlightning.simulation.exchange import gather
from fedlightning.training.compiler import compile_step
from fedlightning.training.replay import Replay
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import Carry, Rates, Step, make_step, read_state, repeat, stack_step

log = logging.getLogger(__name__)

STEPS_AT_ONCE = 32  # their batches are gathered together: few calls, yet little enough for the processor's cache


class Path(NamedTuple):
    """How a run takes its steps: for `stack` clients at once, compiled or not, and as so many CUDA graphs at once."""

    stack: int = 1
    compiled: bool = False
    replays: int = 0

    def __str__(self) -> str:
        parts = ["compiled" if self.compiled else "eager"]
        parts += [f"{self.stack} clients to a stack"] * (self.stack > 1)
        parts += [f"replayed as a CUDA graph, up to {self.replays} at once"] * (self.replays > 0)
        return ", ".join(parts)


class Steps(NamedTuple):
    """`eager` takes one client's batches of any size. Each of `fast` takes a stack's batches of `width` samples."""

    path: Path
    eager: Step
    fast: Sequence[Step]
    width: int


@torch.no_grad()
def build_steps(
    fabric: Fabric,
    model: Classifier,
    local: LocalSettings,
    wanted: Path,
    width: int,
    extras: Mapping[str, Tensor] | None = None,
) -> Steps:
    """As much of the wanted path as works on all ranks: a client's result must not depend on its rank."""
    step = eager = make_step(model.train(), local.optimizer, local.precision)
    path, fast = Path(), list[Step]()
    if wanted == path:
        return Steps(path, repeat(eager), fast, width)
    carry, batch, rates = _example(model, width, extras)
    with _Watch() as watch:
        expected = eager(carry, batch, rates)
    if watch.draws or watch.waits:
        if fabric.is_global_zero:
            habit = (
                "draws random numbers, in place of using its batch's noise"
                if watch.draws
                else "reads a tensor's values in Python"
            )
            log.warning("The step cannot be stacked, compiled or replayed, as the model %s.", habit)
        return Steps(path, repeat(eager), fast, width)
    tolerance = 0.05 if local.precision == "float32" else 0.5

    def attempt(what: str, build: Callable[[], Step], take: Callable[[Step], Carry]) -> Step | None:
        try:
            built = build()
            failure = None if _agrees(take(built), expected, tolerance) else "its first step differs from the eager one"
        except Exception as error:  # whatever stops a faster path, the eager one still trains
            log.debug("The step cannot be %s", what, exc_info=True)
            failure = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        if failure := next(filter(None, gather(fabric, failure)), None):
            if fabric.is_global_zero:
                log.warning("The step cannot be %s, and runs without that: %s", what, failure)
            return None
        return built

    if wanted.stack > 1:
        many = carry.stacked(wanted.stack), Batch(*(torch.stack([part] * wanted.stack) for part in batch))
        if stacked := attempt("stacked", lambda: stack_step(eager), lambda built: built(*many, rates)):
            step, (carry, batch), path = stacked, many, path._replace(stack=wanted.stack)
    arguments = carry, batch, rates
    if wanted.compiled and (
        compiled := attempt("compiled", lambda: compile_step(step, *arguments), lambda built: built(*arguments))
    ):
        step, path = compiled, path._replace(compiled=True)

    batches = (
        Batch(*(part.expand(STEPS_AT_ONCE, *part.shape).contiguous() for part in batch)) if wanted.replays else batch
    )
    first = Batch(*(part[:1] for part in batches))
    while len(fast) < wanted.replays and (
        replay := attempt(
            "replayed", lambda: Replay(step, carry, batches, rates), lambda built: built(carry, first, rates)
        )
    ):
        fast.append(replay)
    path = path._replace(replays=len(fast))
    return Steps(path, repeat(eager), fast or [repeat(step)] * (path != Path()), width)


class _Watch(TorchDispatchMode):
    """Notes what makes a step more than a fixed function of its inputs. A failed CUDA capture cannot be undone."""

    draws = waits = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention is tagged for its dropout, also at a rate of 0.
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        idle = "attention" in operator.name() and not (given | (kwargs or {})).get("dropout_p")
        self.draws |= torch.Tag.nondeterministic_seeded in operator.tags and not idle
        self.waits |= torch.Tag.data_dependent_output in operator.tags
        return operator(*args, **kwargs or {})


def _example(model: Classifier, width: int, extras: Mapping[str, Tensor] | None) -> tuple[Carry, Batch, Rates]:
    state = read_state(model)
    rng, new = torch.Generator(state.weights.device).manual_seed(0), state.weights.new_empty
    x, noise = new(width, *model.shape).normal_(generator=rng), new(width, model.noise_width).uniform_(generator=rng)
    batch = Batch(x, torch.arange(width, device=x.device) % len(model.classes), x.new_ones(width), noise)
    return Carry.start(state, len(model.loss_names), extras), batch, Rates(x.new_tensor(0.01), x.new_tensor(0.0))


def _agrees(found: Carry, expected: Carry, tolerance: float) -> bool:
    """By gradient, losses and buffers. Adam's first change of a weight is too sensitive to rounding to compare."""
    pairs = [(found.momentum, expected.momentum), (found.loss_sums, expected.loss_sums)]
    pairs += zip(found.state.buffers.values(), expected.state.buffers.values(), strict=True)
    pairs += zip(found.extras.values(), expected.extras.values(), strict=True)
    pairs = [(ours.double(), theirs.double().expand_as(ours)) for ours, theirs in pairs]
    return all(bool((ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6) for ours, theirs in pairs)
