"""One training step of each work in every mode that a CPU has, in processor time on one thread.

It shows what tracing, compiling and oneDNN each gain on this processor. A first run compiles for minutes.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.timing import least_seconds
from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.display import table
from fedlightning.models import Batch, Classifier, FedDynST, LucidCNN, RBTNet
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.probe import example_batch, needs_of
from fedlightning.training.products import fastest_products
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import Carry, Rates, read_state

STEPS = 16
WORKS: dict[str, tuple[Callable[[], Classifier], int, int]] = {  # the model, the batch size and the stack
    "edge": (lambda: FedDynST((10, 20), WINDOW_CLASSES), 100, 1),
    "crowd": (lambda: LucidCNN((10, 20), WINDOW_CLASSES), 32, 10),
    "rbtnet": (lambda: RBTNet((41,), "abcde"), 128, 1),
}
PRODUCTS = {"none": None, "torch": "torch", "onednn": "onednn"}


def steps_in(model: Classifier, local: LocalSettings, mode: ExecutionMode) -> Callable[[], object]:
    steps = build_steps(model, needs_of(model), local, mode, local.batch_size)
    assert not steps.refusals, steps.refusals
    carry, batch = Carry.start(read_state(model), len(model.loss_names)), example_batch(model, local.batch_size, 0)
    shape = (STEPS, mode.stack) if mode.stack > 1 else (STEPS,)
    batches = Batch(*(part.expand(*shape, *part.shape).contiguous() for part in batch))
    start, rates = carry.stacked(mode.stack) if mode.stack > 1 else carry, Rates(*torch.tensor([0.005, 0.0]))
    return partial(steps.fast[0] if steps.fast else steps.eager, start, batches, rates)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--products", nargs="+", choices=PRODUCTS, default=["none", fastest_products()])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="also compiled steps")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.works:
        build, batch_size, stack = WORKS[name]
        model, local = build(), LocalSettings(batch_size=batch_size, precision=arguments.precision)
        kinds = [(compiled, each) for compiled in {False, arguments.compile} for each in arguments.products]
        modes = [ExecutionMode(stack, compiled, products=PRODUCTS[each]) for compiled, each in kinds]
        seconds = least_seconds({f"{mode} ({mode.products})": steps_in(model, local, mode) for mode in modes})
        print(table([[name, "ms a step"], *([mode, f"{each / STEPS * 1000:.2f}"] for mode, each in seconds.items())]))


if __name__ == "__main__":
    main()
