import copy

import pytest
import torch

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.federation import local
from fedlightning.federation.local import LocalSettings, LocalTrainer
from fedlightning.federation.step import Carry, Rates, make_step, read_state, state_dict_of
from fedlightning.models import CNNGRU, LSTM, MLP, RNN, Batch, FedDDoS, FedDynST, LucidCNN, RBTNet
from fedlightning.strategies import Workload

MODELS = {
    "FedDynST": lambda: FedDynST((10, 6), WINDOW_CLASSES),
    "RBTNet": lambda: RBTNet((10,), "abc", blocks=1, hidden=8, width=12),
    "LucidCNN": lambda: LucidCNN((10, 6), WINDOW_CLASSES),
    "FedDDoS": lambda: FedDDoS((10, 6), WINDOW_CLASSES),
    "MLP": lambda: MLP((10,), "abc"),
    "RNN": lambda: RNN((4,), "abc", hidden=8),
    "LSTM": lambda: LSTM((4,), "abc", hidden=8),
    "CNNGRU": lambda: CNNGRU((4,), "abc", hidden=8),
}
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


def model_and_samples(name, count, device="cpu"):
    torch.manual_seed(0)
    model = MODELS[name]().double()
    for parameter in model.parameters():  # Adam blows rounding up at a bias that is zero and has no gradient
        parameter.data += torch.rand_like(parameter) / 100
    x, y = torch.randn(count, *model.shape, dtype=torch.float64), torch.arange(count) % len(model.classes)
    return model.to(device), (x.to(device), y.to(device))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_step_equals_autograd_and_torchs_optimiser(optimizer, name, device):
    model, (x, y) = model_and_samples(name, 9, device)
    twin = copy.deepcopy(model)
    theirs = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer](twin.parameters(), lr=0.01, weight_decay=0.1)
    step, start = make_step(model, optimizer), read_state(model)
    carry = Carry.start(start, len(model.loss_names))
    for _ in range(4):
        batch = Batch(x, y, x.new_ones(9), torch.rand(9, model.noise_width).to(x))
        with torch.no_grad():
            carry = step(carry, batch, Rates(x.new_tensor(0.01), x.new_tensor(0.1)))
        theirs.zero_grad()
        twin.loss(batch)[0].backward()
        theirs.step()
    torch.testing.assert_close(state_dict_of(model, carry.state), dict(twin.state_dict()), rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(read_state(model), start, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", ["FedDynST", *(pytest.param(n, marks=pytest.mark.slow) for n in list(MODELS)[1:])])
def test_the_compiled_path_equals_the_eager_one(name, device):
    model, samples = model_and_samples(name, 37, device)
    trainer = LocalTrainer(model, LocalSettings(epochs=2, batch_size=16))
    eager = trainer.train(read_state(model), samples, 0.005, seed=3)
    assert trainer.compile(16) is None
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = trainer.train(read_state(model), samples, 0.005, seed=3)
        trainer.train(compiled.state, samples, 0.001, seed=4)
        assert LocalTrainer(MODELS[name]().double().to(device), trainer.settings).compile(16) is None
    torch.testing.assert_close(compiled, eager, rtol=1e-5, atol=1e-7)


def test_models_that_share_a_compiled_step_keep_their_own_settings():
    model, samples = model_and_samples("FedDynST", 16)
    assert LocalTrainer(model, LocalSettings()).compile(16) is None
    other = LocalTrainer(FedDynST((10, 6), WINDOW_CLASSES, eta=0.9, mu=0.5).double(), LocalSettings(batch_size=16))
    eager = other.train(read_state(model), samples, 0.005, seed=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert other.compile(16) is None
    torch.testing.assert_close(other.train(read_state(model), samples, 0.005, seed=3), eager, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("steps", "batches"), [(100, 37), (12, 13), (2, 3)])
def test_a_workloads_batches_give_the_same_update_padded_or_not(steps, batches):
    model, samples = model_and_samples("FedDynST", 37)
    trainer, sizes = LocalTrainer(model, LocalSettings(optimizer="sgd")), []
    eager = trainer.train(read_state(model), samples, 0.01, 0, Workload(2, steps))
    step = trainer.eager
    trainer.compiled = trainer.eager = lambda c, batch, r: sizes.append(len(batch.y)) or step(c, batch, r)
    trainer.compiled_size = 8
    torch.testing.assert_close(trainer.train(read_state(model), samples, 0.01, 0, Workload(2, steps)), eager)
    assert sizes == ([18, 18, 1] if steps == 2 else [8] * batches) * 2


def test_a_compiled_step_that_computes_something_else_is_not_taken(monkeypatch):
    model, _ = model_and_samples("FedDynST", 1)
    monkeypatch.setattr(local, "compile_step", lambda step, _: lambda c, b, r: step(c, b._replace(y=1 - b.y), r))
    trainer = LocalTrainer(model, LocalSettings())
    assert "differs" in trainer.compile(100)
    assert trainer.compiled is None


@pytest.mark.parametrize("count", [1, 4, 130, 259])
def test_an_epoch_uses_every_sample_once_and_reports_the_last_epochs_mean_loss(count):
    model, (x, _) = model_and_samples("FedDynST", count)
    trainer, seen = LocalTrainer(model, LocalSettings(epochs=2, batch_size=4)), []

    def step(carry, batch, rates):
        assert len(batch.y) == 4
        seen.append(batch.y[batch.mask > 0].tolist())
        return carry._replace(loss_sums=carry.loss_sums + (batch.y * batch.mask).sum())

    trainer.compiled = step
    update = trainer.train(read_state(model), (x, torch.arange(count)), 0.1, seed=0)
    assert sorted(row for batch in seen for row in batch) == sorted([*range(count)] * 2)
    assert len(seen) == trainer.settings.steps(count)
    assert update.losses["total"] == pytest.approx((count - 1) / 2)


def test_the_cosine_schedule_starts_at_the_learning_rate_and_halves_in_the_middle():
    settings = LocalSettings(learning_rate=0.4, schedule="cosine")
    assert [settings.rate(number, 4) for number in (1, 3)] == pytest.approx([0.4, 0.2])


@pytest.mark.parametrize(("count", "sizes"), [(3, [3]), (8, [4, 4]), (11, [4, 4])])
def test_drop_last_skips_a_short_batch_unless_it_is_the_only_one(count, sizes):
    model, samples = model_and_samples("RBTNet", count)
    trainer, seen = LocalTrainer(model, LocalSettings(epochs=1, batch_size=4, drop_last=True)), []
    trainer.eager = lambda carry, batch, rates: seen.append(len(batch.y)) or carry
    trainer.train(read_state(model), samples, 0.1, seed=0)
    assert seen == sizes
    assert trainer.settings.steps(count) == len(sizes)
