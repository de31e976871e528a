import copy

import pytest
import torch

from fedlightning.models import Batch
from fedlightning.training.modes import ExecutionMode, Steps
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import Carry, Rates, make_step, read_state, repeat, state_dict_of
from tests.training.helpers import CUDA, MODELS, model_and_samples, train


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


@pytest.mark.parametrize("count", [1, 4, 130, 259])
def test_an_epoch_uses_every_sample_once_and_reports_the_last_epochs_mean_loss(count):
    model, (x, _) = model_and_samples("FedDynST", count)
    settings, seen = LocalSettings(epochs=2, batch_size=4), []

    def step(carry, batch, rates):
        assert len(batch.y) == 4
        seen.append(batch.y[batch.mask > 0].tolist())
        return carry._replace(loss_sums=carry.loss_sums + (batch.y * batch.mask).sum())

    (update,) = train(model, Steps(ExecutionMode(), None, [repeat(step)], 4), [(x, torch.arange(count))], settings)
    assert sorted(row for batch in seen for row in batch) == sorted([*range(count)] * 2)
    assert len(seen) == settings.steps(count)
    assert update.losses["total"] == pytest.approx((count - 1) / 2)


@pytest.mark.parametrize(("size", "sizes"), [(1, [8] * 37), (3, [8] * 13), (18, [18, 18, 1])])
def test_a_strategys_batch_size_gives_the_same_update_padded_or_not(size, sizes):
    model, samples = model_and_samples("FedDynST", 37)
    settings, step, seen = LocalSettings(epochs=2, batch_size=size), make_step(model, "sgd"), []
    eager = train(model, Steps(ExecutionMode(), repeat(step), [], 8), [samples], settings)
    watched = repeat(lambda carry, batch, rates: seen.append(len(batch.y)) or step(carry, batch, rates))
    torch.testing.assert_close(train(model, Steps(ExecutionMode(), watched, [watched], 8), [samples], settings), eager)
    assert seen == sizes * 2


def test_the_cosine_schedule_starts_at_the_learning_rate_and_halves_in_the_middle():
    settings = LocalSettings(learning_rate=0.4, schedule="cosine")
    assert [settings.rate(number, 4) for number in (1, 3)] == pytest.approx([0.4, 0.2])


@pytest.mark.parametrize(("count", "sizes"), [(3, [3]), (8, [4, 4]), (11, [4, 4])])
def test_drop_last_skips_a_short_batch_unless_it_is_the_only_one(count, sizes):
    model, samples = model_and_samples("RBTNet", count)
    settings, seen = LocalSettings(epochs=1, batch_size=4, drop_last=True), []
    watched = repeat(lambda carry, batch, rates: seen.append(len(batch.y)) or carry)
    train(model, Steps(ExecutionMode(), watched, [], 4), [samples], settings)
    assert seen == sizes
    assert settings.steps(count) == len(sizes)
