"""A detector's folder, and scoring with it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlightning.errors import UserError, require
from fedlightning.runs.folder import write_whole
from fedlightning.runs.formats import DETECTOR_FORMAT, from_stored, read_stored
from fedlightning.telemetry import switch_off_telemetry

if TYPE_CHECKING:
    from fedlightning.detection.allowed import Allowed
    from fedlightning.detection.baseline import Baseline

MANIFEST, NETWORK, CARD = "detector.json", "model.onnx", "README.md"
LEAST_THRESHOLD = 0.5
MOST_RECALL_LOST = 0.05  # by a calibration, unless the user asks for more
Network = Callable[[np.ndarray], np.ndarray]  # encoded samples → logits
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Manifest:
    """What `detector.json` holds.

    Attributes:
        benign: the class that is no attack.
        features: the names and kinds of a sample's features, as read.
        encoder: the scaling of windows, or the encoding of rows.
        window: how captures are cut into windows; null if the model was not trained on captures.
        table: how tables are read; null for a model of windows.
        attack_scores: the percentiles 0 to 100 of the validation attacks' scores, which price a higher threshold.
        calibration: what `calibrate` measured, if it has run.
    """

    classes: list[str]
    benign: str
    features: list[dict[str, str]]
    encoder: dict[str, Any]
    window: dict[str, Any] | None
    table: dict[str, Any] | None
    simulated: bool
    attack_scores: list[float]
    threshold: float = LEAST_THRESHOLD
    calibration: dict[str, Any] | None = None

    def recall_at(self, threshold: float) -> float | None:
        """The share of the validation attacks that this threshold flags; None if their scores are unknown."""
        return float(np.mean(np.array(self.attack_scores) >= threshold)) if self.attack_scores else None

    def write(self, folder: Path) -> None:
        write_whole(folder / MANIFEST, json.dumps({"format": DETECTOR_FORMAT, **asdict(self)}, indent=1).encode())


@dataclass(frozen=True)
class Detector:
    """A model, with what its site has added.

    Attributes:
        name: the start of the network's SHA-256, by which alerts name the model.
    """

    manifest: Manifest
    network: Network
    name: str = "unexported"
    baseline: "Baseline | None" = None
    allowed: "tuple[Allowed, ...]" = ()

    @classmethod
    def open(cls, folder: str | Path) -> "Detector":
        switch_off_telemetry()
        import onnxruntime

        path = Path(folder, MANIFEST)
        require(path.is_file(), f"{folder} is not a detector: it has no {MANIFEST}. Make one with export.")
        stored, options = read_stored(path, DETECTOR_FORMAT), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        onnxruntime.disable_telemetry_events()  # in case the user's program has loaded it first
        try:
            manifest = from_stored(Manifest, stored)
            manifest.classes.index(manifest.benign)
            require(0 <= manifest.threshold <= 1, f"{path}: the threshold must lie between 0 and 1.")
            network = Path(folder, NETWORK).read_bytes()
            session = onnxruntime.InferenceSession(network, options, ["CPUExecutionProvider"])
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors share no other base
            raise UserError(f"The detector in {folder} is damaged: {error}. Export it again.") from error
        detector = cls(manifest, lambda x: session.run(None, {"x": x})[0], hashlib.sha256(network).hexdigest()[:12])
        if manifest.window is None:
            return detector
        from fedlightning.detection.allowed import read_allow_list  # these import numba, which tables do without
        from fedlightning.detection.baseline import Baseline

        return replace(detector, baseline=Baseline.read(Path(folder)), allowed=read_allow_list(Path(folder)))

    def logits(self, x: np.ndarray) -> np.ndarray:
        starts = range(0, len(x), _BATCH_SIZE)
        none = np.empty((0, len(self.manifest.classes)), np.float32)
        return np.concatenate([none, *(self.network(x[start : start + _BATCH_SIZE]) for start in starts)])

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The probability of any class but the benign one."""
        odds = np.exp(np.nan_to_num(logits).astype(np.float64) - np.nan_to_num(logits).max(1, keepdims=True))
        return np.delete(odds, self.manifest.classes.index(self.manifest.benign), 1).sum(1) / odds.sum(1)
