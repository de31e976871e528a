"""A traced step's products, attention and masked batch norm, against torch's."""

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

SETTINGS = LocalSettings(epochs=2, batch_size=16, optimizer="sgd")
needs_onednn = pytest.mark.skipif(not products.onednn_is_exact(), reason="oneDNN rounds to bfloat16 here")


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(products, "_LARGE", 0)


@needs_onednn
def test_only_a_step_of_large_products_suits_onednn():
    large, small = torch.ones(64, 64), torch.ones(100, 20, 20)
    assert products.onednn_suits(lambda: (large @ large, small[:2] @ small[:2]))
    assert not products.onednn_suits(lambda: (large @ large, small @ small))


@needs_onednn
@settings(max_examples=25)
@given(st.integers(1, 3), *[st.integers(1, 150)] * 3)
def test_onednn_keeps_float32_and_leaves_torch_as_it_was(batch, rows, terms, columns):
    torch.manual_seed(0)
    left, right = torch.randn(batch, terms, rows).mT, torch.randn(batch, terms, columns)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with products.multiplying_with("onednn"):
        found = left @ right, left[0] @ right[0]
    expected = (left.double() @ right.double()).float()
    torch.testing.assert_close(found, (expected, expected[0]), rtol=0, atol=1e-4)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_where_onednn_would_round_it_is_not_taken(monkeypatch, all_are_large):
    monkeypatch.setattr(torch, "bmm", lambda left, right: left.bfloat16().float() @ right)
    monkeypatch.setattr(products, "onednn_is_exact", products.onednn_is_exact.__wrapped__)
    assert products.fastest_products() == "torch"
    steps = build_steps(MODELS["MLP"](), Needs(), SETTINGS, ExecutionMode(products="onednn"), 16)
    assert steps.mode == ExecutionMode(products="torch")


def test_tiny_products_become_loops():
    inputs = [torch.randn(3, 4, 16), torch.randn(3, 16, 4), torch.randn(3, 16, 5)]
    graph = trace(lambda x, tiny, larger: (x @ tiny, x @ larger), inputs, products.TINY_PRODUCTS)
    assert graph.code.count("aten.bmm") == 1
    torch.testing.assert_close(graph(*inputs), (inputs[0] @ inputs[1], inputs[0] @ inputs[2]))


@needs_onednn
@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, "onednn"),
        ({"cpu_name": "AMD EPYC"}, "torch"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True}, "torch"),
        ({"cpu_name": "Neoverse", "neon": True}, "torch"),
    ],
)
def test_the_processor_decides(processor, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    assert products.fastest_products() == expected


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


@needs_onednn
@pytest.mark.parametrize(("name", "stack"), [*((name, 1) for name in MODELS), ("FedDynST", 2), ("LucidCNN", 2)])
def test_a_traced_step_with_onednn_trains_as_the_eager_one(name, stack, all_are_large):
    model, (x, y) = model_and_samples(name, 56)
    assert_trains_as_eager(model, x, y, ExecutionMode(stack, products="onednn"))


@needs_onednn
@pytest.mark.parametrize("name", ["FedDynST", "RBTNet"])
def test_with_bfloat16_its_losses_are_nearly_the_eager_ones(name, all_are_large):
    model, (x, y) = model_and_samples(name, 64)
    halved = replace(SETTINGS, precision="bfloat16")
    eager, ours = (
        train(model, steps_for(model.float(), halved, mode), [(x.float(), y)], halved)[0].losses
        for mode in (ExecutionMode(), ExecutionMode(products="onednn"))
    )
    assert ours == pytest.approx(eager, abs=0.01)


@needs_onednn
@pytest.mark.slow
def test_a_compiled_step_with_batch_norm_takes_the_short_batches_too(all_are_large):
    model, (x, y) = model_and_samples("RBTNet", 56)
    assert assert_trains_as_eager(model, x, y, ExecutionMode(compiled=True, products="onednn")).pads


@needs_onednn
@pytest.mark.slow
def test_a_model_that_sees_the_padding_beside_its_batch_norm_gets_none(all_are_large):
    class Centring(Classifier):
        def __init__(self):
            super().__init__((10,), "abc")
            self.layers = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 3))

        def forward(self, x):
            return self.layers(x) - x.mean(0)[:3] / 100

    x, y = model_and_samples("MLP", 56)[1]
    assert not assert_trains_as_eager(Centring(), x, y, ExecutionMode(compiled=True, products="onednn")).pads
