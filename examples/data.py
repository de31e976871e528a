"""A LightningDataModule for each client, with simulated readings: python -m examples.data"""

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

import fedlightning
from fedlightning.datamodules.wrapped import DataModules


class Readings(LightningDataModule):
    """Eight sensors. A fault moves the first, and each site has another that reads high."""

    def __init__(self, sensor: int, samples: int = 600) -> None:
        super().__init__()
        self.sensor, self.samples = sensor, samples

    def setup(self, stage: str) -> None:
        self.y = torch.randint(2, [self.samples])
        self.x = torch.randn(self.samples, 8)
        self.x[:, 0] += 5 * self.y
        self.x[:, self.sensor] += 1

    def train_dataloader(self) -> DataLoader:
        """Without a `val_dataloader` or a `test_dataloader`, the `split` settings divide these samples."""
        return DataLoader(TensorDataset(self.x, self.y), batch_size=64, shuffle=True)


if __name__ == "__main__":
    sites = DataModules({f"site {n}": Readings(sensor=n) for n in range(1, 4)}, ["normal", "fault"], simulated=True)
    run = fedlightning.fit(overrides={"model": "MLP", "rounds": 5}, data=sites)
    print(f"Three sites: accuracy {run['test']['accuracy']:.3f} on simulated data")
