"""A strategy with state of its own, on the simulated plant: python -m examples.strategy"""

from collections.abc import Sequence

import torch

import fedlightning
from fedlightning.strategies import Aggregate, FedAvg, ModelState, Update, weighted_mean


class Reputation(FedAvg):
    """Weigh a client by how well its changes have agreed with the others', over all its rounds."""

    def __init__(self, memory: float = 0.8) -> None:
        self.memory = memory
        self.standing: dict[int, float] = {}  # checkpoints hold it, so a resume goes on from it

    def combine(self, current: ModelState, previous: ModelState, updates: Sequence[Update]) -> Aggregate:
        changes = torch.stack([update.state.weights - current.weights for update in updates])
        agreements = torch.cosine_similarity(changes, changes.median(0).values[None]).clamp(min=0.01)
        for update, agreement in zip(updates, agreements.tolist(), strict=True):
            before = self.standing.get(update.client, agreement)
            self.standing[update.client] = self.memory * before + (1 - self.memory) * agreement
        return weighted_mean(current, updates, torch.tensor([self.standing[update.client] for update in updates]))


if __name__ == "__main__":
    settings = {"rounds": 3, "local.epochs": 1, "participation": 1, "model": "MLP"}
    run = fedlightning.fit("feddynst_edge", settings, strategy=Reputation(memory=0.5))
    print(f"Reputation: accuracy {run['test']['accuracy']:.3f} on simulated data")
