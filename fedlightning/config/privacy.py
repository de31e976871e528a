"""What privacy asks of a run's other settings, and each client's `Privacy` as they make it."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.shard import ClientShard
from fedlightning.datamodules.sources import SitesFile, Table
from fedlightning.dataset import Dataset, Source, Split
from fedlightning.errors import require
from fedlightning.federation.ledger import Ledger
from fedlightning.federation.privacy import Privacy
from fedlightning.strategies import ClientStep
from fedlightning.synthetic.mixing import mixed_windows
from fedlightning.tables.labels import class_key
from fedlightning.traffic.windows.extract import WindowSettings

if TYPE_CHECKING:
    from fedlightning.config.settings import Config

log = logging.getLogger(__name__)

_PUBLIC_EPISODES = 400


def require_compatible(settings: "Config") -> None:
    per_client, strategy, name = settings.privacy.per_client, settings.strategy, type(settings.strategy).__name__
    own_additions = type(settings.data).additions not in (Source.additions, SitesFile.additions)
    no_scores = "as clients send no validation scores"
    refused = {
        "reference, which is fitted to the samples themselves": settings.reference,
        f"patience, {no_scores}": settings.patience,
        f"the strategy {name}, {no_scores}": strategy.replaces("assign") or strategy.replaces("review"),
        "finetune.epochs, as the rounds spend the whole budget": settings.finetune.epochs,
        "split.max_per_class, under which one sample would displace another": settings.split.max_per_class,
        "split.by time, under which one sample would move others between the splits": settings.split.by != "random",
        "draws: by_position, under which one sample would move others between the splits": settings.draws != "by_name",
        "local.precision bfloat16, whose rounding would loosen the clipping": settings.local.precision != "float32",
        "a source with additions of its own, which may be made from real samples": own_additions,
        "a Trainer's callbacks, which see the samples": settings.trainer_callbacks,
        "local.class_balance for whole clients, which send no counts": per_client and settings.local.class_balance,
        "control.pooled for whole clients, of which it leaves one": per_client and settings.control.pooled,
        f"the strategy {name} for whole clients, as the server may know only their noisy sum": per_client
        and (strategy.replaces("own_state") or strategy.replaces("choose") or strategy.replaces("correction")),
    }
    for setting, present in refused.items():
        require(not present, f"privacy.epsilon does not go with {setting}. Change that, or train without privacy.")


def require_compatible_steps(settings: "Config", steps: Sequence[ClientStep]) -> None:
    second_model = any(type(step).personal_training is not ClientStep.personal_training for step in steps)
    require(
        not second_model and not (steps and settings.privacy.per_client),
        f"privacy.epsilon does not go with the strategy {type(settings.strategy).__name__}: what its clients keep "
        "for themselves would lie outside the ε. Change that, or train without privacy.",
    )


def public_additions(source: Source, seed: int) -> Dataset | None:
    """A source's simulated samples, with no real traffic as their background."""
    return source.additions(seed, backgrounds=False) if isinstance(source, SitesFile) else None


def privacy_of_clients(settings: "Config", clients: Clients, shards: list[ClientShard]) -> list[Privacy]:
    """Each has an empty ledger, and expects to train in every round."""
    data, privacy, window = clients.dataset, settings.privacy, getattr(settings.data, "window", None)
    assert privacy.epsilon is not None
    classes = clients.classes if data.windows or data.classes else _stated_classes(settings.data)
    public_windows = None
    if isinstance(window, WindowSettings) and data.features == window.features:
        public_windows = mixed_windows(
            "public", [], window, _PUBLIC_EPISODES, seed=0, simulator=1
        )  # as stored runs had
    elif data.input_shape is None:
        log.info("Under privacy, scaling and categories are fixed, and not fitted to the samples (docs/privacy.md).")
    added = slice(len(data) - clients.added, None)
    public = np.bincount(data.client.codes[added][data.split[added] == Split.TRAIN], minlength=len(shards))
    return [
        Privacy(privacy, Ledger(privacy.epsilon, privacy.delta), shard, classes, public_windows, count, settings.rounds)
        for shard, count in zip(shards, public.tolist(), strict=True)
    ]


def _stated_classes(source: Source) -> tuple[str, ...]:
    classes = getattr(source, "classes", None) or []
    if isinstance(source, Table):
        dropped = set(map(class_key, source.drop_classes))
        classes = [name for name in classes or source.own_schema().classes if class_key(name) not in dropped]
    require(
        bool(classes),
        "Under privacy, the names of the classes must not come from the samples. List them in data.classes.",
    )
    return tuple(classes)
