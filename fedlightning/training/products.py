"""Which library multiplies matrices in a traced step on a CPU.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also brings, uses it.
torch hands float32 products to oneDNN only if it may round them to bfloat16, which oneDNN does on some processors and
not on others. So it is taken only where it is seen to keep every bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from fedlightning.training.torch_internals import ProductWatch

Products = Literal["torch", "onednn"]  # the two round differently
_LARGE, _LARGE_SHARE = 1 << 16, 0.8
_TINY = 256  # multiply-adds in each of a batch's products, up to which compiled loops beat a library


def fastest_products() -> Products:
    """By the processor and never by a clock, so that a run repeats."""
    processor = torch.cpu.get_capabilities()
    is_wide_amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_bf16")
    return "onednn" if is_wide_amd and onednn_is_exact() else "torch"


def onednn_suits(step: Callable[[], object]) -> bool:
    """Whether nearly all the step's multiply-adds are in large products. With many small ones, MKL is the faster."""
    with ProductWatch() as watch:
        step()
    large, every = (sum(count * size for count, size in watch.products if size >= least) for least in (_LARGE, 0))
    return large >= _LARGE_SHARE * every and onednn_is_exact()


@contextmanager
def multiplying_with(products: Products | None) -> Iterator[None]:
    if products != "onednn":
        yield
        return
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    try:
        settings.fp32_precision = "bf16"
        yield
    finally:
        settings.fp32_precision = before


@cache
def onednn_is_exact() -> bool:
    """Whether numbers with all of float32's digits come through products with the identity unchanged."""
    values, identity = torch.rand(2, 128, 128, generator=torch.Generator().manual_seed(0)), torch.eye(128)
    with multiplying_with("onednn"):
        results = values[0] @ identity, identity @ values[0], torch.bmm(values, identity.repeat(2, 1, 1))[0]
    return all(torch.equal(result, values[0]) for result in results)


def _tiny_products(left: Tensor, right: Tensor) -> Any:
    if not 0 < left.shape[1:].numel() * right.shape[2] <= _TINY:
        return NotImplemented
    return (left[..., None] * right[:, None]).sum(2)


TINY_PRODUCTS = {torch.ops.aten.bmm.default: _tiny_products}  # for `make_fx`, in a step that will be compiled
