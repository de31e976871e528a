"""Matrix products and convolutions by `product.cpp`, for a traced step on a CPU.

MKL, which torch multiplies with, takes longer to set up a small product than to work it out, and on AMD's processors
it leaves AVX-512 unused.
"""

import ctypes
import logging
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedlightning.errors import UserError
from fedlightning.runs.cache import cached_folder

log = logging.getLogger(__name__)

Products = Literal["torch", "small", "all"]  # which are ours; the three round differently
Multiply = Callable[[Tensor, Tensor, int], Tensor]

_SOURCE = Path(__file__).with_name("product.cpp")
_SMALL = 64 * 64  # elements of the right matrix
_FEW_CHANNELS = 32  # for more, oneDNN convolves faster
_TERMS_WORTH_HALVING = 32
_aten = torch.ops.aten

_operators = torch.library.Library("fedlightning", "DEF")
_operators.define(
    "product(Tensor left, Tensor right, int summed, bool halved) -> Tensor", tags=[torch.Tag.flexible_layout]
)
operator = torch.ops.fedlightning.product.default
C_DECLARATION = """AOTITorchError aoti_torch_cpu_product(
    AtenTensorHandle left, AtenTensorHandle right, int64_t summed, int32_t halved, AtenTensorHandle* out)"""


def fastest_products(threads: int) -> Products:
    """By the processor and never by a clock, so that a run repeats."""
    processor = torch.cpu.get_capabilities()
    if sys.platform != "linux" or threads > 1 or not (processor.get("avx2") and processor.get("fma3")):
        return "torch"
    return "all" if "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f") else "small"


def can_build() -> bool:
    """Without a compiler, a run that never asked for one goes on with torch's products."""
    try:
        library()
    except (OSError, UserError, subprocess.CalledProcessError) as error:
        log.info(
            "torch works out the step's products, as our faster code for them cannot be built with %s.", _compiler()
        )
        log.debug("%s", getattr(error, "stderr", error))
        return False
    return True


def _compiler() -> str:
    return os.environ.get("CXX", "g++")


@cache
def library(flags: tuple[str, ...] = ("-march=native",)) -> ctypes.CDLL:
    """Built in about a second, once for a machine. Compiled steps that are loaded later find its functions."""

    def build(folder: Path) -> None:
        headers = Path(torch.__file__).with_name("include")
        command = [*shlex.split(_compiler()), "-std=c++17", "-O2", "-shared", "-fPIC", *flags, f"-I{headers}"]
        linking = [f"-L{headers.with_name('lib')}", "-ltorch_cpu", "-o", str(folder / "product.so")]
        subprocess.run([*command, str(_SOURCE), *linking], capture_output=True, text=True, check=True)

    key = [_SOURCE.read_text(), flags, torch.__version__, dict(torch.cpu.get_capabilities())]
    loaded = ctypes.CDLL(str(cached_folder("steps", key, build) / "product.so"), ctypes.RTLD_GLOBAL)
    address, number = ctypes.c_void_p, ctypes.c_int64
    loaded.fedlightning_product.argtypes = [*[address] * 4, number, number, *[address] * 3, ctypes.c_bool]
    return loaded


def product(left: Tensor, right: Tensor, summed: int, halved: bool = False) -> Tensor:
    """float32 [batch, *rows, *terms] × [batch, terms, columns] → [batch, rows, columns]. `summed` axes are the terms.

    Both may be any view, such as the overlapping patches of a convolution. `halved` rounds them to bfloat16.
    """
    out = _empty_product(left, right, summed, halved)
    of_left, of_right = ((each.data_ptr(), _array(each.shape), _array(each.stride())) for each in (left, right))
    if library().fedlightning_product(out.data_ptr(), *of_left, left.ndim, summed, *of_right, halved):
        raise MemoryError
    return out


def _empty_product(left: Tensor, right: Tensor, summed: int, halved: bool) -> Tensor:
    return left.new_empty(left.shape[0], math.prod(left.shape[1:-summed]), right.shape[2])


@lru_cache(1024)
def _array(numbers: tuple[int, ...]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(numbers))(*numbers)


_operators.impl("product", product, "CPU")
_operators.impl("product", _empty_product, "Meta")


