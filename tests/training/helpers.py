from types import SimpleNamespace

import pytest
import torch

from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.models import CNNGRU, LSTM, MLP, RNN, FedDDoS, FedDynST, FloodNet, LucidCNN, RBTNet
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.placement import group
from fedlightning.training.probe import needs_of
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import read_state
from fedlightning.training.tasks import Task
from fedlightning.training.trainer import LocalTrainer

EAGER = ExecutionMode()
MODELS = {
    "FedDynST": lambda: FedDynST((10, 6), WINDOW_CLASSES),
    "RBTNet": lambda: RBTNet((10,), "abc", blocks=1, hidden=8, width=12),
    "LucidCNN": lambda: LucidCNN((10, 6), WINDOW_CLASSES),
    "FedDDoS": lambda: FedDDoS((10, 6), WINDOW_CLASSES),
    "FloodNet": lambda: FloodNet((3, 24), WINDOW_CLASSES, hidden=8, filters=4),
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


def steps_for(model, settings, mode=EAGER):
    steps = build_steps(model, needs_of(model), settings, mode, settings.batch_size)
    assert steps.mode == mode
    return steps


def train(model, steps, clients, settings, extras=lambda client: {}):
    """The updates of clients that each hold (x, y). `settings` are one for all, or a list."""
    each = settings if isinstance(settings, list) else [settings] * len(clients)
    shards = [SimpleNamespace(name="made up", size=lambda _, c=c: len(c[1]), tensors=lambda _, c=c: c) for c in clients]
    start = read_state(model).to("cpu")
    tasks = {client: Task(len(y), each[client], client, start, extras(client)) for client, (_, y) in enumerate(clients)}
    groups = group({client: task.steps for client, task in tasks.items()}, steps.mode.stack)
    trainer = LocalTrainer(model, steps, ResidentShards(shards, model.device))
    updates = trainer.train(groups, tasks, 0.005)
    return [updates[client] for client in tasks]
