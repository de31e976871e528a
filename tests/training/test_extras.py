"""What strategies, clipping, class weights and faults add to local training."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.models import Batch
from fedlightning.simulation.faults import Faults
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.probe import needs_of
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import Carry, Rates, make_extras, make_step, read_state, state_dict_of
from tests.strategies.test_strategies import state, update
from tests.training.helpers import CUDA, MODELS, model_and_samples, steps_for, train


@pytest.mark.parametrize("frozen", [False, True])
def test_the_step_equals_a_proximal_loss_with_torchs_clipping_and_adamw(frozen):
    model, (x, y) = model_and_samples("MLP", 9)
    next(model.parameters()).requires_grad_(not frozen)
    twin, start, batch = copy.deepcopy(model), read_state(model), Batch(x, y, x.new_ones(9), x[:, :0])
    theirs, step = torch.optim.AdamW(twin.parameters(), lr=0.01, weight_decay=0.3), make_step(model, "adamw")
    carry = Carry.start(start, 2, make_extras(start.weights, 2.0, 0.05, None))
    for _ in range(5):
        with torch.no_grad():
            carry = step(carry, batch, Rates(x.new_tensor(0.01), x.new_tensor(0.3)))
        theirs.zero_grad()
        distance = (torch.nn.utils.parameters_to_vector(twin.parameters()) - start.weights).square().sum()
        (twin.loss(batch)[0] + 2.0 / 2 * distance).backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.05) > 0.05
        theirs.step()
    torch.testing.assert_close(state_dict_of(model, carry.state), dict(twin.state_dict()), rtol=1e-6, atol=1e-8)


def test_under_sgd_the_mean_gradient_is_scaffolds_option_two():
    model, samples = model_and_samples("MLP", 30)
    settings, start = LocalSettings(epochs=2, batch_size=8, optimizer="sgd"), read_state(model).weights
    correction = torch.randn_like(start)  # c − cᵢ
    (sent,) = train(
        model, steps_for(model, settings), [samples], settings, lambda _: make_extras(start, None, None, correction)
    )
    torch.testing.assert_close(sent.gradient, -correction + (start - sent.state.weights) / (8 * 0.005))


@pytest.mark.parametrize(
    ("mode", "device"),
    [
        (ExecutionMode(stack=3), "cpu"),
        pytest.param(ExecutionMode(compiled=True), "cpu", marks=pytest.mark.slow),
        pytest.param(ExecutionMode(3, compiled=True), "cpu", marks=pytest.mark.slow),
        *(
            pytest.param(ExecutionMode(stack, c, 2), "cuda", marks=CUDA.marks)
            for stack in (1, 2)
            for c in (False, True)
        ),
    ],
)
def test_each_mode_gives_each_client_its_own_extras(mode, device):
    sizes, settings = [37, 16, 1, 90], LocalSettings(epochs=2, batch_size=16)
    model, (x, y) = model_and_samples("LucidCNN", sum(sizes), device)
    model.weigh_classes(torch.tensor([1, 9], device=device), 0.5)
    clients, start = list(zip(x.split(sizes), y.split(sizes), strict=True)), read_state(model).weights.cpu()

    def extras(client):
        return make_extras(start, 0.5 + client, 0.3, start.roll(client) / 10)

    steps = build_steps(model, needs_of(model), settings, mode, 16, extras(0))
    assert steps.mode == mode
    eager = train(model, steps_for(model, settings), clients, settings, extras)
    torch.testing.assert_close(train(model, steps, clients, settings, extras), eager, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_class_weights_scale_the_loss_of_their_class(name):
    model, (x, _) = model_and_samples(name, 4)
    batch = Batch(x, torch.zeros(4, dtype=torch.int64), x.new_ones(4), torch.rand(4, model.noise_width).to(x))
    plain, counts = model.eval().loss(batch), torch.tensor([10] + [30] * (len(model.classes) - 1))
    model.weigh_classes(counts, 1)
    weighted, factor = model.loss(batch), counts.sum() / (len(counts) * 10)  # scikit-learn's "balanced"
    errors = plain[1] + (plain[2] if name == "FloodNet" else 0)
    torch.testing.assert_close(weighted[0] - plain[0], (factor.double() - 1) * errors, rtol=1e-6, atol=0)
    torch.testing.assert_close(weighted[1], plain[1])


def test_dropouts_and_stragglers_come_at_their_rates():
    epochs = [Faults(dropout=0.2, stragglers=0.5).epochs(5, 0, r, c) for r in range(1, 51) for c in range(100)]
    shares = [epochs.count(count) / len(epochs) for count in range(6)]
    assert shares == pytest.approx([0.2, 0.1, 0.1, 0.1, 0.1, 0.4], abs=0.02)


@given(st.integers(0, 1000), st.integers(5, 60))
def test_a_larger_share_keeps_the_bad_clients_of_a_smaller_one(seed, count):
    few, many = (Faults(bad_clients=share).bad(range(count), seed) for share in (0.2, 0.4))
    assert few <= many
    assert abs(len(many) - 0.4 * count) <= 0.5


def test_what_a_bad_client_sends():
    faults, start = Faults(behaviour="flip_signs", scale=2, reported_loss=0), state(1, 1, mean=0.0)
    sent = faults.sent(update([2, 0], loss=3.0, mean=5.0), start, seed=0)
    assert (sent.state.weights.tolist(), sent.state.buffers["mean"], sent.losses["total"]) == ([-1, 3], 5, 0)
    noisy = replace(faults, behaviour="noise").sent(update([3] * 10_000), state(*[0] * 10_000), seed=0).state.weights
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((3, 6), abs=0.2)