def can_halve(products: Products | None) -> bool:
    """Whether our products can take bfloat16 by themselves, in a step that otherwise keeps to float32."""
    return products == "all" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def replacements(products: Products, halved: bool = False) -> dict[Any, Callable[..., Any]]:
    """For `make_fx`: what stands in for torch's operators. One that gives NotImplemented leaves torch's in place."""

    def multiply(left: Tensor, right: Tensor, summed: int = 1) -> Tensor:
        if left.shape[2:] == (1,):  # an outer product, which a compiler can fuse with its neighbours
            return left * right
        return operator(left, right, summed, halved and right.shape[1] >= _TERMS_WORTH_HALVING)

    def suits(left: Tensor, right: Tensor) -> bool:
        terms, columns = right.shape[-2:]
        if columns == 1:  # MKL is quick with a vector, once it is set up
            return _are_plain(left, right) and left.shape[-2] * terms <= _SMALL
        return _are_plain(left, right) and (products == "all" or terms * columns <= _SMALL)

    def bmm(left: Tensor, right: Tensor) -> Any:
        return multiply(left, right) if suits(left, right) else NotImplemented

    def mm(left: Tensor, right: Tensor) -> Any:
        return multiply(left[None], right[None]).squeeze(0) if suits(left, right) else NotImplemented

    def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
        return mm(left, right) + bias if beta == alpha == 1 and suits(left, right) else NotImplemented

    small: dict[Any, Callable[..., Any]] = {_aten.bmm.default: bmm, _aten.mm.default: mm, _aten.addmm.default: addmm}
    widest = math.inf if halved else _FEW_CHANNELS
    convolutions = {
        _aten.convolution.default: partial(_convolution, multiply, widest),
        _aten.convolution_backward.default: partial(_convolution_backward, multiply, widest),
    }
    return {"torch": {}, "small": small, "all": small | convolutions}[products]


def _are_plain(*tensors: Tensor) -> bool:
    return all(each.dtype == torch.float32 and each.is_cpu and each.numel() for each in tensors)


def _convolution(
    multiply: Multiply, widest: float, maps: Tensor, filters: Tensor, bias: Tensor | None, *settings: Any
) -> Any:
    if max(filters.shape[:2]) > widest or not (padding := _simple_padding(maps, filters, *settings)):
        return NotImplemented
    out = _laid_out_as(maps, _convolve(multiply, maps, filters, padding))
    return out if bias is None else out + bias[:, None, None]


def _convolution_backward(
    multiply: Multiply, widest: float, gradient: Tensor, maps: Tensor, filters: Tensor, _: Any, *rest: Any
) -> Any:
    *settings, (of_maps, of_filters, of_bias) = rest
    if max(filters.shape[:2]) > widest or not (padding := _simple_padding(maps, filters, *settings)):
        return NotImplemented
    outputs, inputs, *kernel = filters.shape
    to_maps = to_filters = None
    if of_maps:
        full = [size - 1 - padded for size, padded in zip(kernel, padding, strict=True)]
        to_maps = _laid_out_as(maps, _convolve(multiply, gradient, filters.flip(2, 3).transpose(0, 1), full))
    if of_filters:
        patches = _patches(maps, kernel, padding).permute(0, 4, 5, 6, 1, 2, 3)
        sums = multiply(patches, gradient.permute(0, 2, 3, 1).reshape(1, -1, outputs), 3)
        to_filters = sums.view(inputs, *kernel, outputs).permute(3, 0, 1, 2).contiguous()
    return to_maps, to_filters, gradient.sum((0, 2, 3)) if of_bias else None


def _simple_padding(maps: Tensor, filters: Tensor, *settings: Any) -> Sequence[int] | None:
    """The padding of a convolution in two dimensions that has no other setting."""
    stride, padding, dilation, transposed, _, groups = settings
    simple = maps.ndim == 4 and {*stride, *dilation, groups} == {1} and not transposed and _are_plain(maps, filters)
    padding = (*padding, *padding)[:2]  # one number stands for both axes
    return padding if simple and padding[0] < filters.shape[2] and padding[1] < filters.shape[3] else None


def _convolve(multiply: Multiply, maps: Tensor, filters: Tensor, padding: Sequence[int]) -> Tensor:
    patches, outputs = _patches(maps, filters.shape[2:], padding), len(filters)
    sums = multiply(patches, filters.flatten(1).T[None], 3)
    return sums.view(*patches.shape[1:4], outputs).permute(0, 3, 1, 2)


def _patches(maps: Tensor, kernel: Sequence[int], padding: Sequence[int]) -> Tensor:
    """A view [1, batch, height, width, channels, *kernel]."""
    padded = nn.functional.pad(maps.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    batch, height, width, channels = padded.shape
    shape = 1, batch, height - kernel[0] + 1, width - kernel[1] + 1, channels, *kernel
    within = width * channels, channels
    return padded.contiguous().as_strided(shape, (0, height * width * channels, *within, 1, *within))


def _laid_out_as(maps: Tensor, result: Tensor) -> Tensor:
    """As torch's would be, on which a model's `view` may rely."""
    return result.contiguous() if maps.is_contiguous() else result
