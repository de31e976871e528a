"""`export`: a run's model as a detector, which needs neither torch nor pickle."""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedlightning.detection.card import model_card
from fedlightning.detection.detector import CARD, NETWORK, Detector
from fedlightning.errors import require
from fedlightning.models import Classifier
from fedlightning.models.foreign import unwrapped
from fedlightning.runs.trained import TrainedRun

_COMPARED = 512


def export(
    run: str | Path,
    out: str | Path,
    *,
    benign: str | None = None,
    client: str | None = None,
    allow_import: Sequence[str] = (),
) -> Path:
    """Write the run's best model to a new folder, for `detect`. The run's data need not be at hand.

    Args:
        run: A finished run's folder.
        out: The detector's folder.
        benign: The class that is no attack, if it is not called benign, normal or 0.
        client: Take this client's own model, from a run with personalisation.
        allow_import: Packages whose classes the run's config may name.
    """
    out, trained = Path(out), TrainedRun.open(run, (), allow_import, client)
    unused = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(unused, f"{out} already exists. Give an --out that is new or empty.")
    require(trained.folder.metrics.is_file(), f"The run in {run} has not finished. Repeat its command with --resume.")
    metrics, manifest = trained.folder.read_metrics(), trained.detector(benign).manifest
    scores = metrics.get("validation_attack_scores", []) if client is None else []  # they are the global model's
    manifest = replace(manifest, attack_scores=scores)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        folder = Path(scratch, "detector")
        folder.mkdir()
        (folder / NETWORK).write_bytes(_as_onnx(trained.model))
        (folder / CARD).write_text(
            model_card(manifest, metrics, type(unwrapped(trained.model)).__name__, client), "utf-8"
        )
        manifest.write(folder)
        _require_equal(Detector.open(folder), trained.detector(benign), trained.model.shape)
        if out.exists():
            for file in folder.iterdir():
                shutil.move(file, out)
        else:
            folder.rename(out)
    return out


def _as_onnx(model: Classifier) -> bytes:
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


def _require_equal(exported: Detector, original: Detector, shape: Sequence[int]) -> None:
    x = np.random.default_rng(0).normal(size=(_COMPARED + 1, *shape)).astype(np.float32)
    gaps = np.abs(exported.scores(exported.logits(x)) - original.scores(original.logits(x)))
    require(bool(np.mean(gaps < 1e-4) > 0.9), "As ONNX, this model gives other scores, so it is not exported.")
