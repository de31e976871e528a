"""MOON (Li, He and Song 2021), a strategy with state at the client, on the simulated plant: python -m examples.moon"""

import math

import torch
from torch import nn

import fedlightning
from fedlightning.models import Classifier
from fedlightning.strategies import ClientStep, FedAvg


class MoonNet(Classifier):
    """Its loss draws a sample's representation to the global model's, and away from the client's last model's."""

    def __init__(self, shape, classes, width: int = 64, mu: float = 1.0, temperature: float = 0.5):
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.encoder = nn.Parameter(torch.randn(math.prod(shape), width) / math.prod(shape) ** 0.5)  # the first weights
        self.output = nn.Linear(width, len(classes))
        self.register_buffer("references", torch.zeros(2, *self.encoder.shape))  # the global encoder, and the last

    def forward(self, x):
        return self.output((x.flatten(1) @ self.encoder).relu())

    def loss(self, batch):
        x = batch.x.flatten(1)
        similarity = torch.cosine_similarity((x @ self.encoder).relu(), (x @ self.references).relu(), -1)
        contrast = -(similarity / self.hparams.temperature).log_softmax(0)[0]
        total, cross_entropy = super().loss(batch)
        return total + self.hparams.mu * self.mean_errors(contrast, batch)[1], cross_entropy


class RememberModel(ClientStep):
    def start_model(self, shared, memory):
        like = shared.buffers["references"]
        both = torch.stack([shared.weights, memory.get("last", shared.weights)])
        return shared._replace(buffers={"references": both[:, : like[0].numel()].reshape_as(like)})

    def after_training(self, update, memory):
        blank = {"references": torch.zeros_like(update.state.buffers["references"])}  # they stay with the client
        return update._replace(state=update.state._replace(buffers=blank)), {**memory, "last": update.state.weights}


class Moon(FedAvg):
    def client_steps(self, model):
        return [*super().client_steps(model), RememberModel()]


if __name__ == "__main__":
    settings = {"rounds": 5, "local.epochs": 1, "participation": 1}
    run = fedlightning.fit("feddynst_edge", settings, model=MoonNet, strategy=Moon())
    print(f"MOON: accuracy {run['test']['accuracy']:.3f} on simulated data")
