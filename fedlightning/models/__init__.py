"""Plain networks, each under a thin LightningModule with torchmetrics."""

from fedlightning.models.autoencoder import Autoencoder
from fedlightning.models.classifier import Batch, Classifier
from fedlightning.models.feddynst import FedDynST
from fedlightning.models.floodnet import FloodNet
from fedlightning.models.rbtnet import RBTNet
from fedlightning.models.table_baselines import CNNGRU, LSTM, RNN
from fedlightning.models.window_baselines import MLP, FedDDoS, LucidCNN

__all__ = [
    "CNNGRU",
    "LSTM",
    "MLP",
    "RNN",
    "Autoencoder",
    "Batch",
    "Classifier",
    "FedDDoS",
    "FedDynST",
    "FloodNet",
    "LucidCNN",
    "RBTNet",
]
