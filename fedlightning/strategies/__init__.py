"""Who trains in a round, and how their updates combine. Pure tensor code."""

from fedlightning.strategies.averaging import FedAvg, Uniform
from fedlightning.strategies.dynamic_weights import DynamicWeights
from fedlightning.strategies.strategy import Aggregate, ModelState, Strategy, Update, weighted_mean

__all__ = ["Aggregate", "DynamicWeights", "FedAvg", "ModelState", "Strategy", "Uniform", "Update", "weighted_mean"]
