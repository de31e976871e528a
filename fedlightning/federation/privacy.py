"""Differential privacy at a client: what it answers in place of the exact figures, whatever the server asks."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedlightning.datamodules.shard import ClientShard, targets
from fedlightning.dataset import WINDOW_CLASSES, Dataset, Split
from fedlightning.errors import require
from fedlightning.federation.encoders import ENCODERS
from fedlightning.federation.ledger import LEAST_EPSILON, Ledger, sample_unit
from fedlightning.federation.messages import Description, Summarise, Summary, Train
from fedlightning.models import Classifier
from fedlightning.moments import Moments
from fedlightning.tables.encoding import unfitted_summary
from fedlightning.tables.labels import class_key
from fedlightning.training.tasks import PrivateSteps

_MOST_EPSILON = 50
_BESIDE_SIMULATED = 10.0, 4.0  # `clip_norm` and `step_scale`, chosen on the plant recipe's validation windows


@dataclass(frozen=True)
class PrivacySettings:
    """Differential privacy for all that leaves a client (docs/privacy.md).

    Args:
        epsilon: Each client's budget. With null, nothing is private.
        delta: The chance that goes with it. Keep it well below one in the number of samples.
        unit: What is hidden: one `sample`, by DP-SGD at each client; or, in a simulation, one whole `client`, by noise
            on the sum of the clipped updates.
        clip_norm: The longest that a sample's gradient, or a client's update, may be. With null 1, or 10 beside
            simulated windows.
        public_weight: What a simulated window counts beside a real sample. It needs neither clipping nor noise.
        step_scale: Multiplies the learning rate of DP-SGD, as Adam answers the noise with shorter steps. With
            null 1, or under Adam 4 beside simulated windows.
    """

    epsilon: float | None = None
    delta: float = 1e-5
    unit: Literal["sample", "client"] = "sample"
    clip_norm: float | None = None
    public_weight: float = 0.3
    step_scale: float | None = None

    def __post_init__(self) -> None:
        require(
            self.epsilon is None or LEAST_EPSILON <= self.epsilon <= _MOST_EPSILON,
            f"privacy.epsilon is {self.epsilon}; give {LEAST_EPSILON} to {_MOST_EPSILON}, or null for no privacy.",
        )
        require(1e-10 <= self.delta <= 0.01, f"privacy.delta is {self.delta}; give 1e-10 to 0.01.")
        for name in ("clip_norm", "public_weight", "step_scale"):
            value = getattr(self, name)
            # Far outside this range, float32 could round the noise away.
            require(value is None or 0.01 <= value <= 1000, f"privacy.{name} is {value}; give 0.01 to 1000.")
        require(
            self.epsilon is not None
            or all(getattr(PrivacySettings, key) == value for key, value in vars(self).items()),
            "The settings under privacy do nothing without privacy.epsilon. Give it, or leave them out.",
        )

    @property
    def per_sample(self) -> bool:
        return self.epsilon is not None and self.unit == "sample"

    @property
    def per_client(self) -> bool:
        return self.epsilon is not None and self.unit == "client"

    def summary(self, spent: float, kind: str) -> dict[str, Any]:
        """What `metrics.json` holds, for samples of this kind."""
        unit = "client" if self.per_client else sample_unit(kind)
        return {"epsilon": spent, "delta": self.delta, "unit": unit, "budget": self.epsilon}


@dataclass
class Privacy:
    """One client's. Its counts and its steps are paid for; all else that it says comes from public data.

    Attributes:
        classes: As the settings state them, whether or not they occur.
        public_windows: Simulated windows, which stand in for the client's in scaling and in the model's summary.
        public_samples: So many of the last training samples are simulated, and need no hiding.
        rounds: That the client expects to train in.
    """

    settings: PrivacySettings
    ledger: Ledger
    shard: ClientShard
    classes: tuple[str, ...]
    public_windows: Dataset | None
    public_samples: int
    rounds: int

    def describe(self) -> Description:
        exact = self.shard.describe()
        return exact._replace(features=tuple(replace(f, categories=()) for f in exact.features), classes=self.classes)

    def summarise(self, request: Summarise) -> Summary:
        """Whether it answers does not depend on the samples either, so a request cannot probe for a class."""
        wanted = list(map(class_key, request.description.classes))
        require(set(map(class_key, self.classes)) <= set(wanted), "The federation lacks some of this client's classes.")
        counts = np.zeros(len(wanted), np.int64)
        np.add.at(counts, [wanted.index(class_key(name)) for name in self.classes], self.class_counts())
        kind, features = self.describe().kind, request.description.features
        statistics: Any = None
        if self.public_windows is not None:
            statistics = ENCODERS[kind].summarise(self.public_windows, features, request.encoding)
        elif kind == "windows":
            statistics = Moments(np.ones(len(features), np.int64), np.zeros(len(features)), np.ones(len(features)))
        elif kind == "rows":
            statistics = [unfitted_summary(feature, request.encoding) for feature in features]
        return Summary(counts, 0, [statistics])

    def summarise_encoded(self, model: Classifier) -> Tensor:
        if (windows := self.public_windows) is None:
            return model.summarise(torch.zeros(0, *model.shape), torch.zeros(0, dtype=torch.int64))
        x, y = self.shard.encoder(windows), targets(windows.label, WINDOW_CLASSES, windows=True)
        return model.summarise(torch.from_numpy(x), torch.from_numpy(y))

    def class_counts(self) -> np.ndarray:
        """Of the training samples, as the client tells them. That it takes part at all is public."""
        if not self.shard.size(Split.TRAIN):
            return np.zeros(len(self.classes), np.int64)
        if self.settings.per_client:
            return np.ones(len(self.classes), np.int64)
        y = targets(self.shard.labels(Split.TRAIN), self.classes, self.shard.describe().kind == "windows")
        real, public = (
            np.bincount(part, minlength=len(self.classes)) for part in np.split(y, [len(y) - self.public_samples])
        )
        return (self.ledger.noisy_counts(real) + public).clip(1)

    def pay_for(self, request: Train) -> PrivateSteps:
        """The ledger has the steps before any is taken. Once the budget is spent, there are none."""
        samples, epochs = int(self.class_counts().sum()), request.local.epochs
        per_epoch = math.ceil(samples / request.local.batch_size)
        self.ledger.plan(1 / per_epoch, self.rounds * epochs * per_epoch)
        per_epoch, noise = round(1 / self.ledger.account.rate), self.ledger.account.noise_multiplier
        paid = self.ledger.take(epochs * per_epoch)
        own, (clip_norm, scale) = self.settings, _BESIDE_SIMULATED if self.public_samples else (1.0, 1.0)
        return PrivateSteps(
            paid,
            per_epoch,
            mean_size=samples / per_epoch,
            noise_multiplier=noise,
            clip_norm=own.clip_norm or clip_norm,
            public_samples=self.public_samples,
            public_weight=own.public_weight,
            step_scale=own.step_scale or (1.0 if request.local.optimizer == "sgd" else scale),
        )
