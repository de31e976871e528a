"""A capture's packets → scored windows, with the same flow table and features as in training."""

import numpy as np

from fedlightning.detection.answers import SOLICITED, Handshakes, is_answer
from fedlightning.detection.detector import Detector, Manifest
from fedlightning.detection.verdicts import NO_VERDICTS, VERDICT, Index, Verdicts
from fedlightning.errors import UserError, require
from fedlightning.runs.formats import from_stored
from fedlightning.traffic.capture.compiled import mix
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import SECOND_NS, is_group
from fedlightning.traffic.windows.extract import WindowSettings
from fedlightning.traffic.windows.features import window_features
from fedlightning.traffic.windows.flows import Windows
from fedlightning.traffic.windows.scaling import WindowScaler

# Of this many windows of one kind to one host in one slot, a sample is scored first. If the model flags all of it, the
# monitors take its mean score for the rest.
CROWD, CROWD_SAMPLE = 8192, 1024
_VALUES_AT_ONCE, _BLOCK = 1 << 20, 4096
_OF_ROW = (
    *("shift_ns", "slot", "first_ns", "last_ns", "packets", "replies", "bytes", "label", "flow", "side", "payloads"),
    *("messages", "reply_messages", "functions_low", "functions_high", "flags_seen", "ip_version", "broadcast"),
)
_OF_FIRST_PACKET = (
    *("src_high", "src_low", "dst_high", "dst_low", "src_port", "dst_port", "vlan"),
    *("protocol", "tcp_flags", "icmp_type", "fragment_offset", "datagram"),
)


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

    def score(self, windows: Windows) -> tuple[Verdicts, np.ndarray]:
        """The verdicts on whole slots, in which frames without IP score 0.

        Also gives the same scores or, if the scorer is `exact`, each window's own in a crowd too.
        """
        if not len(windows.rows):
            return NO_VERDICTS, np.empty(0)
        verdicts = _described(windows)
        scores, own_scores = self._judge(windows, verdicts)
        role = verdicts["role"].copy()
        role[self._handshakes.solicited(verdicts, role > 0)] = SOLICITED
        return verdicts.replace(score=scores, role=role), own_scores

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
    of_row = _columns_of(rows, _OF_ROW, np.arange(len(rows)))
    of_packet = _columns_of(windows.pool, _OF_FIRST_PACKET, first)
    is_ip = of_row["ip_version"] > 0

    def fetch(name: str, index: Index) -> np.ndarray:
        def field(field_name: str) -> np.ndarray:
            return (of_row | of_packet)[field_name][index]

        match name:
            case "src" | "dst":  # an ARP request has IP addresses in the high halves
                return mix(field(f"{name}_high") * is_ip[index], field(f"{name}_low"))
            case "sends" | "gets":
                return field("payloads") >> (field("side") ^ (name == "gets")) & 1 > 0
            case "role":
                return is_answer(*map(field, ("protocol", "tcp_flags", "icmp_type", "fragment_offset"))).view(np.uint8)
            case "sender":
                return field("flow") ^ field("side")
            case "fragment":
                return field("datagram") > 0
            case "to_group":
                return is_group({each: field(each) for each in ("ip_version", "dst_high", "dst_low", "broadcast")})
        return field(name) if name in of_row or name in of_packet else np.zeros(len(first[index]), VERDICT[name])

    return Verdicts(len(rows), fetch)


def _columns_of(records: np.ndarray, names: tuple[str, ...], chosen: np.ndarray) -> dict[str, np.ndarray]:
    """Some fields of the chosen records, a block at a time, so that each record is fetched from memory once."""
    columns = {name: np.empty(len(chosen), records.dtype[name]) for name in names}
    for start in range(0, len(chosen), _BLOCK):
        block = records.take(chosen[start : start + _BLOCK])
        for name, column in columns.items():
            column[start : start + _BLOCK] = block[name]
    return columns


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
