"""A plain LightningModule in a federation, on the simulated plant: python -m examples.model"""

import math
from collections.abc import Sequence

import torch
from lightning import LightningModule
from torch import Tensor, nn

import fedlightning


class SmallNet(LightningModule):
    """A constructor that starts with `shape` and `classes` is given the data's."""

    def __init__(self, shape: Sequence[int], classes: Sequence[str], width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(math.prod(shape), width), nn.ReLU(), nn.Linear(width, len(classes))
        self.net = nn.Sequential(nn.Flatten(), *layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr=0.003)


if __name__ == "__main__":
    run = fedlightning.fit("feddynst_edge", {"rounds": 3, "local.epochs": 1}, model=SmallNet)
    print(f"{type(run.model).__name__}: accuracy {run['test']['accuracy']:.3f} on simulated data")
