"""Plain networks, each under a thin LightningModule with torchmetrics."""

from fedlightning.models.classifier import Batch, Classifier
from fedlightning.models.feddynst import FedDynST
from fedlightning.models.rbtnet import RBTNet

__all__ = ["Batch", "Classifier", "FedDynST", "RBTNet"]
