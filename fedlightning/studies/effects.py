"""Which settings a run would not use, so that a study that compares their values is refused before it starts."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from lightning import LightningModule

from fedlightning.config.settings import Config
from fedlightning.dataset import Dataset, Split
from fedlightning.errors import UserError, require
from fedlightning.models import Classifier
from fedlightning.strategies import FLAD

_NO_PART_OF_A_RESULT = ("name", "timeout")
_TRAINING = ("model", "strategy", "local", "finetune", "faults", "rounds", "patience", "participation", "best_by")
# By model, each switch and the settings of the part that it turns off.
_MODEL_SWITCHES: dict[str, dict[str, tuple[str, ...]]] = {
    "FedDynST": {"graphs": ("eta", "mu", "alpha", "layers", "embedding", "straight_through", "propagation")},
    "RBTNet": {
        "resnet": ("channels", "blocks", "convolutions"),
        "bilstm": ("hidden",),
        "transformer": ("heads", "width"),
    },
}


@dataclass(frozen=True)
class Candidate:
    """A row's settings as objects, and as plain values by dotted key. `dataset` reads its samples, if they matter."""

    config: Config
    values: dict[str, Any]
    dataset: Callable[[], Dataset]

    def why_unused(self, key: str) -> str | None:
        """Why the run would be the same with any value of this setting. None if it may matter."""
        section = key.partition(".")[0]
        if self.config.reference and section in (*_TRAINING, "compile", "stack"):
            return f"the reference model {self.config.reference} is fitted by scikit-learn, without a federation"
        if section in ("encoding", "split"):
            return self._by_data(key)
        return (self._by_training() | self._by_faults() | self._by_model()).get(key)

    def _by_data(self, key: str) -> str | None:
        try:
            dataset = self.dataset()
        except (UserError, OSError):  # the row's runs will fail, and say why
            return None
        if key.startswith("encoding") and (dataset.windows or dataset.input_shape is not None):
            return "only table rows are encoded, and these samples are none"
        if key in ("split.global_test", "split.validation", "split.test") and (dataset.split != Split.UNDECIDED).all():
            return "the data come with their own split"
        if key == "split.global_test" and (dataset.split == Split.GLOBAL_TEST).any():
            return "the data come with their own global test set"
        return None

    def _by_training(self) -> dict[str, str]:
        config, reasons = self.config, {}
        if isinstance(config.strategy, FLAD):
            reasons["participation"] = "FLAD chooses the clients itself"
            reasons["local.epochs"] = "FLAD sets each client's epochs, from strategy.epochs"
            if not config.finetune.epochs:
                reasons["local.batch_size"] = "FLAD sets each client's batch size, from strategy.steps"
        if config.control.pooled or config.control.alone is not None:
            reasons["participation"] = "one client trains, in every round"
        if not config.finetune.epochs:
            reasons["finetune.learning_rate"] = "finetune.epochs is 0"
        return reasons

    def _by_faults(self) -> dict[str, str]:
        faults = self.config.faults
        if not faults.bad_clients:
            return dict.fromkeys(
                ("faults.behaviour", "faults.scale", "faults.reported_loss"), "faults.bad_clients is 0"
            )
        if faults.behaviour in ("flip_labels", "none"):
            return {"faults.scale": f"faults.behaviour is {faults.behaviour}, which scales nothing"}
        return {}

    def _by_model(self) -> dict[str, str]:
        name = self.values["model"]
        reasons: dict[str, str] = {}
        for switch, settings in _MODEL_SWITCHES.get(name, {}).items():
            if not self.values[f"model.{switch}"]:
                reasons |= {f"model.{setting}": f"model.{switch} is false" for setting in settings}
        if "." in name and _brings_optimizer(pkgutil.resolve_name(name)):
            keys = ["local.optimizer", "local.weight_decay"]
            if not (self.config.finetune.epochs and self.config.finetune.learning_rate):  # their ratio scales its rate
                keys.append("local.learning_rate")
            reasons |= dict.fromkeys(keys, f"{name} brings its own optimiser")
        return reasons


def require_effects(rows: Mapping[str, Candidate]) -> None:
    """Of rows that a report compares, no two may be the same run, or differ in a setting that neither uses."""
    for (name, row), (other_name, other) in combinations(rows.items(), 2):
        require(
            bool(require_used(f"rows {name!r} and {other_name!r}", row, other)),
            f"The study's rows {name!r} and {other_name!r} would be the same run: their settings come to the same "
            "config. A factor's value replaces a method's, and a setting that is left out is the base config's. "
            "Change or remove one of them.",
        )


def require_searchable(method: str, trials: Sequence[Candidate]) -> None:
    """Each setting in which a method's trials differ must matter to some of them."""
    first = trials[0].values
    for key in dict.fromkeys(key for trial in trials for key in trial.values if trial.values[key] != first.get(key)):
        require(
            not all(trial.why_unused(key) for trial in trials),
            f"{key} has no effect in the search of {method!r}: {trials[0].why_unused(key)}. Do not vary it there.",
        )


def require_used(rows: str, first: Candidate, second: Candidate) -> list[str]:
    """The settings in which two configs differ. Each must matter to at least one of them."""
    keys = (key for key in first.values | second.values if key not in _NO_PART_OF_A_RESULT)
    differing = [key for key in keys if first.values.get(key) != second.values.get(key)]
    for key in differing:
        if (reason := first.why_unused(key)) and second.why_unused(key):
            raise UserError(
                f"{key} has no effect in the study's {rows}: {reason}. "
                "Do not vary it there, or move that method to a study of its own."
            )
    return differing


def _brings_optimizer(model: Any) -> bool:
    inherited = (Classifier.configure_optimizers, LightningModule.configure_optimizers)
    return getattr(model, "configure_optimizers", inherited[0]) not in inherited
