"""Our own products, convolutions, attention and masked batch norm, against torch's."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedlightning.models import Classifier
from fedlightning.training import products
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.probe import Needs
from fedlightning.training.settings import LocalSettings
from fedlightning.training.stand_ins import PLAIN_ATTENTION, masked_batch_norm
from fedlightning.training.torch_internals import trace
from tests.training.helpers import MODELS, model_and_samples, steps_for, train

pytestmark = pytest.mark.skipif(products.fastest_products(1) == "torch", reason="needs Linux and AVX2")
SETTINGS = LocalSettings(epochs=2, batch_size=16, optimizer="sgd")
SIZES = st.integers(1, 21) | st.sampled_from([32, 48, 63, 64, 65, 130, 530])
LAYOUTS = st.sampled_from(["rows", "columns", "apart", "repeated"])


def matrices(batch, rows, columns, layout):
    """Whole numbers, whose products are exact in any order, also as bfloat16. What lies between must stay unread."""
    values = torch.randint(-9, 10, (batch, rows, columns)).float()
    if layout == "apart":
        return torch.full((batch, rows + 1, 2 * columns), torch.nan)[:, 1:, ::2].copy_(values)
    return {"rows": values, "columns": values.mT.contiguous().mT, "repeated": values[:1, :1].expand_as(values)}[layout]


@settings(max_examples=200)
@given(st.integers(1, 3), SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.booleans())
def test_a_product_of_any_sizes_and_layouts_is_exact(batch, rows, terms, columns, of_left, of_right, halved):
    torch.manual_seed(0)
    left, right = matrices(batch, rows, terms, of_left), matrices(batch, terms, columns, of_right)
    assert torch.equal(products.product(left, right, 1, halved), left @ right)


@pytest.mark.skipif(not products.can_halve("all"), reason="needs bfloat16")
def test_a_halved_product_rounds_as_torch_does():
    left, right = torch.randn(2, 3, 40, 40, generator=torch.manual_seed(0))
    expected = left.bfloat16().float() @ right.bfloat16().float()
    torch.testing.assert_close(products.product(left, right, 1, halved=True), expected, rtol=0, atol=1e-4)


def test_narrower_vectors_give_the_same_bits(monkeypatch):
    torch.manual_seed(0)
    pairs = [(torch.randn(2, 23, 700), right) for n in (1, 20, 75) for right in [torch.randn(2, n, 700).mT]]
    pairs += [(left, right.contiguous()) for left, right in pairs]
    native, narrow = [products.product(*pair, 1) for pair in pairs], products.library(("-mavx2", "-mfma"))
    monkeypatch.setattr(products, "library", lambda: narrow)
    torch.testing.assert_close([products.product(*pair, 1) for pair in pairs], native, rtol=0, atol=0)


@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("kernel", "options", "is_ours"),
    [
        ((3, 3), {"padding": 1}, True),
        ((1, 4), {}, True),
        ((2, 3), {"padding": (0, 2)}, True),
        ((3, 3), {"padding": 3}, False),
        ((3, 3), {"stride": 2}, False),
        ((3, 3), {"dilation": 2}, False),
    ],
)
def test_a_convolution_and_its_gradients(kernel, options, is_ours, memory_format, halved):
    def function(*values):
        out, pull_back = torch.func.vjp(lambda *each: nn.functional.conv2d(*each, **options), *values)
        return out, *pull_back(out % 3)

    torch.manual_seed(0)
    maps, *rest = (torch.randint(-2, 3, shape).float() for shape in [(2, 4, 6, 7), (5, 4, *kernel), (5,)])
    inputs = [maps.contiguous(memory_format=memory_format), *rest]
    graph = trace(function, inputs, products.replacements("all", halved))
    found = graph(*inputs)
    assert ("aten.convolution" not in graph.code) == is_ours
    torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0)
    assert found[0].stride() == function(*inputs)[0].stride()


@pytest.mark.parametrize(("level", "expected"), [("torch", 0), ("small", 1), ("all", 2)])
def test_which_products_are_ours(level, expected):
    inputs = [torch.ones(3, 64), torch.ones(64, 64), torch.ones(64, 65)]
    graph = trace(lambda x, a, b: (x @ a, x @ b, x.double() @ a.double()), inputs, products.replacements(level))
    assert graph.code.count("fedlightning.product") == expected


@pytest.mark.parametrize(
    ("processor", "threads", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx2": True, "fma3": True, "avx512_f": True}, 1, "all"),
        ({"cpu_name": "AMD EPYC", "avx2": True, "fma3": True}, 1, "small"),
        ({"cpu_name": "AMD EPYC", "avx2": True, "fma3": True}, 2, "torch"),
        ({"cpu_name": "Intel Xeon", "avx2": True, "fma3": True, "avx512_f": True}, 1, "small"),
        ({"cpu_name": "Neoverse", "neon": True}, 1, "torch"),
    ],
)
def test_the_processor_decides(processor, threads, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    assert products.fastest_products(threads) == expected


@pytest.mark.parametrize(
    ("tokens", "options", "is_ours"),
    [
        (4, {}, True),
        (17, {}, False),
        (4, {"is_causal": True}, False),
        (4, {"scale": 0.1}, False),
        (4, {"attn_mask": torch.eye(4, dtype=torch.float64)}, False),
    ],
)
def test_attention_and_its_gradients(tokens, options, is_ours):
    def function(*values):
        out, pull_back = torch.func.vjp(partial(nn.functional.scaled_dot_product_attention, **options), *values)
        return out, *pull_back(out.sin())

    inputs = list(torch.randn(3, 2, 3, tokens, 8, dtype=torch.float64, generator=torch.manual_seed(0)))
    graph = trace(function, inputs, PLAIN_ATTENTION)
    assert ("flash" not in graph.code) == is_ours
    torch.testing.assert_close(graph(*inputs), function(*inputs))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 2, 5)])
def test_masked_batch_norm_is_that_of_the_short_batch(shape, affine):
    def function(x, upstream, mask, weight, bias, mean, variance):
        def norm(x, weight, bias):
            kept = mean.clone(), variance.clone()
            return nn.functional.batch_norm(x, *kept, *([weight, bias] if affine else []), training=True), kept

        out, pull_back, kept = torch.func.vjp(norm, x, weight, bias, has_aux=True)
        return out, *pull_back(upstream), *kept

    torch.manual_seed(0)
    x, upstream, *rest = (torch.randn(each, dtype=torch.float64) for each in [(7, *shape)] * 2 + [(3,)] * 4)
    mask, upstream[4:] = (torch.arange(7) < 4).double(), 0
    inputs = [x, upstream, mask, *rest]
    out, to_x, *others = trace(function, inputs, masked_batch_norm(mask))(*inputs)
    torch.testing.assert_close((out[:4], to_x[:4], *others), function(x[:4], upstream[:4], mask[:4], *rest))
    assert not to_x[4:].any()


def assert_trains_as_eager(model, x, y, mode):
    clients = list(zip(x.float().split([37, 16, 3]), y.split([37, 16, 3]), strict=True))
    steps, eager = steps_for(model.float(), SETTINGS, mode), train(model, steps_for(model, SETTINGS), clients, SETTINGS)
    torch.testing.assert_close(train(model, steps, clients, SETTINGS), eager, rtol=1e-3, atol=1e-5)
    return steps


@pytest.mark.parametrize(("name", "stack"), [*((name, 1) for name in MODELS), ("FedDynST", 2), ("LucidCNN", 2)])
def test_a_traced_step_with_our_products_trains_as_the_eager_one(name, stack):
    model, (x, y) = model_and_samples(name, 56)
    assert_trains_as_eager(model, x, y, ExecutionMode(stack, products="all"))


@pytest.mark.parametrize("name", ["FedDynST", "RBTNet"])
def test_with_bfloat16_its_losses_are_nearly_the_eager_ones(name):
    model, (x, y) = model_and_samples(name, 64)
    halved = replace(SETTINGS, precision="bfloat16")
    eager, ours = (
        train(model, steps_for(model.float(), halved, mode), [(x.float(), y)], halved)[0].losses
        for mode in (ExecutionMode(), ExecutionMode(products="all"))
    )
    assert ours == pytest.approx(eager, abs=0.01)


@pytest.mark.slow
def test_a_compiled_step_with_batch_norm_takes_the_short_batches_too():
    model, (x, y) = model_and_samples("RBTNet", 56)
    assert assert_trains_as_eager(model, x, y, ExecutionMode(compiled=True, products="all")).pads


@pytest.mark.slow
def test_a_model_that_sees_the_padding_beside_its_batch_norm_gets_none():
    class Centring(Classifier):
        def __init__(self):
            super().__init__((10,), "abc")
            self.layers = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 3))

        def forward(self, x):
            return self.layers(x) - x.mean(0)[:3] / 100

    x, y = model_and_samples("MLP", 56)[1]
    assert not assert_trains_as_eager(Centring(), x, y, ExecutionMode(compiled=True, products="all")).pads


def test_without_a_compiler_the_step_is_traced_with_torchs_products(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FEDLIGHTNING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(products, "library", products.library.__wrapped__)
    with caplog.at_level(logging.INFO):
        steps = build_steps(MODELS["MLP"](), Needs(), SETTINGS, ExecutionMode(products="all"), 16)
    assert (steps.mode, steps.refusals) == (ExecutionMode(products="torch"), [])
    assert "cannot be built with" in caplog.text
