"""What a run writes to its folder as it goes on, and at its end. Rank 0 or the coordinator does this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import time
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from fedlightning.callbacks import (
    Callback,
    Checkpoints,
    DeviceLog,
    ProgressLines,
    Tags,
    TensorBoard,
    ToLogger,
    WeightLog,
)
from fedlightning.config.settings import Config
from fedlightning.datamodules.clients import Clients
from fedlightning.dataset import Split
from fedlightning.federation.agreement import Agreement
from fedlightning.federation.client import Client
from fedlightning.federation.progress import Progress
from fedlightning.federation.rounds import announce
from fedlightning.models.lightning_module import unwrapped
from fedlightning.models.metrics import Scores
from fedlightning.runs.checkpoint import save_checkpoint
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.formats import RUN_FORMAT
from fedlightning.strategies import ModelState
from fedlightning.training import heartbeat


def checkpoint_metadata(agreement: Agreement, simulated: bool, data_digest: str | None) -> dict[str, Any]:
    return {
        "windows": agreement.description.kind == "windows",
        "simulated": simulated,
        "classes": list(agreement.setup.classes),
        "encoder": agreement.setup.encoder,
        "data": data_digest,
    }


def dataset_summary(clients: Clients) -> dict[str, Any]:
    """A run's `dataset`: its sizes, and the digests by which a report knows that two runs share data and test set."""
    split = clients.dataset.split
    tested = np.sort(clients.hashes[split == clients.test_split])
    return {
        "kind": "windows" if clients.dataset.windows else "rows" if clients.dataset.input_shape is None else "tensors",
        "clients": len(np.unique(clients.dataset.client.codes[split != Split.GLOBAL_TEST])),  # a test file is none
        "train": int((split == Split.TRAIN).sum()),
        "validation": int((split == Split.VALIDATION).sum()),
        "digest": clients.digest,
        "test_digest": xxhash.xxh3_64_hexdigest(tested.tobytes()),
    } | ({"time_notes": list(clients.time_notes)} if clients.time_notes else {})


@dataclass
class Recorder:
    """The states of `clients`, if they are in this process, go into the checkpoints."""

    run: RunFolder
    agreement: Agreement
    checkpoint_metadata: dict[str, Any]
    run_summary: dict[str, Any]
    clients: Sequence[Client] = ()
    callbacks: list[Callback] = field(default_factory=list)
    started: float = field(default_factory=time)

    def add_callbacks(
        self, settings: Config, values: dict[str, Any], counts: pd.DataFrame, quiet: bool, in_detail: Sequence[str]
    ) -> None:
        """Loggers get the settings' `values`. `counts` are clients × labels, and the clients `in_detail` get curves."""
        model, simulated, added = (
            self.agreement.model,
            self.run_summary["simulated"],
            self.run_summary["simulated_added"],
        )
        sees_weights = bool(in_detail) and not settings.privacy.per_client
        tags, matrices = Tags(in_detail, simulated, added > 0, sees_weights), {"samples by client and class": counts}
        features = [feature.name for feature in self.agreement.description.features]
        for title, matrix in model.heat_maps().items():
            labels = features if len(features) == len(matrix) else None
            matrices[title] = pd.DataFrame(matrix.numpy(), labels, labels)
        self.callbacks = [
            TensorBoard(tags, self.run.path, {} if quiet else matrices),
            DeviceLog(self.run),
            *([WeightLog(self.run)] if sees_weights else []),
            *(ToLogger(tags, logger, values) for logger in settings.loggers),
            *(callback for callback in settings.callbacks if isinstance(callback, Callback)),
            # A round in the checkpoint has reached all of the above.
            Checkpoints(self.run, model, self.checkpoint_metadata, self.clients),
        ]
        if not quiet:  # last, so that a round on the screen is a round on the disk
            self.callbacks.append(ProgressLines("simulated " if simulated else "partly simulated " if added else ""))

    def start_clock(self, progress: Progress) -> None:
        """The total time also counts what `progress` holds so far."""
        self.started -= sum(progress.seconds.values())

    def finish(self, progress: Progress, scores: Scores, own_models: Mapping[str, ModelState]) -> None:
        heartbeat.mark("storing the results")
        if own_models:
            states = {name: state._asdict() for name, state in own_models.items()}
            save_checkpoint(
                self.run.checkpoint("clients"), self.agreement.model, progress.state.best, {"clients": states}
            )
        metrics = {
            "format": RUN_FORMAT,
            **self.run_summary,
            "model": type(unwrapped(self.agreement.model)).__name__,
            "rounds": progress.round,
            "best_round": progress.best_round,
            "steps": progress.steps,
            "compiled": progress.compiled,
            "stack": progress.stack,
            "products": progress.products,
            "seconds": progress.seconds,
            **scores,
            "history": progress.history,
        }
        announce(self.callbacks, progress, "on_fit_end", metrics)
        metrics["seconds"] = progress.seconds | {"logging": progress.logging_seconds, "total": time() - self.started}
        self.run.write_metrics(metrics)
