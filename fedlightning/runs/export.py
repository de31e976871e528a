"""`export`: a run's model as a detector, which needs neither torch nor pickle."""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlightning.datamodules.clients import Clients
from fedlightning.datamodules.shard import targets
from fedlightning.dataset import Split
from fedlightning.detection.card import category_texts, model_card
from fedlightning.detection.detector import CARD, NETWORK, Detector
from fedlightning.detection.validation import Validation
from fedlightning.errors import UserError, require
from fedlightning.models import Classifier
from fedlightning.models.lightning_module import unwrapped
from fedlightning.runs.trained import TrainedRun
from fedlightning.telemetry import switch_off_telemetry

log = logging.getLogger(__name__)

_COMPARED, _TEXTS_SHOWN = 512, 50
_REMEDY = "Fit again with a lower local.learning_rate or more rounds, on data with both attacks and benign samples."


def export(
    run: str | Path,
    out: str | Path,
    *,
    benign: str | None = None,
    client: str | None = None,
    allow_import: Sequence[str] = (),
) -> Path:
    """Write the run's best model to a new folder, for `detect`. A model that validates as useless is refused.

    The run's data need not be at hand. If they are, a table model or a client's own is validated on them.

    Args:
        run: A finished run's folder.
        out: The detector's folder.
        benign: The class that is no attack, if its name does not say so.
        client: Take this client's own model, from a run with personalisation.
        allow_import: Packages whose classes the run's config may name.
    """
    out, trained = Path(out), TrainedRun.open(run, (), allow_import, client)
    unused = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(unused, f"{out} already exists. Give an --out that is new or empty.")
    require(trained.folder.metrics.is_file(), f"The run in {run} has not finished. Repeat its command with --resume.")
    metrics, original = trained.folder.read_metrics(), trained.detector(benign)
    probes = np.random.default_rng(0).normal(size=(_COMPARED + 1, *trained.model.shape)).astype(np.float32)
    validation = _validate(trained, original, metrics, client)
    require(
        not validation.useless, f"This model is no better than a guess, and is not exported. {validation} {_REMEDY}"
    )
    logits = original.logits(probes)
    varies = np.isfinite(logits).any() and len(np.unique(original.scores(logits))) > 1
    require(bool(varies), f"This model has diverged, and is not exported. {_REMEDY}")
    manifest = replace(original.manifest, attack_scores=[] if "privacy" in metrics else validation.attack_scores)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        folder = Path(scratch, "detector")
        folder.mkdir()
        (folder / NETWORK).write_bytes(_as_onnx(trained.model))
        name, benign_only = type(unwrapped(trained.model)).__name__, trained.settings.split.benign_only
        card = model_card(manifest, metrics, validation, name, client, benign_only)
        (folder / CARD).write_text(card, "utf-8")
        manifest.write(folder)
        _require_equal(Detector.open(folder), original, probes)
        if out.exists():
            for file in folder.iterdir():
                shutil.move(file, out)
        else:
            folder.rename(out)
    log.info("%s", validation)
    if validation.doubtful:
        log.warning("That does not show that it finds attacks. Test it on labelled data before you rely on it.")
    if texts := category_texts(manifest, _TEXTS_SHOWN):
        title = f"The detector takes along these category texts from your tables; its {CARD} lists them all:"
        log.warning("%s", "\n  ".join([title, *texts]))
    return out


def _validate(trained: TrainedRun, detector: Detector, metrics: dict[str, Any], client: str | None) -> Validation:
    """A run stores its validation recall of attacks for a global model of windows alone. Others are scored here."""
    manifest = detector.manifest
    stored = Validation.of_metrics(metrics, manifest, trained.settings.split.benign_only)
    if manifest.table is None and client is None:
        return stored
    clients = _original_clients(trained)
    if clients is None:
        note = f"The run's data are not at hand, so these are its stored scores of the global model. {stored.note}"
        return replace(stored, note=note, attack_scores=[])
    rows = np.flatnonzero(clients.dataset.split == Split.VALIDATION)
    if not len(rows):
        return Validation(guesses=stored.guesses, note="The run has no validation samples.")
    is_attack = targets(clients.dataset.label, manifest.classes, clients.dataset.windows) != manifest.classes.index(
        manifest.benign
    )
    if client is not None:
        names = clients.dataset.client
        its_rows = rows[names.codes[rows] == names.names.index(client)]
        if len(np.unique(is_attack[its_rows])) == 2:  # otherwise they could not tell it from a guess
            rows = its_rows
    scores = detector.scores(detector.logits(trained.encoder(clients.dataset[rows])))
    return Validation.of_scores(scores, is_attack[rows])


def _original_clients(trained: TrainedRun) -> Clients | None:
    """None if the run's data are gone, or have changed."""
    settings = trained.settings
    try:
        clients = settings.deal(settings.data.load(settings.seed))
    except (UserError, OSError):
        return None
    return clients if clients.digest == trained.metadata["data"] else None


def _as_onnx(model: Classifier) -> bytes:
    switch_off_telemetry()
    example, batch = (torch.zeros(3, *model.shape),), [{0: torch.export.Dim.DYNAMIC}]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # torch's notes to its own developers
        program = torch.onnx.export(
            model.eval(), example, input_names=["x"], output_names=["logits"], dynamic_shapes=batch, verbose=False
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of the source files
    return program.model_proto.SerializeToString()


def _require_equal(exported: Detector, original: Detector, x: np.ndarray) -> None:
    gaps = np.abs(exported.scores(exported.logits(x)) - original.scores(original.logits(x)))
    require(bool(np.mean(gaps < 1e-4) > 0.9), "As ONNX, this model gives other scores, so it is not exported.")
