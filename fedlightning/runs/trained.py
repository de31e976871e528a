"""A run's best model, opened again."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlightning.config.files import Overrides, as_flags, changed_settings, read_yaml
from fedlightning.config.reading import resolve_config, with_defaults
from fedlightning.config.settings import Config
from fedlightning.datamodules.sources import Table
from fedlightning.dataset import benign_class
from fedlightning.detection.detector import Detector, Manifest
from fedlightning.errors import UserError, require
from fedlightning.federation.encoders import Encoder, Unscaled, encoder_from_state
from fedlightning.models import Classifier
from fedlightning.runs.checkpoint import load_checkpoint
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.migrations import kept_settings
from fedlightning.strategies import ModelState
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.schema import Schema
from fedlightning.traffic.windows.extract import WindowSettings
from fedlightning.training.step import state_dict_of


@dataclass(frozen=True)
class TrainedRun:
    folder: RunFolder
    settings: Config
    changes: dict[str, str]  # that the overrides make, in words by key
    metadata: dict[str, Any]
    encoder: Encoder
    model: Classifier

    @classmethod
    def open(
        cls, run: str | Path, overrides: Overrides = (), allow_import: Sequence[str] = (), client: str | None = None
    ) -> "TrainedRun":
        folder = RunFolder(Path(run))
        require(folder.config.is_file(), f"{run} is not a run folder: it has no config.yaml. Give one that fit wrote.")
        stored: dict[str, Any] = read_yaml(folder.config) | {"callbacks": [], "loggers": []}
        require(not stored.get("reference"), f"{run} is a run of a reference model, which is scored but not stored.")
        state_dict, metadata = load_checkpoint(folder.checkpoint("best"))
        kept = kept_settings(stored, metadata)
        settings, resolved = resolve_config(
            stored, [*as_flags(kept), *as_flags(overrides)], allow_import, folder.config
        )
        encoder = encoder_from_state(metadata["encoder"])
        model = settings.build_model(encoder.shape, metadata["classes"])
        if client is not None:
            own = own_models(folder)
            require(
                bool(own),
                f"The clients of {run} have no models of their own. "
                "Fit with --finetune.epochs, or the strategy Ditto, FedPer or FedBN.",
            )
            require(
                client in own, f"{client!r} has no model of its own in {run}. These do: {', '.join(list(own)[:50])}."
            )
            state_dict = state_dict_of(model, own[client])
        try:
            model.load_state_dict(state_dict)
        except RuntimeError as error:
            raise UserError(f"The model settings do not fit the checkpoint in {run}. Restore them.") from error
        return cls(
            folder, settings, changed_settings(with_defaults(stored), resolved, kept), metadata, encoder, model.eval()
        )

    @property
    def has_other_data(self) -> bool:
        """Whether the overrides name other data than the run's, or read them in another way."""
        return any(key.startswith("data") for key in self.changes)

    def detector(self, benign: str | None = None) -> Detector:
        """The model as a detector that runs on torch."""
        source, classes, encoder = self.settings.data, self.metadata["classes"], self.encoder
        require(
            not isinstance(encoder, Unscaled), "A detector cannot make the inputs that a data module gave the model."
        )
        named = (name for name in classes if name.casefold() == (benign or "").casefold())
        harmless = next(named, None) if benign else benign_class(classes)
        if harmless is None:
            raise UserError(f"Name the class that is no attack with --benign: one of {', '.join(classes)}.")
        window, table = getattr(source, "window", None), None
        if isinstance(encoder, TableEncoder):
            kinds = ["category" if name in encoder.categorical else "log" for name in encoder.columns]
            features = [{"name": name, "kind": kind} for name, kind in zip(encoder.columns, kinds, strict=True)]
            table = {"schema": asdict(Schema("")), "decimal": None, "text_encoding": "utf-8"}
            if isinstance(source, Table):
                table = {"schema": asdict(source.own_schema()), "decimal": source.decimal}
                table["text_encoding"] = source.text_encoding
        else:
            known = {feature.name: feature.kind for feature in window.features} if window else {}
            features = [{"name": name, "kind": known.get(name, "plain")} for name in encoder.state()["columns"]]
        settings = asdict(window) if isinstance(window, WindowSettings) else None
        manifest = Manifest(
            classes, harmless, features, encoder.state(), settings, table, self.metadata["simulated"], []
        )

        @torch.no_grad()
        def network(x: np.ndarray) -> np.ndarray:
            return self.model(torch.from_numpy(x).to(self.model.device)).cpu().numpy()

        return Detector(manifest, network)


def own_models(run: RunFolder) -> dict[str, ModelState]:
    """By client name, of a run with personalisation."""
    path = run.checkpoint("clients")
    stored = load_checkpoint(path)[1]["clients"] if path.exists() else {}
    return {name: ModelState(**state) for name, state in stored.items()}
