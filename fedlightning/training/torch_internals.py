"""The parts of torch that we need and that have no public name. `tests/training` fails if one of them moves."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel on a GPU."""
    torch._foreach_copy_(targets, sources)


def compile_to_library(program: torch.export.ExportedProgram, path: Path, options: dict[str, Any]) -> None:
    from torch._inductor.utils import fresh_cache  # seconds to import

    with fresh_cache():  # a private folder for sources and object files, which is deleted afterwards
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(options))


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
