"""Who trains in a round, and how their updates combine. Pure tensor code."""

from fedlightning.strategies.averaging import FedAvg, Uniform
from fedlightning.strategies.drift import FedProx, Scaffold
from fedlightning.strategies.dynamic_weights import DynamicWeights
from fedlightning.strategies.fedbn import FedBN
from fedlightning.strategies.flad import FLAD
from fedlightning.strategies.robust import Krum, Median, MultiKrum, NormClipping, TrimmedMean
from fedlightning.strategies.server_steps import FedAdagrad, FedAdam, FedAvgM, FedYogi
from fedlightning.strategies.strategy import (
    Aggregate,
    ClientStep,
    ModelState,
    Strategy,
    Update,
    Workload,
    weighted_mean,
)

__all__ = [
    "FLAD",
    "Aggregate",
    "ClientStep",
    "DynamicWeights",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedProx",
    "FedYogi",
    "Krum",
    "Median",
    "ModelState",
    "MultiKrum",
    "NormClipping",
    "Scaffold",
    "Strategy",
    "TrimmedMean",
    "Uniform",
    "Update",
    "Workload",
    "weighted_mean",
]
