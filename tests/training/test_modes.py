"""Every faster mode against the eager one, in float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.models import MLP, FedDynST
from fedlightning.runs.cache import cache_root
from fedlightning.training import compiler, modes
from fedlightning.training.batches import Batches
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.probe import needs_of
from fedlightning.training.settings import LocalSettings
from tests.training.helpers import CUDA, MODELS, model_and_samples, steps_for, train

SETTINGS = LocalSettings(epochs=2, batch_size=16)
SIZES = [37, 16, 1, 90, 33]
STACKABLE = ["FedDynST", "LucidCNN", "FedDDoS", "MLP", "RNN", "CNNGRU"]


def assert_equals_eager(name, mode, device="cpu", sizes=SIZES, settings=SETTINGS, model=None):
    own, (x, y) = model_and_samples(name, sum(sizes), device)
    model, clients = model or own, list(zip(x.split(sizes), y.split(sizes), strict=True))
    eager, steps = train(model, steps_for(model, SETTINGS), clients, settings), steps_for(model, SETTINGS, mode)
    for _ in range(2):  # nothing of a round may linger
        torch.testing.assert_close(train(model, steps, clients, settings), eager, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["FedDynST", *(pytest.param(n, marks=pytest.mark.slow) for n in list(MODELS)[1:])])
def test_compiled(name):
    assert_equals_eager(name, ExecutionMode(compiled=True, products="torch"))


@pytest.mark.parametrize(("name", "stack"), [*((name, 1) for name in MODELS), ("FedDynST", 3), ("LucidCNN", 3)])
def test_traced(name, stack):
    assert_equals_eager(name, ExecutionMode(stack, products="torch"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", STACKABLE)
def test_stacked(name, device):
    assert_equals_eager(name, ExecutionMode(stack=3), device)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 3)), min_size=1, max_size=5), st.booleans())
def test_stacked_clients_of_any_sizes_and_epochs(clients, drop_last):
    each = [replace(SETTINGS, epochs=epochs, drop_last=drop_last) for _, epochs in clients]
    assert_equals_eager("MLP", ExecutionMode(stack=4), sizes=[size for size, _ in clients], settings=each)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stack"), [("FedDynST", 1), ("LucidCNN", 3)])
def test_the_gpus_way_to_compile_on_a_cpu(name, stack, monkeypatch):
    monkeypatch.setattr(compiler, "_for_cpu", compiler._for_gpu)
    assert_equals_eager(name, ExecutionMode(stack, compiled=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FedDynST", "LucidCNN"])
def test_stacked_and_compiled(name):
    assert_equals_eager(name, ExecutionMode(stack=3, compiled=True))


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "stack"), [*((name, 1) for name in MODELS), ("FedDynST", 2), ("LucidCNN", 2)])
def test_replayed_several_at_once(name, stack, compiled, device):
    assert_equals_eager(name, ExecutionMode(stack, compiled, replays=3), device, [*SIZES, 530])


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(("name", "stack"), [("FedDynST", 1), ("FedDynST", 2), ("RBTNet", 1)])
def test_no_epoch_waits_for_the_gpu(name, stack, device, monkeypatch):
    epoch = Batches.epoch

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from epoch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Batches, "epoch", strict)
    assert_equals_eager(name, ExecutionMode(stack, replays=1), device)


def test_a_clients_infinite_samples_spoil_no_other_in_its_stack():
    model, (x, y) = model_and_samples("MLP", 60)
    clients = [(x[:40] * torch.inf, y[:40]), (x[40:], y[40:])]
    updates = train(model, steps_for(model, SETTINGS, ExecutionMode(stack=2)), clients, SETTINGS)
    assert [update.finite for update in updates] == [False, True]


def test_models_that_differ_in_their_tensors_alone_share_a_compiled_step():
    steps_for(model_and_samples("FedDynST", 1)[0], SETTINGS, ExecutionMode(compiled=True))
    before = set((cache_root() / "steps").iterdir())
    other = FedDynST((10, 6), WINDOW_CLASSES, eta=0.9, mu=0.5).double()
    assert_equals_eager("FedDynST", ExecutionMode(compiled=True), model=other)
    assert set((cache_root() / "steps").iterdir()) == before


@pytest.mark.slow
def test_a_slightly_other_model_gets_a_compiled_step_of_its_own():
    for alpha in (0.3, 0.301):
        model = FedDynST((10, 6), WINDOW_CLASSES, alpha=alpha).double()
        assert_equals_eager("FedDynST", ExecutionMode(compiled=True), model=model)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_changes_the_losses_but_little(name, device):
    model, (x, y) = model_and_samples(name, 64, device)
    full, halved = (
        train(model.float(), steps_for(model.float(), settings), [(x.float(), y)], settings)[0]
        for settings in (SETTINGS, replace(SETTINGS, precision="bfloat16"))
    )
    assert halved.state.weights.dtype == torch.float32
    assert halved.losses != full.losses
    assert halved.losses == pytest.approx(full.losses, abs=0.03)


def test_a_compiled_step_that_computes_something_else_is_not_taken(monkeypatch):
    model, _ = model_and_samples("FedDynST", 1)
    monkeypatch.setattr(modes, "graph_step", lambda step, *_: lambda c, b, r: step(c, b._replace(y=1 - b.y), r))
    steps = build_steps(model, needs_of(model), SETTINGS, ExecutionMode(compiled=True), 16)
    assert (steps.mode, steps.fast) == (ExecutionMode(), [])
    assert "cannot be compiled, and runs without that: its first step differs" in steps.refusals[0]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_model_that_branches_on_its_data_trains_eagerly(device):
    class Branching(MLP):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model, samples = Branching((10,), "abc").double(), model_and_samples("MLP", 40, device)[1]
    needs = needs_of(model)
    steps = build_steps(model.to(device), needs, SETTINGS, ExecutionMode(3, True, int(device == "cuda")), 16)
    assert steps.mode == ExecutionMode()
    assert "reads a tensor's values" in steps.refusals[0]
    assert train(model, steps, [samples], SETTINGS)[0].steps == 6


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_model_that_draws_its_own_random_numbers_follows_the_clients_seed(device):
    class Dropping(MLP):
        def forward(self, x):
            return super().forward(torch.nn.functional.dropout(x, 0.01, self.training))

    model, samples = Dropping((10,), "abc").double(), model_and_samples("MLP", 40, device)[1]
    needs = needs_of(model)
    steps = build_steps(model.to(device), needs, SETTINGS, ExecutionMode(3, True, int(device == "cuda")), 16)
    assert steps.mode == ExecutionMode()
    torch.testing.assert_close(*(train(model, steps, [samples], SETTINGS) for _ in range(2)), rtol=0, atol=0)
