"""Whatever a model does is obeyed, by the way of training that is right for it."""

import copy
import random

import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping
from torch import nn
from torch.nn.functional import cross_entropy

import fedlightning
from fedlightning.models import Classifier
from fedlightning.strategies import DynamicWeights, FedProx, Scaffold
from fedlightning.training import torch_internals
from fedlightning.training.probe import Needs, needs_of, probe
from fedlightning.training.step import read_state
from tests.extension.test_extension import SMALL, Ours, Theirs, sites
from tests.test_commands import assert_same_result, events_of
from tests.training.helpers import MODELS


@pytest.fixture
def fit(tmp_path_factory):
    def run(model, settings=None, **options):
        settings, out = SMALL | {"rounds": 1} | (settings or {}), tmp_path_factory.mktemp("run")
        return fedlightning.fit(None, settings, model=model, data=sites(), out=out, quiet=True, **options)

    return run


def weights(run):
    return read_state(run.model).weights


def noisy(kind):
    class Noisy(kind):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad += torch.randn_like(parameter)

    return Noisy


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_a_hook_changes_the_weights_and_its_noise_is_the_same_on_any_ranks(fit, kind):
    one, two = (fit(noisy(kind), {"devices": devices}) for devices in (1, 2))
    assert (weights(one) - weights(fit(kind))).abs().max() > 1e-3
    assert_same_result(one.path, two.path)


def test_the_gradient_that_scaffold_sends_has_the_hooks_noise(fit):
    class Replaced(Theirs):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.fill_(7)

    path = fit(Replaced, strategy=Scaffold()).path / "checkpoints" / "last.ckpt"
    shared = torch.load(path, weights_only=True)["fedlightning"]["progress"]["server"]["strategy"]["shared"]
    torch.testing.assert_close(shared, torch.full_like(shared, 7), rtol=1e-5, atol=0)


@pytest.mark.parametrize("strategy", [FedProx(mu=1.0), Scaffold()])
def test_a_classifier_with_an_idle_hook_and_a_manual_optimiser_train_as_the_step_does(fit, strategy):
    class Hooked(Ours):
        def on_train_start(self):
            pass

    class Manual(Theirs):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

    settings = {"rounds": 2, "local.clip_norm": 0.5, "local.schedule": "cosine"}
    step, manual = (fit(kind, settings, strategy=strategy) for kind in (Ours, Manual))
    torch.testing.assert_close(weights(manual), weights(step))
    assert manual["history"][0]["losses"] == pytest.approx(step["history"][0]["losses"])
    settings |= {"local.optimizer": "sgd", "local.learning_rate": 0.1, "local.weight_decay": 0.1}
    torch.testing.assert_close(*(weights(fit(kind, settings, strategy=strategy)) for kind in (Ours, Hooked)))


def test_a_classifiers_own_training_step_and_optimiser_are_used(fit):
    class Contrary(Ours):
        def training_step(self, batch, batch_idx):
            self.log("answer", 42.0)
            return cross_entropy(self(batch[0]), (batch[1] + 1) % 3)

    class Still(Ours):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    contrary = fit(Contrary, {"local.learning_rate": 0.1})
    assert contrary["test"]["accuracy"] < 0.1
    assert events_of(contrary.path).Scalars("logged/answer")[0].value == 42
    assert len({entry["validation"]["loss"] for entry in fit(Still, {"rounds": 2})["history"]}) == 1


def test_a_trainers_callbacks_start_anew_for_each_client(fit):
    class Counting(Callback):
        epochs = 0

        def on_train_epoch_end(self, trainer, module):
            self.epochs += 1

    counting, stopping = Counting(), EarlyStopping("validation/loss", min_delta=99, patience=1)
    run = fit(Ours, {"local.epochs": 9}, callbacks=[counting, stopping])
    assert (counting.epochs, run["steps"]) == (3 * 2, 3 * 2 * 7)


