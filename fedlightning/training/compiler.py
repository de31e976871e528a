"""The training step as one graph, traced from the eager one. It is run as it is, or compiled by Inductor."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fedlightning.models import Batch
from fedlightning.runs.cache import cached_folder, private_folder
from fedlightning.training.clipping import PrivateBatch
from fedlightning.training.products import TINY_PRODUCTS, Products, multiplying_with
from fedlightning.training.stand_ins import PLAIN_ATTENTION, masked_batch_norm
from fedlightning.training.step import Carry, Rates, Step
from fedlightning.training.torch_internals import compile_to_library, load_library, trace, without_lookups

log = logging.getLogger(__name__)


_CPU_OPTIONS = {
    "aot_inductor.precompile_headers": False,  # this and the next three save seconds of a first run
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
    "cpp.vec_isa_ok": True,
    "realize_reads_threshold": 3,  # store a value that inner loops share, in place of working it out in each
}

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


def graph_step(
    step: Step,
    carry: Carry,
    batch: Batch | PrivateBatch,
    rates: Rates,
    products: Products | None,
    compiled: bool,
) -> Step:
    """The step for arguments shaped like these. Models that differ only in the values of tensors share a compiled one.

    With `products`, the graph also works out attention over a few tokens by plain products and, if it is compiled,
    batch norm leaves out the padding.
    """

    def flat_step(*values: Tensor) -> tuple[Tensor, ...]:
        start, end = len(carry.flat()), len(values) - len(rates)  # of the batch
        return tuple(step(carry.like(values[:start]), type(batch)(*values[start:end]), Rates(*values[end:])).flat())

    carry, batch = carry.like([value.clone() for value in carry.flat()]), type(batch)(*map(Tensor.clone, batch))
    inputs = [*carry.flat(), *batch, *map(Tensor.clone, rates)]
    replacements: dict[Any, Any] = dict(PLAIN_ATTENTION) if products else {}
    if products and compiled:
        replacements |= TINY_PRODUCTS
    if products and compiled and batch.mask.ndim == 1:
        replacements |= masked_batch_norm(batch.mask)
    graph = trace(flat_step, inputs, replacements)
    constants = _lift_constants(graph)
    kernel = (_for_gpu if batch.x.is_cuda else _for_cpu)(graph, inputs + constants) if compiled else _as_it_is(graph)

    def fast_step(carry: Carry, batch: Batch | PrivateBatch, rates: Rates) -> Carry:
        with multiplying_with(products):
            return carry.like(kernel([*carry.flat(), *batch, *rates, *constants]))

    return fast_step


def _as_it_is(graph: fx.GraphModule) -> Kernel:
    """Ready at once, and without the cost of autograd and `torch.func`, which is most of a small eager step's."""
    graph.graph.eliminate_dead_code()
    function = without_lookups(graph.graph)

    def kernel(values: list[Tensor]) -> Sequence[Tensor]:
        with torch.inference_mode():
            results = function(*values)
        return [result.clone() for result in results]  # ordinary tensors again

    return kernel


def _for_gpu(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    log.info("Compiling the training step for the GPU, or taking it from Inductor's cache.")
    # By default that cache lies in the shared temporary folder, under a name that anyone could take first.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(private_folder("inductor"))
    compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Inductor's advice to torch's developers
        compiled(*inputs)
    return lambda values: compiled(*values)


def _for_cpu(graph: fx.GraphModule, inputs: list[Tensor]) -> Kernel:
    """Ahead of time, as a library: it loads in milliseconds, where `torch.compile` takes seconds to find its cache."""

    def build(folder: Path) -> None:
        log.info("Compiling the training step. Later runs of this model take it from the cache.")
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from within torch
            compile_to_library(graph, inputs, folder / "step.pt2", _CPU_OPTIONS)

    machine = [torch.__version__, dict(torch.cpu.get_capabilities()), torch.get_num_threads(), _CPU_OPTIONS]
    key = [graph.code, [(value.dtype, value.shape, value.stride()) for value in inputs], machine]
    return load_library(cached_folder("steps", key, build) / "step.pt2")


def _lift_constants(graph: fx.GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that the step holds itself, such as η and μ, and give their values."""
    constants, last = [], graph.graph.find_nodes(op="placeholder")[-1]
    for node in graph.graph.find_nodes(op="get_attr"):
        constants.append(getattr(graph, node.target).clone())
        with graph.graph.inserting_after(last):
            last = graph.graph.placeholder(f"constant_{len(constants)}")
        node.replace_all_uses_with(last)
        graph.graph.erase_node(node)
    graph.recompile()
    return constants
