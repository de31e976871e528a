"""The parts of torch that we need and that have no public name. `tests/training` fails if one of them moves."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel on a GPU."""
    torch._foreach_copy_(targets, sources)


def trace(function: Callable[..., Any], inputs: list[Tensor], replacements: Mapping[Any, Any]) -> fx.GraphModule:
    """`make_fx`, without the fake tensor that it would note at each node, which takes most of its time."""
    with mock.patch.object(proxy_tensor, "set_meta", lambda proxy, _: proxy):
        return proxy_tensor.make_fx(function, replacements)(*inputs)


def without_lookups(graph: fx.Graph) -> Callable[..., Any]:
    """The graph's code with each operator bound to its C++ function."""
    code, operators = graph.python_code("self"), {str(node.target): node.target for node in graph.nodes}
    names = dict(code.globals)

    def bind(call: re.Match[str]) -> str:
        name, operator = "_" + call[1].replace(".", "_"), operators[call[1]]
        names[name] = operator._op
        return f"{name}("

    exec(re.sub(r"torch\.ops\.(\w+\.\w+\.\w+)\(", bind, code.src), names)
    return lambda *inputs: names["forward"](None, *inputs)


def compile_to_library(graph: fx.GraphModule, inputs: list[Tensor], path: Path, options: dict[str, Any]) -> None:
    """As `aoti_compile_and_package`, but without `torch.export`, which would trace the graph once more."""
    from torch._inductor.package import package_aoti  # seconds to import
    from torch._inductor.utils import fresh_cache

    with fresh_cache(), _sources_side_by_side():  # in a private folder, which is deleted afterwards
        files: Any = torch._inductor.aot_compile(graph, tuple(inputs), options=options | {"aot_inductor.package": True})
        package_aoti(str(path), files)


@contextmanager
def _sources_side_by_side() -> Iterator[None]:
    """Inductor would compile a library's sources one after another. Here only linking waits for them."""
    from torch._inductor.cpp_builder import CppBuilder

    build, started = CppBuilder.build, list[Future[None]]()

    def start(builder: CppBuilder) -> None:
        if builder.get_target_file_path().endswith((".wrapper.o", ".kernel.o")):
            started.append(pool.submit(build, builder))
            return
        for each in started:
            each.result()
        build(builder)

    with ThreadPoolExecutor(2) as pool, mock.patch.object(CppBuilder, "build", start):
        yield


def load_library(path: Path) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Without `aoti_load_package`, whose import and checks take seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).run


class OperatorWatch(TorchDispatchMode):
    """Notes whether the operators that run under it draw random numbers, or let tensors' values steer what follows."""

    draws = reads_values = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        given |= kwargs or {}
        # Attention is tagged for its dropout also at a rate of 0, and indexing for its shape also with integers.
        idle_attention = "attention" in operator.name() and not given.get("dropout_p")
        by_integers = operator.name() == "aten::index.Tensor" and not any(
            index is not None and index.dtype == torch.bool for index in given["indices"]
        )
        self.draws |= torch.Tag.nondeterministic_seeded in operator.tags and not idle_attention
        self.reads_values |= torch.Tag.data_dependent_output in operator.tags
        self.reads_values |= torch.Tag.dynamic_output_shape in operator.tags and not by_integers
        return operator(*args, **kwargs or {})


class ProductWatch(TorchDispatchMode):
    """Notes the matrix products that run under it: of each operator, how many it works out, and their multiply-adds."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[tuple[int, int]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.name() in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"):
            *batch, rows, terms = args[-2].shape
            self.products.append((math.prod(batch), rows * terms * args[-1].shape[-1]))
        return operator(*args, **kwargs or {})
