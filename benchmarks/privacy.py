"""A private step against each of Opacus's modes: python -m benchmarks.privacy

Both take Poisson samples of the same random windows through the same network, clip, add noise and take Adam's step, on
one thread. Ours draws its secrets from OpenSSL. Opacus keeps its faster, insecure generator.
"""

import argparse
import warnings
from collections.abc import Callable
from copy import deepcopy
from time import perf_counter, process_time
from types import SimpleNamespace
from typing import Any

import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import least_seconds
from fedlightning.dataset import WINDOW_CLASSES
from fedlightning.display import table
from fedlightning.models import MLP, Batch, Classifier, FloodNet
from fedlightning.training.choice import TrainerChoice
from fedlightning.training.modes import ExecutionMode
from fedlightning.training.products import fastest_products
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import LocalSettings
from fedlightning.training.step import read_state
from fedlightning.training.tasks import PrivateSteps, Task

BATCH_SIZE, STEPS = 256, 40
OPACUS_MODES = ("hooks", "functorch", "ew", "ghost")
NETWORKS: dict[str, Callable[[], Classifier]] = {
    "FloodNet": lambda: FloodNet((10, 49), WINDOW_CLASSES),
    "MLP": lambda: MLP((10, 20), WINDOW_CLASSES),
}


class SampleLosses(nn.Module):
    """A model's loss for each sample of a batch, which is what Opacus needs."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = deepcopy(model)
        vars(self.model)["mean_errors"] = lambda errors, batch: (errors, errors)
        del self.model.scorer

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.model.loss(Batch(x, y, x.new_ones(len(x)), x.new_ones(len(x), self.model.noise_width)))[0]


class Mean(nn.Module):
    reduction = "mean"

    def forward(self, losses: Tensor, _: Tensor) -> Tensor:
        return losses if self.reduction == "none" else losses.mean()


def opacus_steps(model: Classifier, x: Tensor, y: Tensor, mode: str) -> Callable[[], None]:
    module = SampleLosses(model).train()
    made: Any = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.Adam(module.parameters(), 0.005, fused=True),
        criterion=Mean(),
        data_loader=DataLoader(TensorDataset(x, y), BATCH_SIZE),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    private, optimizer, criterion = made[0], made[1], made[2] if mode == "ghost" else Mean()

    def run() -> None:
        for _ in range(STEPS):  # without its data loader, which would cost it more than the step
            rows = (torch.rand(len(y), device=y.device) < BATCH_SIZE / len(y)).nonzero()[:, 0]
            optimizer.zero_grad(set_to_none=True)
            criterion(private(x[rows], y[rows]), y[rows]).backward()
            optimizer.step()

    return run


def our_steps(model: Classifier, x: Tensor, y: Tensor, compiled: bool) -> Callable[[], object]:
    local = LocalSettings(1, BATCH_SIZE)
    shard: Any = SimpleNamespace(name="client", size=lambda split: len(y), tensors=lambda split: (x, y))
    choice = TrainerChoice.of(model, local, BATCH_SIZE, private=True)
    data = ResidentShards([shard], x.device)
    wanted = ExecutionMode(compiled=True, products=fastest_products()) if compiled else ExecutionMode()
    trainer, mode = choice.build(model, data, wanted, {})
    assert mode.compiled == compiled
    task = Task(len(y), local, 0, read_state(model).to("cpu"), private=PrivateSteps(STEPS, STEPS, BATCH_SIZE, 1.0, 1.0))
    return lambda: trainer.train([(0,)], {0: task}, 0.005)


def finished_on_gpu() -> float:
    torch.cuda.synchronize()
    return perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["FloodNet"], help=f"of {', '.join(NETWORKS)}")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1), warnings.simplefilter("ignore")
    device = arguments.accelerator
    for name in arguments.networks:
        model = NETWORKS[name]().to(device)
        x, y = (
            torch.randn(BATCH_SIZE * STEPS, *model.shape).to(device),
            torch.randint(2, [BATCH_SIZE * STEPS]).to(device),
        )
        runs = {"ours, compiled": our_steps(model, x, y, True), "ours, eager": our_steps(model, x, y, False)}
        runs |= {f"Opacus, {mode}": opacus_steps(model, x, y, mode) for mode in OPACUS_MODES}
        seconds = least_seconds(runs, process_time if device == "cpu" else finished_on_gpu)
        best = min(seconds[f"Opacus, {mode}"] for mode in OPACUS_MODES)
        rows = [[each, f"{time / STEPS * 1000:.2f}", f"{best / time:.2f}×"] for each, time in seconds.items()]
        print(table([[name, f"{device} ms a step", "speed against Opacus's best"], *rows]))


if __name__ == "__main__":
    main()
