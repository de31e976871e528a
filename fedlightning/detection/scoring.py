"""A capture's packets → scored windows, with the same flow table and features as in training."""

from typing import NamedTuple

import numpy as np

from fedlightning.detection.answers import SOLICITED, Handshakes, is_answer
from fedlightning.detection.detector import Detector, Manifest
from fedlightning.detection.verdicts import NO_VERDICTS, VERDICT, Index, Verdicts
from fedlightning.errors import UserError, require
from fedlightning.runs.formats import from_stored
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.packets import SECOND_NS, is_group
from fedlightning.traffic.windows.extract import WindowSettings
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import Windows
from fedlightning.traffic.windows.groups import Groups
from fedlightning.traffic.windows.scaling import WindowScaler

# Of this many windows of one kind to one host in one slot, a sample is scored first. If the model flags all of it, the
# monitors take its mean score for the rest.
CROWD, CROWD_SAMPLE = 8192, 1024
_VALUES_AT_ONCE = 1 << 20
_OF_FIRST_PACKET = ("src_high", "src_low", "dst_high", "dst_low", "src_port", "dst_port", "vlan")
_ANSWER_FIELDS = ("protocol", "tcp_flags", "icmp_type", "fragment_offset")


class Scored(NamedTuple):
    """Whole slots.

    Attributes:
        verdicts: their windows, those of frames without IP among them, which score 0.
        own_scores: the same scores or, from an `exact` scorer, each window's own in a crowd too.
        overflow: how many packets have found their slot full so far.
    """

    verdicts: Verdicts
    own_scores: np.ndarray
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

    def __init__(self, detector: Detector, exact: bool = False) -> None:
        self.window, self._exact, self._handshakes = window_settings(detector.manifest), exact, Handshakes()
        self.use(detector)
        self.table = self.window.flow_table()
        self.table.take_frames()

    def use(self, detector: Detector) -> None:
        """Score with this detector from now on."""
        other = "The new detector cuts other windows than the running one. Restart to use it."
        require(window_settings(detector.manifest) == self.window, other)
        try:
            scaler = from_stored(WindowScaler, detector.manifest.encoder)
        except TypeError as error:
            raise UserError(f"The detector's scaling is damaged: {error}.") from error
        same = scaler.columns == [feature.name for feature in self.window.features]
        require(same and scaler.packets == self.window.packets, "The detector's features are damaged.")
        self.detector, self.scaler = detector, scaler

    def score(self, windows: Windows, clock_ns: int, overflow: int) -> Scored:
        """Take what the table has finished, with its clock and overflow at the time."""
        if not len(windows.rows):
            return Scored(NO_VERDICTS, np.empty(0), clock_ns, overflow)
        verdicts = _described(windows)
        scores, own_scores = self._judge(windows, verdicts)
        role = verdicts["role"].copy()
        role[self._handshakes.solicited(windows.rows, verdicts, role > 0)] = SOLICITED
        return Scored(verdicts.replace(score=scores, role=role), own_scores, clock_ns, overflow)

    def _judge(self, windows: Windows, verdicts: Verdicts) -> tuple[np.ndarray, np.ndarray]:
        scores, wanted = np.zeros(len(verdicts)), verdicts["ip_version"] > 0
        spared = np.zeros(len(verdicts), bool)
        if len(verdicts) >= CROWD:
            kind = verdicts["protocol"].astype(np.int64) << 16 | verdicts["tcp_flags"]
            shape = (
                kind << 3 | verdicts["sends"] << 2 | verdicts["gets"] << 1 | (verdicts["packets"] > self.window.packets)
            )
            kinds = Groups(mix(verdicts["dst"] + verdicts["slot"].view(np.uint64), shape))
            for crowd in kinds.rows_of(np.flatnonzero((kinds.sums() >= CROWD) & wanted[kinds.first])):
                sample = self._scores_of(windows, crowd[:: len(crowd) // CROWD_SAMPLE])
                if (sample >= self.detector.manifest.threshold).all():
                    scores[crowd], spared[crowd] = max(sample.mean(), sample.min()), True
        rest = np.flatnonzero(wanted & ~spared)
        scores[rest] = self._scores_of(windows, rest)
        if not self._exact or not spared.any():
            return scores, scores
        own_scores = scores.copy()
        own_scores[spared] = self._scores_of(windows, np.flatnonzero(spared))
        return scores, own_scores

    def _scores_of(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty(0)
        if len(rows) < len(windows.rows):
            chosen = np.zeros(len(windows.rows), bool)
            chosen[rows] = True
            windows = windows.where(chosen)
        return np.concatenate(
            list(map(self._scores, windows.parts(_VALUES_AT_ONCE // int(np.prod(self.scaler.shape)))))
        )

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


def _described(windows: Windows) -> Verdicts:
    """All columns but the score. Those that monitors fill in are 0."""
    rows, first = windows.rows, windows.places["packet"][windows.first_places()]

    def of_packet(name: str, index: Index) -> np.ndarray:
        return windows.pool[name][first[index]]

    def fetch(name: str, index: Index) -> np.ndarray:
        match name:
            case "src" | "dst":  # an ARP request has IP addresses in the high halves
                ip_version, high, low = (
                    of_packet(each, index) for each in ("ip_version", f"{name}_high", f"{name}_low")
                )
                return mix(high if ip_version.all() else np.where(ip_version > 0, high, 0), low)
            case "sends" | "gets":
                return rows["payloads"][index] >> (rows["side"][index] ^ (name == "gets")) & 1 > 0
            case "role":
                return is_answer(*(of_packet(each, index) for each in _ANSWER_FIELDS)).view(np.uint8)
            case "fragment":
                return of_packet("datagram", index) > 0
            case "to_group":
                return is_group(
                    {each: rows[each][index] for each in ("ip_version", "dst_high", "dst_low", "broadcast")}
                )
        if name in _OF_FIRST_PACKET:
            return of_packet(name, index)
        return rows[name][index] if name in (rows.dtype.names or ()) else np.zeros(len(first[index]), VERDICT[name])

    return Verdicts(len(rows), fetch)


class Watched:
    """How long a capture was watched: from its first slot to its last, with no gap counting for more than a minute."""

    def __init__(self, slot_ns: int) -> None:
        self.hours, self._slot_ns, self._last = 0.0, slot_ns, np.empty(0, np.int64)

    def add(self, verdicts: Verdicts) -> None:
        if len(verdicts):
            slots = np.concatenate([self._last, np.sort(verdicts["slot"][Groups(verdicts["slot"]).first])])
            gaps_ns = np.clip(np.diff(slots) * float(self._slot_ns), 0, max(self._slot_ns, 60 * SECOND_NS))
            first_slot_ns = 0 if len(self._last) else self._slot_ns
            self.hours += float(gaps_ns.sum() + first_slot_ns) / SECOND_NS / 3600
            self._last = slots[-1:]
