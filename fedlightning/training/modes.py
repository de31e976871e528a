"""The ways to run the one step: stacked, traced, compiled, replayed. Each is taken only if it equals the eager one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedlightning.models import Batch, Classifier
from fedlightning.models.classifier import batch_norm_layers
from fedlightning.training.clipping import PrivateBatch, clipped_gradient
from fedlightning.training.compiler import graph_step
from fedlightning.training.probe import Needs, close, example_batch
from fedlightning.training.products import Products, onednn_suits
from fedlightning.training.replay import Replay
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import Carry, Rates, Step, make_step, read_state, repeat, stack_step

log = logging.getLogger(__name__)

STEPS_AT_ONCE = 32  # their batches are gathered together: few calls, yet little enough for the processor's cache


class ExecutionMode(NamedTuple):
    """How a run takes its steps: for `stack` clients at once, compiled or not, and as so many CUDA graphs at once.

    With `products`, a CPU traces the step even where it does not compile it, and that says which library multiplies.
    """

    stack: int = 1
    compiled: bool = False
    replays: int = 0
    products: Products | None = None

    def __str__(self) -> str:
        parts = ["compiled" if self.compiled else "traced" if self.products else "eager"]
        if self.products == "onednn":
            parts.append("with oneDNN's products")
        if self.stack > 1:
            parts.append(f"{self.stack} clients to a stack")
        if self.replays:
            parts.append(f"replayed as a CUDA graph, up to {self.replays} at once")
        return ", ".join(parts)


class Steps(NamedTuple):
    """`eager` takes one client's batches of any size. Each of `fast` takes a stack's batches of `width` samples.

    With `pads`, short batches are padded to that width. `refusals` say why the mode is less than was wanted.
    """

    mode: ExecutionMode
    eager: Step
    fast: Sequence[Step]
    width: int
    pads: bool = True
    refusals: Sequence[str] = ()


@torch.no_grad()
def build_steps(
    model: Classifier,
    needs: Needs,
    local: LocalSettings,
    wanted: ExecutionMode,
    width: int,
    extras: Mapping[str, Tensor] | None = None,
    private: bool = False,
) -> Steps:
    """As much of the wanted mode as suits the model and works here. A `private` step takes `PrivateBatch`es."""
    model.train()
    step = eager = make_step(model, local.optimizer, local.precision, clipped_gradient(model) if private else None)
    mode, fast, refusals = ExecutionMode(), list[Step](), list[str]()
    if needs.eager or model.device.type != "cpu":
        wanted = wanted._replace(products=None)
    if needs.eager and wanted != mode:
        refusals.append(f"The step cannot be stacked, compiled or replayed, as the model {needs.eager}.")
    elif needs.whole_batches and wanted.stack > 1:
        refusals.append(f"The step cannot be stacked, as the model {needs.whole_batches}.")
        wanted = wanted._replace(stack=1)
    if needs.eager or wanted == mode:
        return Steps(mode, repeat(eager), fast, width, False, refusals)

    # A step is built from one batch and checked on another, which shows what tracing took for a constant.
    traced, checked = (_example(model, width, seed, private) for seed in range(2))
    carry = Carry.start(read_state(model), len(model.loss_names), extras)
    rates = Rates(traced.x.new_tensor(0.01), traced.x.new_tensor(0.0))
    expected, tolerance = _compared(eager(carry, checked, rates)), 0.05 if local.precision == "float32" else 0.5

    def attempt(what: str, build: Callable[[], Step], start: Carry, batch: Batch) -> Step | None:
        try:
            built = build()
            if close(_compared(built(start, batch, rates)), expected, tolerance):
                return built
            failure = "its first step differs from the eager one"
        except Exception as error:  # whatever stops a faster mode, the eager one still trains
            log.debug("The step cannot be %s", what, exc_info=True)
            failure = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        refusals.append(f"The step cannot be {what}, and runs without that: {failure}")
        return None

    if wanted.stack > 1:
        many = carry.stacked(wanted.stack), _repeated(traced, wanted.stack), _repeated(checked, wanted.stack)
        if stacked := attempt("stacked", lambda: stack_step(eager), many[0], many[2]):
            step, (carry, traced, checked), mode = stacked, many, mode._replace(stack=wanted.stack)
    products = wanted.products
    if products == "onednn" and not onednn_suits(lambda: step(carry, traced, rates)):
        products = "torch"
    attempts = [True] if wanted.compiled else []
    if products:  # a step that cannot be compiled is still traced
        attempts.append(False)
    for compiled in attempts:
        build = partial(graph_step, step, carry, traced, rates, products, compiled)
        if graph := attempt("compiled" if compiled else "traced", build, carry, checked):
            step, mode = graph, mode._replace(compiled=compiled, products=products)
            break
    pads = not needs.whole_batches
    if mode.compiled and mode.products and batch_norm_layers(model):
        pads = _leaves_out_padding(step, eager, carry, checked, rates, tolerance)
    while len(fast) < wanted.replays and (
        replay := attempt(
            "replayed",
            lambda: Replay(step, carry, _repeated(traced, STEPS_AT_ONCE), rates),
            carry,
            _repeated(checked, 1),
        )
    ):
        fast.append(replay)
    mode = mode._replace(replays=len(fast))
    if not fast and mode != ExecutionMode():
        fast.append(repeat(step))
    return Steps(mode, repeat(eager), fast, width, bool(fast) and pads, refusals)


def _leaves_out_padding(fast: Step, eager: Step, carry: Carry, batch: Batch, rates: Rates, tolerance: float) -> bool:
    """Two paddings must give the same bits, and the short batch's result but for rounding."""
    count = len(batch.y) // 2 + 1
    if count == len(batch.y):
        return False
    results = []
    for scale in (1, 10):
        x, mask = batch.x.clone(), batch.mask.clone()
        x[count:], mask[count:] = x[count:] * scale, 0
        results.append(_compared(fast(carry, batch._replace(x=x, mask=mask), rates)))
    short = _compared(eager(carry, Batch(*(part[:count] for part in batch)), rates))
    return all(map(torch.equal, *results)) and close(results[0], short, tolerance)


def _example(model: Classifier, size: int, seed: int, private: bool) -> Any:
    batch = example_batch(model, size, seed)
    if not private:
        return batch
    # A step that lacked the clipping or the noise would not pass for the eager one on this batch.
    noise = read_state(model).weights
    return PrivateBatch(*batch, batch.mask * 0.01 / (seed + 1), noise * (seed + 1) * size * 0.001 / noise.norm())


def _repeated(batch: Batch, count: int) -> Batch:
    return Batch(*(torch.stack([part] * count) for part in batch))


def _compared(carry: Carry) -> list[Tensor]:
    """Gradient, losses and buffers. Adam's first change of a weight is too sensitive to rounding to compare."""
    return [carry.momentum, carry.loss_sums, *carry.state.buffers.values(), *carry.extras.values()]
