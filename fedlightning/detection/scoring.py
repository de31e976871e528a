"""A capture's packets → scored windows, with the same flow table and features as in training."""

from typing import NamedTuple

import numpy as np

from fedlightning.detection.answers import SOLICITED, Handshakes, is_answer
from fedlightning.detection.detector import Detector, Manifest
from fedlightning.errors import UserError, require
from fedlightning.runs.formats import from_stored
from fedlightning.traffic.capture.packets import SECOND_NS, TCP
from fedlightning.traffic.windows.context import BOTH_WAYS, destinations
from fedlightning.traffic.windows.extract import WindowSettings
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import Windows
from fedlightning.traffic.windows.scaling import WindowScaler

_VALUES_AT_ONCE = 1 << 20
_ENDS = ("src_high", "src_low", "dst_high", "dst_low", "src_port", "dst_port", "ip_version", "protocol")
_COPIED = ("shift_ns", "slot", "src", "first_ns", "last_ns", "packets", "replies", "bytes", "label")
VERDICT = np.dtype(
    [
        *((name, np.int64) for name in ("shift_ns", "slot", "first_ns", "last_ns", "packets", "replies", "bytes")),
        *((name, np.uint64) for name in ("src", "dst", *_ENDS[:4])),  # `src` and `dst` are hashes of the addresses
        ("score", np.float64),
        *((name, np.int32) for name in ("label", *_ENDS[4:])),
        ("role", np.uint8),  # of the first packet: `REQUEST`, `ANSWER` or `SOLICITED`
        ("talks", np.bool_),  # whether both ends have sent data over TCP
    ],
    align=True,
)
NO_VERDICTS = np.empty(0, VERDICT)


class Scored(NamedTuple):
    """The `VERDICT`s of whole slots, the capture's clock, and how many packets have found their slot full so far."""

    verdicts: np.ndarray
    clock_ns: int
    overflow: int


def window_settings(manifest: Manifest) -> WindowSettings:
    require(manifest.window is not None, "This model was not trained on captures, so it cannot read them.")
    try:
        return from_stored(WindowSettings, manifest.window or {})
    except TypeError as error:
        raise UserError(f"The detector's window settings are damaged: {error}.") from error


class WindowScorer:
    """Scores the windows of one capture as their slots end."""

    def __init__(self, detector: Detector) -> None:
        self.window = window_settings(detector.manifest)
        try:
            self.scaler = from_stored(WindowScaler, detector.manifest.encoder)
        except TypeError as error:
            raise UserError(f"The detector's scaling is damaged: {error}.") from error
        same = self.scaler.columns == [feature.name for feature in self.window.features]
        require(same and self.scaler.packets == self.window.packets, "The detector's features are damaged.")
        self.detector, self.table, self._handshakes = detector, self.window.flow_table(), Handshakes()

    def add(self, packets: np.ndarray, labels: np.ndarray) -> Scored:
        return self._score(self.table.add(packets, labels))

    def flush(self) -> Scored:
        return self._score(self.table.flush())

    def _score(self, windows: Windows) -> Scored:
        verdicts, size = np.empty(len(windows.rows), VERDICT), _VALUES_AT_ONCE // int(np.prod(self.scaler.shape))
        for index, part in enumerate(windows.parts(size)):
            batch, first = verdicts[index * size : (index + 1) * size], part.first_packets()
            for name in _COPIED:
                batch[name] = part.rows[name]
            for name in _ENDS:
                batch[name] = first[name]
            batch["dst"], batch["score"] = destinations(part.rows), self._scores(part)
            batch["role"] = is_answer(first)
            batch["talks"] = (part.rows["payloads"] == BOTH_WAYS) & (first["protocol"] == TCP)
        if len(verdicts):
            flagged_answers = (verdicts["role"] > 0) & (verdicts["score"] >= self.detector.manifest.threshold)
            verdicts["role"][self._handshakes.solicited(windows.rows, flagged_answers)] = SOLICITED
        return Scored(verdicts, self.table.clock_ns, self.table.overflow)

    def _scores(self, windows: Windows) -> np.ndarray:
        """A flood's windows are mostly identical, and are scored once."""
        x, held = window_features(windows, self.window.packets), windows.rows["held"]
        real = np.ascontiguousarray(x[:, : held.max()]).reshape(len(x), -1)
        differs = np.append(True, (real[1:] != real[:-1]).any(1))  # from the window before; the rest need no hashing
        changes, seen = np.flatnonzero(differs), dict[bytes, int]()
        keys = real[changes].view(f"V{real[0].nbytes}").ravel().tolist()
        same = np.fromiter(map(seen.setdefault, keys, changes.tolist()), np.int64)[np.cumsum(differs) - 1]
        distinct, scores = np.fromiter(seen.values(), np.int64), np.empty(len(x))
        encoded = self.scaler.scale(x[distinct], held[distinct], self.window.features)
        scores[distinct] = self.detector.scores(self.detector.logits(encoded))
        return scores[same]


class Watched:
    """How long a capture was watched: from its first slot to its last, with no gap counting for more than a minute."""

    def __init__(self, slot_ns: int) -> None:
        self.hours, self._slot_ns, self._last = 0.0, slot_ns, np.empty(0, np.int64)

    def add(self, verdicts: np.ndarray) -> None:
        if len(verdicts):
            slots = np.concatenate([self._last, np.unique(verdicts["slot"])])
            gaps_ns = np.clip(np.diff(slots) * float(self._slot_ns), 0, max(self._slot_ns, 60 * SECOND_NS))
            first_slot_ns = 0 if len(self._last) else self._slot_ns
            self.hours += float(gaps_ns.sum() + first_slot_ns) / SECOND_NS / 3600
            self._last = slots[-1:]