def test_ctrl_c_in_a_trainer_stays_an_interrupt(fit):
    class Interrupted(Theirs):
        def on_train_start(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(Interrupted)


def test_hooks_that_a_federation_cannot_call_are_named(fit, caplog):
    class Tested(Theirs):
        def test_step(self, batch):
            pass

    fit(Tested)
    assert "test_step will not be called" in caplog.text


class Unmasked(Ours):
    loss_names = ("mine",)

    def loss(self, batch):
        return (cross_entropy(self(batch.x), batch.y),)


class SlightlyUnmasked(Ours):
    def loss(self, batch):
        total, plain = super().loss(batch)
        return total + 1e-6 * self(batch.x).square().mean(), plain


class ByWidth(Ours):
    def loss(self, batch):
        return ((cross_entropy(self(batch.x), batch.y, reduction="none") * batch.mask).mean(),)


class Selecting(Ours):
    def loss(self, batch):
        return (cross_entropy(self(batch.x[batch.mask > 0]), batch.y[batch.mask > 0]),)


class PythonRandom(Ours):
    def forward(self, x):
        return super().forward(x * (1 + random.random() / 1e9))


class Counting(Ours):
    def __init__(self, shape, classes, stored=True):
        super().__init__(shape, classes)
        self.register_buffer("seen", torch.zeros(()), persistent=stored)

    def loss(self, batch):
        self.seen = self.seen + batch.mask.sum()
        return super().loss(batch)


class WarmingUp(Ours):
    def loss(self, batch):
        return tuple(loss * min(1, self.current_epoch) for loss in super().loss(batch))


class Recurrent(Classifier):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.lstm, self.output = nn.LSTM(4, 8, batch_first=True), nn.Linear(24, 3)

    def forward(self, x):
        return self.output(self.lstm(x[:, 0])[0].flatten(1))


@pytest.mark.parametrize(
    ("make", "need", "words"),
    [
        (Unmasked, "whole_batches", "masked samples"),
        (SlightlyUnmasked, "whole_batches", "masked samples"),
        (ByWidth, "whole_batches", "masked samples"),
        (Selecting, "eager", "selects by them"),
        (PythonRandom, "eager", "random numbers"),
        (lambda *sizes: Counting(*sizes, stored=False), "trainer", "keeps state in seen"),
        (WarmingUp, "trainer", "uses self.current_epoch"),
    ],
)
def test_the_probe_finds_what_a_model_needs_and_leaves_it_as_it_was(make, need, words):
    model = make((1, 3, 4), "abc")
    before = copy.deepcopy(model.state_dict())
    assert words in getattr(needs_of(model), need)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_shipped_models_need_what_is_assumed_of_them(name):
    model = MODELS[name]()
    found, assumed = probe(model, Needs()), needs_of(model)
    assert (found.trainer, found.eager, bool(found.whole_batches)) == (None, None, bool(assumed.whole_batches))


def test_a_loss_without_the_mask_trains_the_same_when_stacking_is_asked_for(fit):
    eager, asked = (fit(Unmasked, {"stack": stack}, strategy=DynamicWeights()) for stack in (1, 3))
    assert_same_result(eager.path, asked.path)


@pytest.mark.parametrize("stack", [1, 3])
def test_a_reassigned_buffer_keeps_its_value(fit, stack):
    run = fit(Counting, {"stack": stack})
    assert (run.model.seen.item(), run["stack"]) == (2 * 100, stack)


def test_a_classifier_with_torchs_lstm_learns(fit):
    assert fit(Recurrent, {"rounds": 3, "stack": 3, "local.learning_rate": 0.03})["test"]["accuracy"] > 0.9


def test_the_private_parts_of_torch_are_where_we_expect_them():
    """`test_modes.py` also compiles and loads a library, and fails if the step falls back to the eager one."""
    from torch._inductor import aoti_compile_and_package
    from torch._inductor.utils import fresh_cache

    assert all(map(callable, (aoti_compile_and_package, fresh_cache, torch._C._aoti.AOTIModelPackageLoader)))
    torch_internals.copy_each([target := torch.zeros(2)], [torch.ones(2)])
    with torch_internals.OperatorWatch() as watch:
        target[torch.tensor([0])]
        assert (target.tolist(), watch.draws, watch.reads_values) == ([1, 1], False, False)
        torch.rand(1).item()
    assert (watch.draws, watch.reads_values) == (True, True)
