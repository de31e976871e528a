"""FedPer, Ditto and the MOON example, against arithmetic, and as a real site runs them."""

import math

import pytest
import torch
from torch import nn

import fedlightning
from examples.moon import MoonNet, RememberModel
from fedlightning.dataset import WINDOW_CLASSES, Split
from fedlightning.errors import UserError
from fedlightning.federation.backend import Backend
from fedlightning.federation.client import Client
from fedlightning.federation.messages import Train
from fedlightning.models import MLP, Batch, FedDynST
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.trained import own_models
from fedlightning.simulation.backend import SimulatedBackend
from fedlightning.strategies import Ditto, DittoScaffold, FedPer
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import read_state, state_dict_of, with_extras
from tests.samples import write_window_folders
from tests.strategies.test_strategies import state, update
from tests.test_commands import FLAD, SMALL


class Shard:
    key = 0

    def size(self, split: Split):
        return 10


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    path = write_window_folders(tmp_path_factory.mktemp("windows"))
    return SMALL | {"data.path": path, "model": "MLP", "participation": 1, "stack": 1}


def fit(settings, out, **objects):
    run = fedlightning.fit(FLAD, settings, out=out, quiet=True, **objects)
    return run, own_models(RunFolder(run.path))


@pytest.mark.parametrize(("layers", "kept"), [(1, {"head.output"}), (2, {"head.output", "head.hidden"})])
def test_fedper_keeps_the_layers_that_run_last_whatever_their_place_in_the_weights(layers, kept):
    model = FedDynST((10, 7), WINDOW_CLASSES)
    (step,), shared = FedPer(layers).client_steps(model), read_state(model)
    trained = update([0])._replace(state=shared._replace(weights=shared.weights + 1))
    own = state_dict_of(model, step.own_model(shared, step.after_training(trained, {})[1]))
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, own[name])}
    assert changed == {f"{layer}.{part}" for layer in kept for part in ("weight", "bias")}


def test_fedper_must_leave_a_layer_to_share():
    with pytest.raises(UserError, match="the model has 3 with weights"):
        FedPer(3).prepare(MLP((10, 7), WINDOW_CLASSES), clients=4, per_round=4)


def test_ditto_draws_the_own_model_to_the_global_one_and_leaves_the_update_alone():
    strategy = DittoScaffold(pull=0.5)
    client = Client(Shard(), 0, strategy.client_steps(nn.Linear(1, 1)))
    request = Train(1, 0, state(1, 2), LocalSettings(), 0.1, strategy.proximal(), torch.tensor([7.0, 7.0]))
    sent = client.finish(request, update([3, 3])._replace(gradient=torch.zeros(2)), personal=update([5, 0]))
    assert sent.state.weights.tolist() == [3, 3]

    request = request._replace(round=2, best_round=1)
    shared = client.task(request)
    personal = client.personal_task(request, shared)
    assert (shared.start.weights.tolist(), personal.start.weights.tolist()) == ([1, 2], [5, 0])
    added = [
        with_extras(torch.zeros(2), torch.tensor([5.0, 0]), task.extras)[0].tolist() for task in (shared, personal)
    ]
    assert added == [[7, 7], [2, -1]]  # SCAFFOLD's correction; 0.5 · (own − global)

    client.finish(request, sent, personal=update([math.nan, 0]))
    assert client.own_model(state(1, 2), 2).weights.tolist() == [5, 0]
    assert client.task(request._replace(round=0, best_round=2)).start.weights.tolist() == [5, 0]  # fine-tuning


def test_dittos_global_model_is_fedavgs(windows, tmp_path):
    runs = [fit(windows | {"strategy": name}, tmp_path / name)[0] for name in ("FedAvg", "Ditto")]
    plain, ditto = ([entry["losses"] for entry in run["history"]] for run in runs)
    assert plain == ditto


@pytest.mark.parametrize("strategy", [FedPer(), Ditto(), DittoScaffold()], ids=lambda each: type(each).__name__)
def test_a_site_that_answers_requests_gets_the_simulations_own_model(windows, tmp_path, monkeypatch, strategy):
    _, simulated = fit(windows, tmp_path / "simulated", strategy=strategy)
    monkeypatch.setattr(SimulatedBackend, "train", Backend.train)  # one request at a time, by `Host.answer`
    _, answered = fit(windows, tmp_path / "answered", strategy=strategy)
    assert len({tuple(own.weights.tolist()) for own in simulated.values()}) == 4
    assert all(torch.equal(own.weights, answered[name].weights) for name, own in simulated.items())


def test_moons_contrast_has_the_global_model_as_its_positive_and_the_last_one_as_its_negative():
    model, step = MoonNet((2,), "ab", width=2, mu=3.0, temperature=0.5), RememberModel()
    model.encoder.data = torch.eye(2)
    shared = read_state(model)
    last = shared._replace(weights=torch.cat([1 - shared.weights[:4], shared.weights[4:]]))  # at right angles to it
    sent, memory = step.after_training(update([0])._replace(state=step.start_model(last, {})), {})
    assert not sent.state.buffers["references"].any()

    model.load_state_dict(state_dict_of(model, step.start_model(shared, memory)))
    total, cross_entropy = model.loss(Batch(torch.eye(2), torch.arange(2), torch.ones(2), torch.zeros(2, 0)))
    assert (total - cross_entropy).item() == pytest.approx(-3 * math.log(math.exp(2) / (math.exp(2) + 1)))
