"""Who trains in a round, and how their updates combine. Pure tensor code."""

from fedlightning.strategies.averaging import FedAvg, Uniform
from fedlightning.strategies.drift import FedProx, Scaffold
from fedlightning.strategies.dynamic_weights import DynamicScaffold, DynamicWeights
from fedlightning.strategies.flad import FLAD
from fedlightning.strategies.personal import Ditto, DittoScaffold, FedBN, FedPer
from fedlightning.strategies.robust import Krum, Median, MultiKrum, NormClipping, TrimmedMean
from fedlightning.strategies.server_steps import FedAdagrad, FedAdam, FedAvgM, FedYogi
from fedlightning.strategies.strategy import (
    Aggregate,
    ClientStep,
    Memory,
    ModelState,
    PersonalTraining,
    Strategy,
    Update,
    Validation,
    Workload,
    weighted_mean,
)

__all__ = [
    "FLAD",
    "Aggregate",
    "ClientStep",
    "Ditto",
    "DittoScaffold",
    "DynamicScaffold",
    "DynamicWeights",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedPer",
    "FedProx",
    "FedYogi",
    "Krum",
    "Median",
    "Memory",
    "ModelState",
    "MultiKrum",
    "NormClipping",
    "PersonalTraining",
    "Scaffold",
    "Strategy",
    "TrimmedMean",
    "Uniform",
    "Update",
    "Validation",
    "Workload",
    "weighted_mean",
]
