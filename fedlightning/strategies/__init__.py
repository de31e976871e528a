"""Who trains in a round, and how their updates combine. Pure tensor code."""

from fedlightning.strategies.averaging import FedAvg, Uniform
from fedlightning.strategies.dynamic_weights import DynamicWeights
from fedlightning.strategies.flad import FLAD
from fedlightning.strategies.strategy import Aggregate, ModelState, Strategy, Update, Workload, weighted_mean

__all__ = [
    "FLAD",
    "Aggregate",
    "DynamicWeights",
    "FedAvg",
    "ModelState",
    "Strategy",
    "Uniform",
    "Update",
    "Workload",
    "weighted_mean",
]
