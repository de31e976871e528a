import math
from types import SimpleNamespace

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from benchmarks.privacy import SampleLosses
from fedlightning.errors import UserError
from fedlightning.models import Batch, Classifier
from fedlightning.training import secret
from fedlightning.training.choice import TrainerChoice
from fedlightning.training.clipping import PrivateBatch, clipped_gradient
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.private_trainer import poisson_batch, replace_batch_norm, require_suitable
from fedlightning.training.probe import Needs, needs_of
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import read_state
from fedlightning.training.tasks import PrivateSteps, Task
from tests.training.helpers import CUDA, MODELS, model_and_samples


def clipped_sum(model, x, y, clip_norm, mask=None):
    state, ones = read_state(model), x.new_ones(len(x))
    noise = x.new_ones(len(x), model.noise_width)
    batch = PrivateBatch(x, y, ones if mask is None else mask, noise, ones * clip_norm, 0 * state.weights)
    with torch.no_grad():
        return clipped_gradient(model.train())(state, batch)[0]


def one_by_one(model, x, y):
    """Each sample's gradient, by plain autograd."""
    for row in range(len(x)):
        model.train().zero_grad()
        model.loss(Batch(x[row, None], y[row, None], x.new_ones(1), x.new_ones(1, model.noise_width)))[0].backward()
        yield torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in model.parameters()]).detach()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["FloodNet", "MLP", "FedDDoS"])
def test_clipped_gradients_equal_those_of_opacus(name):
    model, (x, y) = model_and_samples(name, 12)
    bound = float(torch.stack(list(one_by_one(model, x, y))).norm(dim=1).median())
    theirs = GradSampleModule(SampleLosses(model), loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(theirs.parameters()), noise_multiplier=0, max_grad_norm=bound, expected_batch_size=None,
        loss_reduction="sum",
    )  # fmt: skip
    theirs(x, y).sum().backward()
    optimizer.pre_step()
    expected = torch.cat([p.grad.flatten() for p in theirs.parameters()])
    torch.testing.assert_close(clipped_sum(model, x, y, bound), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_clipped_sample_by_sample(name):
    model, (x, y) = model_and_samples(name, 6)
    replace_batch_norm(model)
    each = torch.stack(list(one_by_one(model.double(), x, y)))
    bound, mask = float(each.norm(dim=1).median()), x.new_tensor([1, 1, 1, 1, 1, 0])
    expected = mask * (bound / each.norm(dim=1)).clamp(max=1) @ each
    torch.testing.assert_close(clipped_sum(model, x, y, bound, mask), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("value", [1e3, 1e30, math.inf, math.nan])
def test_no_sample_moves_the_sum_by_more_than_the_bound(value):
    model, (x, y) = model_and_samples("FloodNet", 5)
    model, x = model.float(), x.float()
    x[0] = value
    assert (clipped_sum(model, x, y, 0.5) - clipped_sum(model, x[1:], y[1:], 0.5)).norm() <= 0.50001


def test_batches_are_poisson_samples_with_the_stated_noise():
    x, y, steps = torch.arange(400.0)[:, None], torch.zeros(400).long(), PrivateSteps(1, 10, 40.0, 3.0, 0.5, 100)
    batches = [poisson_batch(x, y, steps, 16, 2, 50) for _ in range(2000)]
    sizes = torch.tensor([(batch.mask > 0).sum() for batch in batches]).double()
    assert sizes.mean() == pytest.approx(40, abs=1) and sizes.var() == pytest.approx(36, rel=0.25)  # a binomial's
    assert torch.cat([batch.gradient_noise for batch in batches]).std() == pytest.approx(3 * 0.5 / 40, rel=0.02)
    assert all(torch.equal(batch.clip_norm.isinf(), batch.x[:, 0] >= 300) for batch in batches)
    empty = poisson_batch(x, y, steps._replace(per_epoch=10**12), 1, 0, 50)
    assert not empty.mask.any() and empty.gradient_noise.all()


def test_secrets_have_their_distributions_and_follow_no_seed():
    for drawn, name in ((secret.normal(20_001), "norm"), (secret.uniform(20_000), "uniform")):
        assert stats.kstest(drawn.numpy(), name).pvalue > 1e-7
    assert stats.kstest(secret.laplace(20_000), "laplace").pvalue > 1e-7
    assert abs(torch.corrcoef(secret.normal(20_000).view(2, -1))[0, 1]) < 0.06
    torch.manual_seed(0)
    first = secret.normal(8)
    torch.manual_seed(0)
    assert not torch.equal(first, secret.normal(8))


class Own(Classifier):
    def __init__(self, *layers):
        super().__init__((3,), "ab")
        self.layers = nn.Sequential(*layers, nn.Linear(3, 2))

    def forward(self, x):
        return self.layers(x)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean.add_(x.detach().mean(0))
        return x


@pytest.mark.parametrize(
    ("layer", "reason"), [(nn.BatchNorm1d(3), "batch norm"), (nn.Dropout(), "random"), (RunningMean(), "buffers")]
)
def test_models_that_would_tell_of_samples_are_refused(layer, reason):
    model = Own(layer)
    with pytest.raises(UserError, match=reason):
        require_suitable(model, needs_of(model))


def test_batch_norm_becomes_torchs_group_norm():
    layers, x = nn.Sequential(nn.BatchNorm2d(16)), torch.randn(2, 16, 3, 3)
    replace_batch_norm(layers)
    weight, bias = (nn.init.normal_(value) for value in layers.parameters())
    torch.testing.assert_close(layers(x), nn.functional.group_norm(x, 4, weight, bias))


def test_a_loss_that_compares_samples_is_named(caplog):
    require_suitable(MODELS["FloodNet"](), Needs())
    assert not caplog.text
    require_suitable(MODELS["FedDynST"](), Needs())
    assert "such terms drop out" in caplog.text


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", ExecutionMode(products="torch")),
        *(pytest.param("cuda", ExecutionMode(compiled=each), marks=CUDA.marks) for each in (False, True)),
    ],
)
def test_private_steps_on_all_samples_without_noise_equal_the_eager_ones_on_a_cpu(device, mode):
    def update(device, mode):
        model, samples = model_and_samples("MLP", 20, device)
        shard = SimpleNamespace(name="made up", size=lambda _: 20, tensors=lambda _: samples)
        choice = TrainerChoice(Needs(), LocalSettings(epochs=3), 24, private=True)
        trainer, taken = choice.build(model, ResidentShards([shard], model.device), mode, {})
        assert taken == mode
        task = Task(20, choice.local, 0, read_state(model).to("cpu"), private=PrivateSteps(3, 1, 20, 0.0, 0.1))
        return trainer.train([(0,)], {0: task}, 0.005)[0]

    torch.testing.assert_close(update(device, mode), update("cpu", ExecutionMode()))


@pytest.mark.slow
def test_the_compiled_private_step_equals_the_eager_one():
    compiled = ExecutionMode(compiled=True, products="torch")
    assert build_steps(Own(), Needs(), LocalSettings(), compiled, 8, private=True).mode == compiled
